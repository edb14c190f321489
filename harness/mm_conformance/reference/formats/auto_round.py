"""Dequantises what Intel's AutoRound writes, which is other formats' tensors under its own config.

Its library reads a checkpoint only into a whole model in memory, so it cannot serve for streaming.
"""

import contextlib
import re
from dataclasses import replace
from typing import Any

import torch

from mm_conformance.protocol.precision import Storage
from mm_conformance.reference.formats import awq, gptq, scaled
from mm_conformance.reference.formats.layers import Checkpoint, Format, FormatError
from mm_conformance.reference.rounding import FP8, MX_GROUP, MXFP4, MXFP8, NVFP4, Rounding

# By `packing_format`, the layout's name in GPTQ's own config.
_GPTQ = {"auto_round:auto_gptq": "gptq", "auto_round": "gptq_v2", "auto_round:gptqmodel": "gptq_v2"}
_AWQ = "auto_round:auto_awq"
_FLOATS = ("auto_round:llm_compressor", "auto_round:fp8", "auto_round:fp8_static")
_UNROUNDED = 16


def format_of(settings: dict[str, Any]) -> Format:
    packing = settings.get("packing_format") or "auto_round:auto_gptq"
    if packing not in (known := (*_GPTQ, _AWQ, *_FLOATS)):
        raise FormatError(f"its packing_format, {packing!r}, is none of {', '.join(known)}")
    if any(settings.get(name) for name in ("rotation_config", "hadamard_config")):
        raise FormatError("it rotates activations as it runs")
    layers = [settings, *(settings | own for own in (settings.get("extra_config") or {}).values())]
    bits = min((inputs.bits for inputs in map(_inputs, layers) if inputs), default=None)
    name = f"AutoRound {settings.get('data_type', 'int')}{settings['bits']}"
    storage = Storage(name, bits, bool(settings.get("static_kv_dtype")))
    if packing in _FLOATS:
        return Format(storage, lambda checkpoint: _dequantise(checkpoint, settings))
    if bits:
        raise FormatError("it rounds the inputs of layers with integer weights")
    if packing == _AWQ:
        return replace(awq.format_of({"bits": settings["bits"]}), storage=storage)
    own = {name: settings.get(name) for name in ("bits", "group_size")}
    return replace(gptq.format_of(own | {"format": _GPTQ[packing]}), storage=storage)


def _inputs(settings: dict[str, Any]) -> Rounding | None:
    """Return how a layer with these settings rounds its inputs, before any stored scale."""
    bits, kind = settings.get("act_bits") or _UNROUNDED, str(settings.get("act_data_type"))
    if bits >= _UNROUNDED or settings["bits"] >= _UNROUNDED:
        return None
    if kind.startswith("mx_fp") and bits == 4:
        return MXFP4
    if kind.startswith("mx_fp") and bits == 8:
        return MXFP8 if "rceil" in kind else replace(MXFP8, scale_format="power-below")
    if kind.startswith("nv_fp") and bits == 4:
        return NVFP4
    if kind.startswith("fp") and bits == 8:
        size = settings.get("act_group_size") or 0
        return replace(FP8, group=size if size > 0 else None)
    raise FormatError(f"its activations are {kind} with {bits} bits, which has no twin")


def _dequantise(checkpoint: Checkpoint, settings: dict[str, Any]) -> None:
    for stored, scale in scaled.scaled_weights(checkpoint).items():
        name, scales = stored.removesuffix("_packed"), checkpoint.take(scale)
        inputs = _inputs(_of_layer(settings, name.removesuffix(".weight")))
        block, unit = settings.get("weight_block_size"), None
        numbers = (scaled.take_fp8 if name == stored else scaled.take_fp4)(checkpoint, stored)
        if scales.dtype == torch.uint8:
            block = 1, MX_GROUP
        elif name != stored:
            divisor = checkpoint.take(f"{name}_global_scale")
            block, unit = (1, 16), divisor.by_rows("inverse", torch.reciprocal, divisor.dtype)
        if inputs == NVFP4:
            largest = checkpoint.take_largest(scaled.beside(name, "input_global_scale"))
            inputs = replace(NVFP4, scale_unit=1 / (largest or 1))
        elif inputs:
            inputs = scaled.fixed_if_stored(checkpoint, name, inputs)
        scaled.put_scaled(checkpoint, name, numbers, scales, block, inputs, unit)


def _of_layer(settings: dict[str, Any], layer: str) -> dict[str, Any]:
    """Return the settings with the layer's own laid over them, found by its name or a pattern."""
    extra: dict[str, dict[str, Any]] = settings.get("extra_config") or {}
    if layer in extra:
        return settings | extra[layer]
    for pattern, own in extra.items():
        with contextlib.suppress(re.error):
            if "*" in pattern and re.search(pattern, layer):
                return settings | own
    return settings
