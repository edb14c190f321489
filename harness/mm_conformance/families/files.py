"""Loads a model's config and processor, with an error that names the remedy if loading fails."""

import contextlib
import re
from pathlib import Path
from typing import Any

import transformers

# transformers would import this later, and `worker/importing.py` makes it quicker here.
import transformers.processing_utils

from mm_conformance.families.gguf_files import config_in, gguf_files, is_gguf_file, tokenizer_in
from mm_conformance.families.profiles import FamilyProfile
from mm_conformance.protocol.engine import Setup, SetupError
from mm_conformance.protocol.hub_reach import cached_folder, reach


def reachable_source(model: str, revision: str | None) -> tuple[str, str | None]:
    """Return a model and revision whose files load without waiting for a hub that is away.

    That is this machine's copy if the hub does not answer, and otherwise what was given.
    """
    with contextlib.suppress(ValueError):  # This is neither a folder nor a name on the hub.
        folder = None if Path(model).exists() else cached_folder(model, revision)
        if folder and reach(model, revision).problem:
            return str(folder), None
    return model, revision


def load_config(setup: Setup) -> Any:
    """Load the model's config.

    For a model with a separate part for speech, such as Qwen2.5-Omni, return only the config of its
    "thinker", which is the part that produces text.
    """
    if is_gguf_file(setup.model):
        return config_in(setup.model)
    if (files := gguf_files(setup.model)) and not Path(setup.model, "config.json").exists():
        raise SetupError(f"{setup.model} has no config.json. Give the file {files[0]} itself.")
    config = load_part(transformers.AutoConfig, setup)
    if (thinker := getattr(config, "thinker_config", None)) is None:
        return config
    if quantisation := getattr(config, "quantization_config", None):
        thinker.quantization_config = quantisation
    return thinker


def load_processor(setup: Setup, config: Any, profile: FamilyProfile) -> Any:
    """Load the model's processor, or the replacement that the family's profile names."""
    if is_gguf_file(setup.model):
        return tokenizer_in(setup.model)
    if profile.override:
        return profile.override_module().processor(setup, config)
    # transformers prefers Mistral's own tokenizer if it is installed, but that tokenizer reads
    # media placeholders as ordinary words.
    settings = {"mistral_format": False} if "stral" in config.model_type else {}
    if settings and transformers.utils.has_file(
        setup.model, "tekken.json", revision=setup.revision
    ):
        # Without this fix, the converted tokenizer splits some words differently from Mistral's.
        settings["fix_mistral_regex"] = True
    return load_part(transformers.AutoProcessor, setup, **settings)


def load_part(kind: Any, setup: Setup, **more: Any) -> Any:
    """Call `kind.from_pretrained` for the setup's model, and turn a failure into a `SetupError`.

    `kind` is a transformers class such as `AutoConfig`.
    """
    try:
        return kind.from_pretrained(setup.model, **setup.hub_options, **more)
    except (OSError, ValueError, ImportError) as error:
        remedy = "Check the model's name or folder."
        if "trust_remote_code" in str(error):
            remedy = "If you trust its code, pass --trust-remote-code."
        elif isinstance(error, ImportError):
            remedy = "Install that for the reference's interpreter, and for the engine's."
        problem = (str(error).strip() or repr(error)).splitlines()[0]
        if re.match(r"Unrecognized \w+ processor", problem):
            problem = "its files name a processor that transformers does not have."
            remedy = (
                "If a tool such as mlx-vlm has converted the model, copy the original's "
                "processor_config.json or preprocessor_config.json over those in its folder."
            )
        raise SetupError(f"{setup.model} cannot be loaded: {problem} {remedy}") from error
