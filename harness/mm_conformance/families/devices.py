"""Finds the torch device that the user asked for, and reports where a model's weights are."""

import contextlib
import importlib
from typing import Any

import torch

from mm_conformance.protocol.device_names import DEVICE_NAMES
from mm_conformance.protocol.engine import SetupError

# torch knows these kinds of device only once their module has been imported.
_PLUGINS = {"npu": "torch_npu", "hpu": "habana_frameworks.torch"}
_ALIASES = {**DEVICE_NAMES, "rocm": "cuda"}


def find_device(name: str | None) -> Any:
    """Return the torch device with this name, or the CPU for None.

    Raise `SetupError` if the device cannot hold a tensor. There is no fallback to another device.
    """
    kind, colon, index = (name or "cpu").partition(":")
    kind = _ALIASES.get(kind, kind)
    if kind in _PLUGINS:
        with contextlib.suppress(ImportError):
            importlib.import_module(_PLUGINS[kind])
    try:
        device = torch.device(kind + colon + index)
        if torch.ones(1, device=device).item() == 1:
            return device
        problem = "it cannot hold a number"
    except Exception as error:  # Each back end has its own way to say that it is absent.
        problem = (str(error).strip() or repr(error)).splitlines()[0][:200]
    raise SetupError(
        f"--device: torch {torch.__version__} cannot use {name!r} ({problem}). Check the driver "
        "and the container's devices, or give --engine-python an interpreter built for it."
    )


def devices_of(model: Any) -> str:
    """Return the name of the device that holds the model's weights.

    A model that is spread over several devices gives a name such as `cpu+cuda:0`.
    """
    names = sorted({str(parameter.device) for parameter in model.parameters()})
    text = "+".join(names)
    return text.replace("cuda", "rocm") if getattr(torch.version, "hip", None) else text


def dtype_of(model: Any) -> str:
    return str(model.get_input_embeddings().weight.dtype).removeprefix("torch.")


def allow_tf32(allowed: bool) -> None:
    """Allow or forbid TF32, NVIDIA's reduced precision, in convolutions and matrix products."""
    # torch's default lets convolutions use TF32, which a float32 target has not declared.
    torch.backends.cudnn.allow_tf32 = allowed
    torch.backends.cuda.matmul.allow_tf32 = allowed
