"""Loads a Hugging Face checkpoint into FMS, and checks that every weight was loaded."""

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
_VISION_NAMES = (
    "FMS expects names that begin with `vision_tower.vision_model.`, and transformers 5 shortens "
    "that to `vision_tower.` when it saves."
)


def load_model(setup: Setup, prompter: Prompter, head_dim: int | None = None) -> Any:
    """Load the setup's model into FMS, and cut it to `setup.layers` layers if that is set.

    With `head_dim`, a Granite model's attention heads are padded to that size. Raise `SetupError`
    if FMS rejects the model, and `RuntimeError` if a weight is missing or left over.
    """
    folder = _folder(setup)
    overrides = {} if head_dim is None else _head_dim_overrides(folder, prompter, head_dim)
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
    """Return what FMS's language model takes as input for these token ids.

    For a text model, that is the ids themselves. For a vision model, it is their embeddings, with
    the features of the images in `inputs` at the placeholders.
    """
    if model is language_model(model):
        return ids
    images = {name: inputs[name] for name in ("pixel_values", "image_sizes") if name in inputs}
    return model.prepare_inputs_for_generation(0, ids, images)[0]


def _head_dim_overrides(folder: str, prompter: Prompter, head_dim: int) -> dict[str, Any]:
    """Return the config overrides that make FMS pad Granite's attention heads to `head_dim`.

    `folder` holds the checkpoint. Raise `SetupError` for another kind of model, or unless
    `head_dim` is the model's own head size or an even multiple of it.
    """
    config = prompter.text_config
    if config.model_type != "granite":
        raise SetupError("--engine-option: head_dim expands only Granite models. Leave it out.")
    own = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if head_dim != own and (head_dim < own or head_dim % (2 * own)):
        raise SetupError(f"--engine-option: head_dim: give an even multiple of the model's {own}.")
    if config is prompter.config:
        return {"head_dim": head_dim}
    # Given only `head_dim`, FMS would take the other fields from Granite Vision 3.2.
    inferred = infer_model_configuration(folder)["text_config"]
    return {"text_config": inferred.updated(head_dim=head_dim)}


def _folder(setup: Setup) -> str:
    """Return the local folder of the model's checkpoint, downloading its config and weights.

    A model that is a folder already is returned as it is. FMS could download the files itself, but
    it cannot be given a revision.
    """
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
    """Yield a set that collects the (module, name) of each parameter loaded inside the context.

    FMS assigns each parameter that it loads, and leaves the others as uninitialised memory.
    """
    loaded = set()

    def note(module: Any, name: str, parameter: Any) -> None:
        if not parameter.is_meta:
            loaded.add((module, name))

    with torch.nn.modules.module.register_module_parameter_registration_hook(note):
        yield loaded


@contextlib.contextmanager
def _left_over_weights() -> Iterator[list[str]]:
    """Yield a list that collects the names of the checkpoint's weights that FMS does not use.

    FMS reports these weights only in a logged warning, so the names are read from the log.
    """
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
