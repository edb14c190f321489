"""Finds a checkpoint's format from its config."""

import contextlib
import importlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mm_conformance.protocol.engine import Setup, SetupError
from mm_conformance.reference.checkpoint import file_of
from mm_conformance.reference.formats.layers import Format, FormatError

# For each `quant_method`, the module whose `format_of` reads that format. Some of the modules
# import a library of their own.
_MODULES = {
    "awq": "awq",
    "bitsandbytes": "bitsandbytes",
    "compressed-tensors": "compressed_tensors",
    "fp8": "fp8",
    "gptq": "gptq",
    "modelopt": "modelopt",
    "mxfp4": "mxfp4",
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
        settings = next(filter(None, found), None) or _beside_the_config(setup)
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
            f"the reference cannot dequantise {setup.model}: {error}. Give the unquantised model "
            "as --model and this one as --target-model, with --declare."
        ) from error


def _method(settings: Any) -> str:
    if not isinstance(settings, dict):
        raise FormatError("its quantization_config is no object")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    method = str(settings.get("quant_method")).lower()
    return "modelopt" if method.startswith("modelopt") or "quant_algo" in settings else method


def _beside_the_config(setup: Setup) -> Any:
    """Return the quantisation settings in hf_quant_config.json, or None if there is no such file.

    Earlier releases of ModelOpt write them there, and not in config.json.
    """
    if not (file := file_of(setup, "hf_quant_config.json")):
        return None
    try:
        return {"quant_method": "modelopt", **json.loads(Path(file).read_bytes())}
    except (ValueError, TypeError) as error:
        raise FormatError(f"{file} is no JSON object") from error
