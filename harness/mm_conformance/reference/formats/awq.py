"""Dequantises AWQ in the GEMM layout that engines take. AWQ's own library is archived."""

from typing import Any

from mm_conformance.protocol.precision import Storage
from mm_conformance.reference.formats.layers import Checkpoint, Format, FormatError
from mm_conformance.reference.formats.packing import unpacked

# A word holds eight outputs: first the even outputs, and then the odd outputs.
_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def format_of(settings: dict[str, Any]) -> Format:
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    bits = settings.get("bits") or settings["w_bit"]
    if (layout, bits) != ("gemm", 4):
        raise FormatError(f"it is AWQ with {bits} bits as {layout!r}, and not with 4 as 'gemm'")
    return Format(Storage("AWQ int4"), _dequantise)


def _dequantise(checkpoint: Checkpoint) -> None:
    for layer in checkpoint.layers_with(".qweight"):
        _put(checkpoint, layer)


def _put(checkpoint: Checkpoint, layer: str) -> None:
    words, zeros, scales = (
        checkpoint.take(f"{layer}.{n}") for n in ("qweight", "qzeros", "scales")
    )

    def band(rows: slice) -> Any:
        levels, points = (
            unpacked(each.read()[:, rows.start // 8 : rows.stop // 8], 4)
            .unflatten(1, (-1, 8))[..., _PLACES]
            .flatten(1)
            for each in (words, zeros)
        )
        groups = levels.unflatten(0, (len(scales), -1)).float().sub_(points[:, None])
        return groups.mul_(scales.read()[:, None, rows]).flatten(0, 1).T

    shape = 8 * words.shape[1], len(words)
    checkpoint.put(f"{layer}.weight", shape, band, [zeros, scales], multiple=8)
