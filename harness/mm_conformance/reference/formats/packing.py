"""Unpacks small numbers that share a word, with the first in its lowest bits."""

from typing import Any

import torch

_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def unpacked(words: Any, bits: int) -> Any:
    """Along the last dimension, as unsigned bytes. `bits` divides 8."""
    content = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    parts = [content >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return torch.stack(parts, -1).flatten(-2)


def unpacked_fp4(words: Any) -> Any:
    """E2M1, with the sign in the highest bit."""
    sizes = torch.tensor(_FP4)
    return torch.cat([sizes, -sizes])[unpacked(words, 4).int()]
