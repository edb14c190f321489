"""Dequantises bitsandbytes' NF4, FP4 and LLM.int8 weights, with that library's own functions."""

import math
from typing import Any

import torch
from bitsandbytes import functional

from mm_conformance.protocol.precision import Storage
from mm_conformance.reference.formats.layers import (
    Checkpoint,
    Format,
    FormatError,
    NeedsNumbers,
    require_quantised,
)
from mm_conformance.reference.rounding import Rounding

_STATE_TENSORS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


def format_of(settings: dict[str, Any]) -> Format:
    if not settings.get("load_in_8bit"):
        return Format(Storage("bitsandbytes 4-bit"), _dequantise_4_bits)
    inputs = Rounding(8, outliers=settings.get("llm_int8_threshold", 6.0))

    def dequantise(checkpoint: Checkpoint) -> None:
        for layer in checkpoint.layers_with(".SCB"):
            _put_8_bits(checkpoint, layer, inputs)

    return Format(Storage("bitsandbytes int8", 8), dequantise)


def _dequantise_4_bits(checkpoint: Checkpoint) -> None:
    if not checkpoint.has_numbers:
        raise NeedsNumbers  # Even a weight's shape is stored as a tensor.
    for kind in ("nf4", "fp4"):
        suffix = f"quant_state.bitsandbytes__{kind}"
        for name in checkpoint.layers_with(f".{suffix}"):
            _put_4_bits(checkpoint, name, suffix)


def _put_4_bits(checkpoint: Checkpoint, name: str, suffix: str) -> None:
    words = checkpoint.take(name)
    found = {part: checkpoint.take_if_there(f"{name}.{part}") for part in (suffix, *_STATE_TENSORS)}
    parts = {part: tensor for part, tensor in found.items() if tensor is not None}

    def state() -> Any:
        try:
            return functional.QuantState.from_dict({n: t.read() for n, t in parts.items()}, "cpu")
        except KeyError as error:
            raise FormatError(f"it has no {name}.{error.args[0]}") from error

    whole = state()
    shape, size = whole.shape, whole.blocksize
    width = math.prod(shape[1:])
    # The library's kernels check no sizes, and would read past the end.
    if (2 * words.nbytes, whole.absmax.numel()) != (shape.numel(), -(-shape.numel() // size)):
        raise FormatError(f"the tensors of {name} do not fit together")

    def band(rows: slice) -> Any:
        own, first, last = state(), rows.start * width, rows.stop * width
        if own.nested:
            own.absmax = functional.dequantize_blockwise(own.absmax, own.state2) + own.offset
        own.absmax, own.nested = own.absmax[first // size : -(-last // size)], False
        own.shape, own.dtype = torch.Size([rows.stop - rows.start, *shape[1:]]), torch.float32
        content = words.read(slice(first // 2 // words.itemsize, last // 2 // words.itemsize))
        return functional.dequantize_4bit(content, own)

    checkpoint.put(name, shape, band, [], multiple=size // math.gcd(size, width))


def _put_8_bits(checkpoint: Checkpoint, layer: str, inputs: Rounding) -> None:
    levels, scales = checkpoint.take(f"{layer}.weight"), checkpoint.take(f"{layer}.SCB")
    require_quantised(f"{layer}.weight", levels)
    layout = checkpoint.take_if_there(f"{layer}.weight_format")
    if layout is not None and layout.read().item():
        raise FormatError(f"{layer} is stored in a GPU's own tiles, and not by rows")

    def band(rows: slice) -> Any:
        return functional.int8_vectorwise_dequant(levels.read(rows), scales.read(rows).float())

    checkpoint.put(f"{layer}.weight", levels.shape, band, [scales], inputs=inputs)
