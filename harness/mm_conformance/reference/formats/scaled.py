"""Dequantises weights that are small numbers times a scale for each block, row or whole tensor.

FP8, int8, MXFP8, MXFP4 and NVFP4 are all stored so, whichever vendor's tool wrote them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from mm_conformance.reference.formats.layers import Checkpoint, FormatError, require_quantised
from mm_conformance.reference.formats.packing import fp4_numbers
from mm_conformance.reference.rounding import FP8, Rounding
from mm_conformance.reference.weights import Weight

# The ends of a weight's name and of its scale's name. A stack of experts has no `.weight`.
_SCALE_NAMES = (
    ("", "_weight_scale"),
    ("", "_scale_inv"),
    ("", "_scale"),
    ("_packed", "_scale"),
    (".weight", ".scale"),
    (".weight", ".qscale_weight"),
)


def scaled_weights(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the name of each stored weight that has a scale, with the name of that scale."""
    return {
        stem + of_weight: stem + of_scale
        for of_weight, of_scale in _SCALE_NAMES
        for stem in checkpoint.layers_with(of_scale)
        if stem + of_weight in checkpoint.tensors
    }


def beside(name: str, tensor: str) -> str:
    """Return the name of another `tensor` of the weight's layer, such as its `input_scale`."""
    name = name.removesuffix("_packed")
    return (
        f"{name.removesuffix('weight')}{tensor}" if name.endswith(".weight") else f"{name}_{tensor}"
    )


def fixed_if_stored(checkpoint: Checkpoint, name: str, dynamic: Rounding) -> Rounding:
    """Return how the inputs of the weight `name` are rounded.

    That is FP8 with the checkpoint's fixed input scale if it has such a scale, or else `dynamic`.
    The scale is taken out of the checkpoint, so a second call does not find it.
    """
    for scale in (beside(name, "input_scale"), beside(name, "activation_scale")):
        if scale in checkpoint.tensors:
            return replace(FP8, scale=checkpoint.take_largest(scale))
    return dynamic


def take_fp8(checkpoint: Checkpoint, name: str) -> Weight:
    """Remove the tensor of this name and return it. Raise a `FormatError` unless it is FP8."""
    weight = checkpoint.take(name)
    require_quantised(name, weight)
    if not weight.is_floating_point():
        raise FormatError(f"{name} is stored in {weight.dtype}, which is not FP8")
    return weight


def take_fp4(checkpoint: Checkpoint, name: str) -> Weight:
    """Remove the tensor of this name, which has two numbers in a byte, and return those unread."""
    words = checkpoint.take(name)
    if words.dtype not in (torch.uint8, torch.int8):
        raise FormatError(f"{name} is stored in {words.dtype}, which is not packed FP4")
    return fp4_numbers(words)


def put_scaled(
    checkpoint: Checkpoint,
    name: str,
    numbers: Weight,
    scales: Weight,
    block: Sequence[int] | None,
    inputs: Rounding | None,
    unit: Weight | None = None,
) -> None:
    """Add the weight `name` to the checkpoint, as `numbers` times `scales`, to be read on demand.

    The weight may be a stack of experts, with scales for each expert. `block` is the height and
    width that share a scale, or None for a scale for each row or for the whole tensor. Scales in
    uint8 are exponents of 2. `unit` is a further factor for the whole tensor, or for each expert.
    `inputs` is how the layer's inputs are rounded, if they are.
    """
    *stack, height, width = numbers.shape
    count = scales.numel() // (stack[0] if stack else 1)
    tall, wide = (height, width) if count <= 1 else block or (1, width)
    grid = -(-height // tall), -(-width // wide)
    # Small groups have so many scales that only those of the wanted rows are read.
    is_by_rows = scales.dim() > 1 and len(scales) == len(numbers) and bool(stack or tall == 1)

    def factors_of(rows: slice) -> Any:
        """Return the scales of these rows, or of these experts, one row for each weight row."""
        factors = _as_factors(scales.read(rows if is_by_rows else slice(None)))
        if not stack and is_by_rows:
            return factors.reshape(rows.stop - rows.start, grid[1])
        if not stack:
            return factors.reshape(grid)[torch.arange(rows.start, rows.stop) // tall]
        if is_by_rows:
            factors = factors.reshape(rows.stop - rows.start, *grid)
        else:
            factors = (factors if count else factors.reshape(1).expand(*stack)).reshape(
                *stack, *grid
            )[rows]
        return factors[:, torch.arange(height) // tall]

    def band(rows: slice) -> Any:
        factors = factors_of(rows)
        if unit is not None:
            units = unit.read().float()
            is_shared = units.numel() == 1
            factors = factors * (units.item() if is_shared else units.reshape(*stack, 1, 1)[rows])
        if grid[1] > 1:
            factors = factors.repeat_interleave(wide, -1)[..., :width]
        return numbers.read(rows).float().mul_(factors)

    is_in_blocks = min(tall, wide) > 1 and count > 1
    parts = [scales, unit]
    checkpoint.put(name, numbers.shape, band, parts, inputs=inputs, is_in_blocks=is_in_blocks)


def _as_factors(scales: Any) -> Any:
    return (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
