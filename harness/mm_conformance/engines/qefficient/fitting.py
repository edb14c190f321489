"""Fits a request's images to the shapes that a program was compiled for."""

from collections.abc import Sequence

import numpy as np

from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.engine import Refusal


def fitted(pixels: Array, compiled: Sequence[Sequence[int]]) -> Array:
    """Return `pixels` in the smallest of the `compiled` shapes that fits, or raise `Refusal`.

    Nothing is scaled. An array of four dimensions, which is a flat list of images or tiles, is
    padded along its first with blank ones, which no placeholder reads. Any other array must match a
    shape exactly.
    """
    for count, *rest in sorted(map(tuple, compiled)):
        has_room = len(pixels) == count or (len(pixels) < count and pixels.ndim == 4)
        if has_room and tuple(rest) == pixels.shape[1:]:
            return np.concatenate([pixels, np.zeros((count - len(pixels), *rest), pixels.dtype)])
    shapes = " or ".join(sorted({str(tuple(shape)) for shape in compiled}))
    raise Refusal(
        f"the program was compiled for pixel_values of {shapes}, and this request has "
        f"{pixels.shape}. Give it images of that size, or other compile_options"
    )
