"""Sound: decoding at its own rate and channels, and two independent resamplers."""

import re
import struct
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mm_conformance import limits
from mm_conformance.media.formats import MediaError, cut_off, open_container
from mm_conformance.query import Media

_MIME_TYPES = {"mp3": "audio/mpeg", "mov": "audio/mp4", "matroska": "audio/webm"}


def decode_audio(content: bytes) -> Media:
    import av

    with open_container(content) as container:
        stream = container.streams.audio[0]
        name = container.format.name.split(",")[0]
        rate, channels, chunks, samples = stream.rate, stream.channels, [], 0
        if not rate:
            raise cut_off("it states no sample rate")
        if rate not in (rates := limits.SAMPLE_RATES):
            raise MediaError(
                f"{rate} Hz is outside the limits of {rates[0]} to {rates[-1]}. Resample it."
            )
        # Packed, because PyAV cannot hold eight planes or more.
        to_float = av.AudioResampler(format="flt")
        for frame in container.decode(stream):
            if frame.sample_rate != rate or frame.layout.nb_channels != channels:
                raise MediaError("its rate or channels change midway. Export the sound again.")
            for converted in to_float.resample(frame):
                chunks.append(converted.to_ndarray().reshape(converted.samples, -1))
                samples += converted.samples
            if samples > limits.MEDIA_SECONDS * rate or samples * channels > limits.AUDIO_SAMPLES:
                raise MediaError(
                    f"the sound is over the limit of {limits.MEDIA_SECONDS} seconds or "
                    f"{limits.AUDIO_SAMPLES} samples. Cut it shorter."
                )
        promised = (container.duration or 0) / 1e6
    if not samples or _ends_early(name, content, promised - samples / rate):
        raise cut_off(f"it ends after {samples / rate:.2f} s")
    data = np.ascontiguousarray(np.concatenate(chunks).T)
    if not np.isfinite(data).all():
        raise MediaError("some samples are not finite numbers. Export the sound again.")
    return Media("audio", data, float(rate), mime_type=_MIME_TYPES.get(name, f"audio/{name}"))


def to_mono(media: Media, rate: int, *, second_resampler: bool = False) -> Media:
    samples = media.data.mean(axis=0, dtype=np.float32)
    if media.rate != rate:
        resample = _resample_with_ffmpeg if second_resampler else _resample_with_soxr
        # Resamplers round the length differently, which could change the number of tokens.
        length = -(-len(samples) * rate // int(media.rate))
        samples = resample(samples, int(media.rate), rate)[:length]
        samples = np.pad(samples, (0, length - len(samples)))
    return replace(media, data=samples[None], rate=float(rate))


def _ends_early(container: str, content: bytes, missing_seconds: float) -> bool:
    if container == "wav":
        (size,) = struct.unpack("<I", content[4:8])
        # A program that writes to a pipe leaves a huge placeholder for the size.
        return bool(len(content) + 8 < size < 0x7FFF0000)
    if container == "ogg":
        return not _has_last_ogg_page(content)
    if container == "aac" or (container == "mp3" and not re.search(b"Xing|Info", content[:65536])):
        return False  # These state no length, and FFmpeg's is a guess.
    return missing_seconds > 0.25


def _has_last_ogg_page(content: bytes) -> bool:
    page = content[content.rfind(b"OggS\0") :]
    if len(page) < 27:
        return False
    body = 27 + page[26]
    return bool(page[5] & 4) and len(page) >= body + sum(page[27:body])


def _resample_with_soxr(samples: NDArray[Any], source: int, rate: int) -> NDArray[Any]:
    import soxr

    return np.asarray(soxr.resample(samples, source, rate))


def _resample_with_ffmpeg(samples: NDArray[Any], source: int, rate: int) -> NDArray[Any]:
    import av

    # Trailing silence carries a very short sound through the filter.
    frame = av.AudioFrame.from_ndarray(np.pad(samples, (0, 256))[None], "flt", "mono")
    frame.sample_rate = source
    resampler = av.AudioResampler("flt", "mono", rate)
    frames = [*resampler.resample(frame), *resampler.resample(None)]
    return np.concatenate([part.to_ndarray()[0] for part in frames])
