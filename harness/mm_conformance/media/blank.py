"""Media of the same size with nothing in it."""

from dataclasses import replace

import numpy as np

from mm_conformance.protocol.query import Media


def blanked(item: Media) -> Media:
    """Mid-grey, or silence."""
    if item.modality == "audio":
        return replace(item, data=np.zeros_like(item.data), file=None, embeddings=None)
    grey = np.full((*item.data.shape[:-1], 3), 128, np.uint8)
    return replace(item, data=grey, file=None, embeddings=None)
