"""Makes blank media, to show whether an answer depends on what the media holds."""

from dataclasses import replace

import numpy as np

from mm_conformance.protocol.query import Media


def blanked(item: Media) -> Media:
    """Return media of the same size that is all mid-grey, or for audio silent.

    The copy has no `file` and no `embeddings`, since an engine would use those in place of the
    data.
    """
    if item.modality == "audio":
        return replace(item, data=np.zeros_like(item.data), file=None, embeddings=None)
    grey = np.full((*item.data.shape[:-1], 3), 128, np.uint8)
    return replace(item, data=grey, file=None, embeddings=None)
