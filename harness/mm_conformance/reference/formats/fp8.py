"""Dequantises FP8 weights that have a scale for each block, each row or the whole tensor.

DeepSeek and Qwen publish a scale for each block. transformers' own code rejects a layer whose last
block is short, which DeepSeek-V3 has.
"""

from dataclasses import replace
from typing import Any

import torch

from mm_conformance.protocol.precision import Storage
from mm_conformance.reference.formats.layers import (
    Checkpoint,
    Format,
    FormatError,
    require_quantised,
)
from mm_conformance.reference.rounding import FP8, Rounding
from mm_conformance.reference.weights import Weight


def format_of(settings: dict[str, Any]) -> Format:
    block = settings.get("weight_block_size")
    if block and (len(block) != 2 or min(block) < 1):
        raise FormatError(f"its weight_block_size, {block}, is not two sizes")
    dynamic = replace(FP8, group=int(block[1])) if block else FP8
    if settings.get("scale_fmt") == "ue8m0":
        dynamic = replace(dynamic, scale_format="power-of-two")

    def dequantise(checkpoint: Checkpoint) -> None:
        for suffix in ("_scale_inv", "_scale"):
            for name in filter(checkpoint.tensors.__contains__, checkpoint.layers_with(suffix)):
                inputs = fixed_if_stored(checkpoint, name, dynamic)
                put_fp8(checkpoint, name, checkpoint.take(name + suffix), block, inputs)

    name = "block-scaled FP8" if block else "FP8"
    return Format(Storage(name, 8, bool(settings.get("kv_cache_scheme"))), dequantise)


def fixed_if_stored(checkpoint: Checkpoint, name: str, dynamic: Rounding) -> Rounding:
    """Return how the inputs of the weight `name` are rounded.

    That is FP8 with the checkpoint's fixed input scale if it has such a scale, or else `dynamic`.
    The scale is taken out of the checkpoint, so a second call does not find it.
    """
    layer = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
    for scale in (f"{layer}input_scale", f"{layer}activation_scale"):
        if scale in checkpoint.tensors:
            return replace(FP8, scale=checkpoint.take_largest(scale))
    return dynamic


def put_fp8(
    checkpoint: Checkpoint, name: str, scales: Weight, block: Any, inputs: Rounding | None
) -> None:
    """Replace the checkpoint's FP8 weight `name` with a weight that is dequantised as it is read.

    The weight may be a stack of experts, with scales for each expert. `block` is the height and
    width that share a scale, or None for a scale for each row or for the whole tensor. `inputs` is
    how the layer's inputs are rounded, if they are.
    """
    weight = checkpoint.take(name)
    require_quantised(name, weight)
    if not weight.is_floating_point():
        raise FormatError(f"{name} is stored in {weight.dtype}, which is no FP8")
    *stack, height, width = weight.shape
    count = scales.numel() // (stack[0] if stack else 1)
    tall, wide = (height, width) if count == 1 else block or (1, width)
    grid = -(-height // tall), -(-width // wide)

    def band(rows: slice) -> Any:
        factors = scales.read()
        is_exponent = factors.dtype == torch.uint8
        factors = ((factors.float() - 127).exp2() if is_exponent else factors.float()).reshape(
            *stack, *grid
        )
        if stack:
            factors = factors[rows][:, torch.arange(height) // tall]
        else:
            factors = factors[torch.arange(rows.start, rows.stop) // tall]
        if grid[1] > 1:
            factors = factors.repeat_interleave(wide, -1)[..., :width]
        return weight.read(rows).float().mul_(factors)

    checkpoint.put(name, weight.shape, band, [scales], inputs=inputs)
