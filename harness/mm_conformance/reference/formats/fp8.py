"""Dequantises FP8 weights that have a scale for each block, each row or the whole tensor.

DeepSeek and Qwen publish a scale for each block. MXFP8 is the same with blocks of 1 by 32, and
DeepSeek-V4 adds experts in MXFP4. transformers' own code rejects a layer whose last block is short,
which DeepSeek-V3 has.
"""

from dataclasses import replace
from typing import Any

import torch

from mm_conformance.protocol.precision import Storage
from mm_conformance.reference.formats import scaled
from mm_conformance.reference.formats.layers import Checkpoint, Format, FormatError
from mm_conformance.reference.rounding import FP8, MX_GROUP


def format_of(settings: dict[str, Any]) -> Format:
    is_mx = settings["quant_method"].lower() == "mxfp8"
    block = settings.get("weight_block_size") or ((1, MX_GROUP) if is_mx else None)
    if block and (len(block) != 2 or min(block) < 1):
        raise FormatError(f"its weight_block_size, {block}, is not two sizes")
    dynamic = replace(FP8, group=int(block[1])) if block else FP8
    if is_mx or settings.get("scale_fmt") == "ue8m0":
        dynamic = replace(dynamic, scale_format="power-above")

    def dequantise(checkpoint: Checkpoint) -> None:
        for name, scale in scaled.scaled_weights(checkpoint).items():
            inputs, scales = (
                scaled.fixed_if_stored(checkpoint, name, dynamic),
                checkpoint.take(scale),
            )
            is_fp4 = checkpoint.tensors[name].dtype == torch.int8 and scales.itemsize == 1
            numbers = (scaled.take_fp4 if is_fp4 else scaled.take_fp8)(checkpoint, name)
            shared = (1, MX_GROUP) if is_fp4 else block
            scaled.put_scaled(checkpoint, name, numbers, scales, shared, inputs)

    name = "MXFP8" if is_mx else "block-scaled FP8" if block else "FP8"
    return Format(Storage(name, 8, bool(settings.get("kv_cache_scheme"))), dequantise)
