"""Loads a model's config and processor, and says what is missing if they do not load."""

from typing import Any

import transformers

from mm_conformance.families.profiles import Profile
from mm_conformance.protocol.engine import Setup, SetupError


def load_config(setup: Setup) -> Any:
    """Of a model that also speaks, only the part that writes."""
    config = load_part(transformers.AutoConfig, setup)
    if (thinker := getattr(config, "thinker_config", None)) is None:
        return config
    if quantisation := getattr(config, "quantization_config", None):
        thinker.quantization_config = quantisation
    return thinker


def load_processor(setup: Setup, config: Any, profile: Profile) -> Any:
    if profile.override:
        return profile.overrides().processor(setup, config)
    # Mistral's own tokenizer, which is taken where it is installed, reads placeholders as words.
    settings = {"mistral_format": False} if "stral" in config.model_type else {}
    if settings and transformers.utils.has_file(
        setup.model, "tekken.json", revision=setup.revision
    ):
        # Its conversions split some words otherwise than it does.
        settings["fix_mistral_regex"] = True
    return load_part(transformers.AutoProcessor, setup, **settings)


def load_part(kind: Any, setup: Setup, **more: Any) -> Any:
    try:
        return kind.from_pretrained(setup.model, **setup.hub_options, **more)
    except (OSError, ValueError, ImportError) as error:
        remedy = "Check the model's name or folder."
        if "trust_remote_code" in str(error):
            remedy = "If you trust its code, pass --trust-remote-code."
        elif isinstance(error, ImportError):
            remedy = "Install that for the reference's interpreter, and for the engine's."
        problem = str(error).strip().splitlines()[0]
        raise SetupError(f"{setup.model} cannot be loaded: {problem} {remedy}") from error
