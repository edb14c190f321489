"""Finds a checkpoint's format from its config."""

import contextlib
import importlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mm_conformance.families.gguf_files import gguf_files, is_gguf_file
from mm_conformance.protocol.engine import Setup, SetupError
from mm_conformance.reference.checkpoint import file_of
from mm_conformance.reference.formats.layers import Format, FormatError

# For each `quant_method`, the module whose `format_of` reads that format. Some of the modules
# import a library of their own.
_MODULES = {
    "auto-round": "auto_round",
    "awq": "awq",
    "bitsandbytes": "bitsandbytes",
    "compressed-tensors": "compressed_tensors",
    "fp8": "fp8",
    "gguf": "gguf",
    "gptq": "gptq",
    "mlx": "mlx",
    "modelopt": "modelopt",
    "mxfp4": "mxfp4",
    "mxfp8": "fp8",
    "quark": "quark",
}
_FIELDS = ("quantization_config", "compression_config")


def take_format(setup: Setup, config: Any) -> Format | None:
    """Return the checkpoint's quantisation format, or None if it is not quantised.

    The quantisation settings are removed from `config`, so that transformers sees a plain model.
    Raise a `SetupError` if the format is not supported, its settings are incomplete, or its library
    is not installed.
    """
    holders = config, config.get_text_config()
    found = [vars(holder).pop(name, None) for holder in holders for name in _FIELDS]
    with naming_the_model(setup):
        settings = _of_gguf(setup) or _of_mlx(config) or next(filter(None, found), None)
        settings = settings or _beside_the_config(setup)
        if not settings:
            return None
        method = _method(settings)
        if method not in _MODULES:
            raise FormatError(f"its format, {method!r}, is none of {', '.join(_MODULES)}")
        try:
            module = importlib.import_module(f"{__package__}.{_MODULES[method]}")
        except ModuleNotFoundError as error:
            raise SetupError(
                f"{setup.model} is stored as {method}, and the reference's interpreter has no "
                f"{error.name}. Run `pip install {method}`, or pass --reference-python."
            ) from error
        try:
            return module.format_of(settings)  # type: ignore[no-any-return]
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise FormatError(f"its quantization_config is incomplete ({error!r})") from error


@contextlib.contextmanager
def naming_the_model(setup: Setup) -> Iterator[None]:
    """Turn a `FormatError` into a `SetupError` that names the model and gives the remedy."""
    try:
        yield
    except FormatError as error:
        raise SetupError(
            f"the reference cannot dequantise {setup.model}: {error}. {error.remedy}."
        ) from error


def _method(settings: Any) -> str:
    if not isinstance(settings, dict):
        raise FormatError("its quantization_config is not an object")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    method = str(settings.get("quant_method")).lower().removeprefix("intel/")
    return "modelopt" if method.startswith("modelopt") or "quant_algo" in settings else method


def _of_gguf(setup: Setup) -> Any:
    """Return the settings of a model in GGUF files, or None if the model is not stored so."""
    files, has_config = gguf_files(setup.model), not is_gguf_file(setup.model)
    return {"quant_method": "gguf", "files": files, "has_config": has_config} if files else None


def _of_mlx(config: Any) -> Any:
    """Remove MLX's settings from the config and return them, or return None if it has none.

    They have a field of their own, which may stand beside that of a format they were made from.
    """
    settings, inputs = (
        vars(config).pop(name, None) for name in ("quantization", "quantize_activations")
    )
    is_mlx = isinstance(settings, dict) and "group_size" in settings
    return {**settings, "quant_method": "mlx", "quantize_activations": inputs} if is_mlx else None


def _beside_the_config(setup: Setup) -> Any:
    """Return the quantisation settings in hf_quant_config.json, or None if there is no such file.

    Earlier releases of ModelOpt write them there, and not in config.json.
    """
    if not (file := file_of(setup, "hf_quant_config.json")):
        return None
    try:
        return {"quant_method": "modelopt", **json.loads(Path(file).read_bytes())}
    except (ValueError, TypeError) as error:
        raise FormatError(f"{file} is not a JSON object") from error
