"""Mistakes in taking over what a media decoder gives, and in making a spectrogram of it."""

from dataclasses import replace
from typing import Any

import numpy as np
import soxr
from transformers.audio_utils import mel_filter_bank

from benchmarks.verdict.engine import PlantedEngine
from mm_conformance.engines import Media


def row_padding_ignored(engine: PlantedEngine, alignment: int) -> None:
    """The decoder pads each row to a multiple of `alignment` bytes, and the reader does not know.

    So a picture whose rows need padding is sheared, and its colours shift from row to row.
    """

    def misread(item: Media) -> Media:
        rows = item.data.reshape(len(item.data), -1)
        padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % alignment)))
        return replace(item, data=padded.ravel()[: rows.size].reshape(item.data.shape))

    engine.change_media(lambda item: misread(item) if item.modality == "image" else item)


def colour_matrix(engine: PlantedEngine) -> None:
    """A clip that was coded with the colour matrix of BT.601 is decoded with that of BT.709."""
    there_and_back = np.linalg.inv(_to_luma_and_chroma(0.2126, 0.0722))
    there_and_back = there_and_back @ _to_luma_and_chroma(0.299, 0.114)

    def misread(item: Media) -> Media:
        frames = (item.data @ there_and_back.T).round().clip(0, 255)
        return replace(item, data=frames.astype(np.uint8))

    engine.change_media(lambda item: misread(item) if item.modality == "video" else item)


def _to_luma_and_chroma(red: float, blue: float) -> Any:
    """Return the matrix from RGB to YCbCr, for these shares of red and blue in the luma."""
    luma, (only_red, _, only_blue) = np.array([red, 1 - red - blue, blue]), np.eye(3)
    return np.stack([luma, (only_blue - luma) / (2 - 2 * blue), (only_red - luma) / (2 - 2 * red)])


def coding_order(engine: PlantedEngine) -> None:
    """Frames come in the order of their coding, in which each B-frame follows the next frame."""

    def misread(item: Media) -> Media:
        order = sorted(range(len(item.data)), key=lambda frame: frame + 2 * (frame % 2))
        return replace(item, data=item.data[order])

    engine.change_media(lambda item: misread(item) if item.modality == "video" else item)


def interleaved_as_mono(engine: PlantedEngine) -> None:
    """The interleaved samples of all channels are read as one channel."""

    def misread(item: Media) -> Media:
        samples = soxr.resample(item.data.T.ravel(), item.rate, engine.prompter.audio_rate)
        return replace(item, data=samples[None])

    engine.info = replace(engine.info, audio_rate=None)
    engine.change_media(misread)


def htk_mel_scale(engine: PlantedEngine) -> None:
    """The mel filters are spaced by HTK's formula, which is torchaudio's default, not Slaney's."""
    extractor = engine.prompter.processor.feature_extractor
    rate, (bins, filters) = extractor.sampling_rate, extractor.mel_filters.shape
    extractor.mel_filters = mel_filter_bank(bins, filters, 0, rate / 2, rate, "slaney", "htk")
