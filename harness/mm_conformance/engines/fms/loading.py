"""Loads a Hugging Face checkpoint into FMS, and makes sure that all of it arrived."""

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from fms.models import get_model
from fms.models.hf.utils import infer_model_configuration

from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.engine import Setup, SetupError

# SigLIP's pooling head: FMS always builds one, and a language model never reads it.
_UNREAD = "vision_tower.head."
_VISION_NAMES = "It expects `vision_tower.vision_model.`, which transformers 5 saves shortened."


def load_model(setup: Setup, prompter: Prompter, head_dim: int | None = None) -> Any:
    folder = _folder(setup)
    overrides = {} if head_dim is None else _expansion(folder, prompter, head_dim)
    with _loaded_parameters() as loaded, _left_over_weights() as left_over:
        try:
            model = get_model(
                "hf_pretrained",
                model_path=folder,
                data_type=getattr(torch, setup.dtype),
                trust_remote_code=setup.trust_remote_code,
                override_hf_pretrained_config=True,
                **overrides,
            )
        except (KeyError, ValueError) as error:
            problem = " ".join(str(error).split())[:300]
            raise SetupError(
                f"FMS cannot load {setup.model}: {problem} Check the model."
            ) from error
    missing = [
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules()
        for name, _ in module.named_parameters(recurse=False)
        if (module, name) not in loaded
    ]
    if failed := sorted(name for name in missing + left_over if not name.startswith(_UNREAD)):
        remedy = _VISION_NAMES if failed[0].startswith("vision_tower.") else "Check its names."
        raise RuntimeError(
            f"FMS did not load all weights of {setup.model}: {len(failed)} failed, such as "
            f"{failed[0]}. {remedy}"
        )
    if setup.layers:
        del language_model(model).base_model.layers[setup.layers :]
    return model.eval().requires_grad_(False)


def language_model(model: Any) -> Any:
    return getattr(model, "language_model", model)


def embedding_of(model: Any) -> Any:
    return language_model(model).base_model.embedding


def decoder_input(model: Any, ids: Any, inputs: dict[str, Any]) -> Any:
    """One request's ids, or for a vision model their embeddings with its images in place."""
    if model is language_model(model):
        return ids
    images = {name: inputs[name] for name in ("pixel_values", "image_sizes") if name in inputs}
    return model.prepare_inputs_for_generation(0, ids, images)[0]


def _expansion(folder: str, prompter: Prompter, head_dim: int) -> dict[str, Any]:
    config = prompter.text_config
    if config.model_type != "granite":
        raise SetupError("--engine-option: head_dim expands only Granite models. Leave it out.")
    own = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if head_dim != own and (head_dim < own or head_dim % (2 * own)):
        raise SetupError(f"--engine-option: head_dim: give an even multiple of the model's {own}.")
    if config is prompter.config:
        return {"head_dim": head_dim}
    # Given only the one field, FMS would take the others from Granite Vision 3.2.
    inferred = infer_model_configuration(folder)["text_config"]
    return {"text_config": inferred.updated(head_dim=head_dim)}


def _folder(setup: Setup) -> str:
    """FMS's own download takes no revision."""
    if Path(setup.model).is_dir():
        return setup.model
    patterns = ["config.json", "model*.safetensors*"]
    return str(
        huggingface_hub.snapshot_download(
            setup.model, revision=setup.revision, allow_patterns=patterns
        )
    )


@contextlib.contextmanager
def _loaded_parameters() -> Iterator[set[tuple[Any, str]]]:
    """FMS assigns each parameter that it loads, and leaves the others as uninitialised memory."""
    loaded = set()

    def note(module: Any, name: str, parameter: Any) -> None:
        if not parameter.is_meta:
            loaded.add((module, name))

    with torch.nn.modules.module.register_module_parameter_registration_hook(note):
        yield loaded


@contextlib.contextmanager
def _left_over_weights() -> Iterator[list[str]]:
    """Those of the checkpoint that found no place, which FMS tells only in a warning."""
    names: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if "not copied into model" in (text := record.getMessage()):
            names.extend(re.findall(r"'([^']+\.(?:weight|bias))'", text))
        return True

    logger = logging.getLogger("fms.utils.serialization")
    logger.addFilter(note)
    try:
        yield names
    finally:
        logger.removeFilter(note)
