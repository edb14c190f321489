"""Dequantises GPTQ without its own library, which pins NumPy and compiles as it runs."""

from typing import Any

import torch

from mm_conformance.protocol.precision import Storage
from mm_conformance.reference.formats.layers import Checkpoint, Format, FormatError
from mm_conformance.reference.formats.packing import unpacked

# The first version of the format stores each zero point minus 1.
_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}
_BITS = (2, 3, 4, 8)


def format_of(settings: dict[str, Any]) -> Format:
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if settings.get("is_marlin_format") or layout not in _ZERO_OFFSETS:
        raise FormatError(f"its GPTQ layout, {layout!r}, is none of {', '.join(_ZERO_OFFSETS)}")
    _check_bits(settings["bits"])

    def dequantise(checkpoint: Checkpoint) -> None:
        for layer in checkpoint.layers_with(".qweight"):
            _put(checkpoint, layer, _ZERO_OFFSETS[layout], int(settings.get("group_size") or 0))

    return Format(Storage(f"GPTQ int{settings['bits']}"), dequantise)


def _put(checkpoint: Checkpoint, layer: str, zero_offset: int, group: int) -> None:
    words, zeros, scales = (
        checkpoint.take(f"{layer}.{n}") for n in ("qweight", "qzeros", "scales")
    )
    order = checkpoint.take_if_there(f"{layer}.g_idx")
    # The number of bits is read from the shapes, since the config can give any layer its own.
    height = words.shape[1]
    bits = _check_bits(8 * zeros.itemsize * zeros.shape[1] // height)
    width = 8 * words.itemsize * len(words) // bits
    # The offset is added to whole words, as GPTQ's library does, so that a zero point of 0 gives
    # back the bit that it borrowed from its neighbour.
    # Numbers of 3 bits straddle words, and get the offset one by one.
    shifts = () if 8 % bits else range(0, 8 * zeros.itemsize, bits)
    offsets, each = sum(zero_offset << shift for shift in shifts), 0 if shifts else zero_offset
    if group < 1 or -(-width // group) != len(scales):
        group = -(-width // len(scales))
    if order is not None and not 0 <= order.read().min() <= order.read().max() < len(scales):
        raise FormatError(f"the g_idx of {layer} names a group that has no scale")

    def band(rows: slice) -> Any:
        groups = torch.arange(width) // group if order is None else order.read().long()
        points = (unpacked(zeros.read() + offsets, bits)[:, rows] + each) & 2**bits - 1
        levels = unpacked(words.read()[:, rows].T, bits).float()
        return levels.sub_(points.T[:, groups]).mul_(scales.read()[:, rows].T[:, groups])

    checkpoint.put(f"{layer}.weight", (height, width), band, [zeros, scales])


def _check_bits(bits: int) -> int:
    if bits not in _BITS:
        raise FormatError(f"it has {bits} bits a weight, and GPTQ is read with 2, 3, 4 or 8")
    return bits
