"""Unpacks small numbers that share a word, in which the first number has the lowest bits."""

from typing import Any

import torch

from mm_conformance.reference.weights import Recipe, Weight

_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def unpacked(words: Any, bits: int) -> Any:
    """Split each word into unsigned numbers of `bits` bits, along the last dimension.

    The result is uint8, with one number in each byte. If `bits` does not divide 8, the numbers run
    on from one word into the next.
    """
    content = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    count = 8 // bits
    if 8 % bits:  # Then as many bytes as a number has bits hold eight numbers.
        runs = content.unflatten(-1, (-1, bits)).long()
        content, count = (runs << 8 * torch.arange(bits)).sum(-1), 8
    parts = [(content >> bits * place & 2**bits - 1).byte() for place in range(count)]
    return torch.stack(parts, -1).flatten(-2)


def fp4_numbers(words: Weight) -> Weight:
    """Return the FP4 numbers (E2M1, with the sign in the highest bit) that `words` hold, unread."""
    sizes = torch.tensor(_FP4)
    table = torch.cat([sizes, -sizes])
    shape = *words.shape[:-1], 2 * words.itemsize * words.shape[-1]
    name = words.recipe.name
    recipe = Recipe(name, (name, "fp4"), lambda rows: table[unpacked(words.read(rows), 4).int()])
    return Weight(shape, torch.float32, recipe)
