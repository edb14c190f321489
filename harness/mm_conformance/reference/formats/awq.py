"""Dequantises AWQ in the GEMM layout that engines take. AWQ's own library is archived."""

from typing import Any

from mm_conformance.protocol.precision import Storage
from mm_conformance.reference.formats.layers import Checkpoint, Format, FormatError
from mm_conformance.reference.formats.packing import unpacked
from mm_conformance.reference.weights import Weight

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
        stored = (checkpoint.take(f"{layer}.{n}") for n in ("qweight", "qzeros", "scales"))
        put_by_outputs(checkpoint, f"{layer}.weight", *stored)


def put_by_outputs(
    checkpoint: Checkpoint,
    name: str,
    words: Weight,
    zeros: Weight,
    scales: Weight,
    *,
    is_signed: bool = False,
    is_reordered: bool = True,
) -> None:
    """Add the weight `name`, of which each word holds 4-bit integers for eight outputs.

    AWQ's integers are unsigned and reordered within the word. Quark also writes the other kinds.
    """

    def integers(tensor: Weight, rows: slice) -> Any:
        found = unpacked(tensor.read()[:, rows.start // 8 : rows.stop // 8], 4)
        found = found.unflatten(1, (-1, 8))[..., _PLACES].flatten(1) if is_reordered else found
        # This adds 8 to a signed integer, which cancels out against the zero point's 8.
        return found ^ 8 if is_signed else found

    def band(rows: slice) -> Any:
        levels, points = integers(words, rows), integers(zeros, rows)
        groups = levels.unflatten(0, (len(scales), -1)).float().sub_(points[:, None])
        return groups.mul_(scales.read()[:, None, rows]).flatten(0, 1).T

    shape = 8 * words.shape[1], len(words)
    checkpoint.put(name, shape, band, [zeros, scales], multiple=8)
