"""Small copies of media for the HTML report, as data URIs."""

import base64
import io
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mm_conformance.media.audio import to_mono
from mm_conformance.protocol.query import Media

_PICTURE_EDGE = 512
_FRAME_EDGE = 160
_MOST_FRAMES = 16
_AUDIO_RATE = 16000
_AUDIO_SECONDS = 60


def preview(media: Media) -> tuple[tuple[str, ...], str]:
    """Return small copies of the media as data URIs, and words for how much of it they show.

    An image gives one URI, a video gives a URI for each of up to 16 frames, and audio gives one URI
    for its first 60 seconds. The words are empty if no frames or seconds are left out.
    """
    if media.modality == "image":
        return (_picture(media.data, _PICTURE_EDGE),), ""
    if media.modality == "video":
        count = len(media.data)
        shown = np.linspace(0, count - 1, min(count, _MOST_FRAMES)).round().astype(int)
        share = f"{len(shown)} of {count} frames, evenly spaced" if count > len(shown) else ""
        return tuple(_picture(media.data[n], _FRAME_EDGE) for n in shown), share
    samples = to_mono(media, _AUDIO_RATE).data
    seconds = math.ceil(samples.shape[1] / _AUDIO_RATE)
    share = f"the first {_AUDIO_SECONDS} of {seconds} seconds" if seconds > _AUDIO_SECONDS else ""
    return (_audio(samples[:, : _AUDIO_RATE * _AUDIO_SECONDS]),), share


def _picture(pixels: NDArray[Any], edge: int) -> str:
    image = Image.fromarray(pixels)
    image.thumbnail((edge, edge))
    buffer = io.BytesIO()
    image.save(buffer, "WEBP", quality=60, method=2)
    return _data_uri("image/webp", buffer)


def _audio(samples: NDArray[Any]) -> str:
    import av

    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp3") as container:
        stream: Any = container.add_stream("mp3", rate=_AUDIO_RATE, layout="mono")
        stream.codec_context.bit_rate = 24000
        frame = av.AudioFrame.from_ndarray(np.clip(samples, -1, 1), "fltp", "mono")
        frame.sample_rate = _AUDIO_RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return _data_uri("audio/mpeg", buffer)


def _data_uri(mime_type: str, buffer: io.BytesIO) -> str:
    return f"data:{mime_type};base64,{base64.b64encode(buffer.getvalue()).decode()}"
