"""Unpacks small numbers that share a word, in which the first number has the lowest bits."""

from typing import Any

import torch

_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def unpacked(words: Any, bits: int) -> Any:
    """Split each word into unsigned numbers of `bits` bits, along the last dimension.

    The result is uint8, with one number in each byte. `bits` must divide 8.
    """
    content = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    parts = [content >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return torch.stack(parts, -1).flatten(-2)


def unpacked_fp4(words: Any) -> Any:
    """Unpack words of FP4 numbers (E2M1, with the sign in the highest bit) into floats."""
    sizes = torch.tensor(_FP4)
    return torch.cat([sizes, -sizes])[unpacked(words, 4).int()]
