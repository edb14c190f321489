"""Dequantises MXFP4 experts, as gpt-oss stores them, with transformers' own function."""

from typing import Any

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from mm_conformance.protocol.precision import Storage
from mm_conformance.reference.formats.layers import Checkpoint, Format, FormatError


def format_of(_: dict[str, Any]) -> Format:
    return Format(Storage("MXFP4"), _dequantise)


def _dequantise(checkpoint: Checkpoint) -> None:
    for name in checkpoint.layers_with("_blocks"):
        _put(checkpoint, name)


def _put(checkpoint: Checkpoint, name: str) -> None:
    blocks, scales = checkpoint.take(f"{name}_blocks"), checkpoint.take(f"{name}_scales")
    if blocks.dim() != 4 or blocks.shape[:3] != scales.shape:
        raise FormatError(f"the blocks and the scales of {name} do not fit together")
    experts, outputs, groups, size = blocks.shape

    def band(rows: slice) -> Any:
        return convert_moe_packed_tensors(blocks.read(rows), scales.read(rows), dtype=torch.float32)

    checkpoint.put(name, (experts, 2 * groups * size, outputs), band, [])
