"""Decodes sound at its own rate and channels, and resamples it with either of two libraries."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from mm_conformance.inputs import limits
from mm_conformance.media.formats import MediaError, cut_off, open_container
from mm_conformance.media.playback import Playback, damage_notes
from mm_conformance.protocol.query import Media

_MIME_TYPES = {"mp3": "audio/mpeg", "mov": "audio/mp4", "matroska": "audio/webm"}
_RIFF_BYTE_ORDERS: dict[bytes, Literal["little", "big"]] = {
    b"RIFFWAVE": "little",
    b"RIFXWAVE": "big",
}
# A program that writes a WAV to a pipe cannot know the size, and states at least this much.
_RIFF_UNKNOWN_SIZE = 0x7FFF0000


def decode_audio(content: bytes) -> Media:
    """Decode the file's first sound track, at the rate and in the channels that it starts with.

    Raise a `MediaError` if no audio decodes, a sample is not finite, or the rate or length is over
    a limit. Damage that leaves some audio, and any further tracks, only add to the result's
    `notes`.
    """
    with open_container(content) as container:
        stream = container.streams.audio[0]
        name = container.format.name.split(",")[0]
        rate = stream.codec_context.rate
        playback = Playback(container, stream)
        chunks = []
        samples = 0
        if not rate:
            raise cut_off("it states no sample rate")
        if rate not in (rates := limits.SAMPLE_RATES):
            raise MediaError(
                f"{rate} Hz is outside the limits of {rates[0]} to {rates[-1]}. Resample it."
            )
        if content.startswith(b"RIFX"):
            playback.decoder = _big_endian(stream.codec_context)
        for chunk in _as_floats(playback.frames(), rate):
            chunks.append(chunk)
            samples += len(chunk)
            too_many = samples * chunk.shape[1] > limits.AUDIO_SAMPLES
            if samples > limits.MEDIA_SECONDS * rate or too_many:
                raise MediaError(
                    f"the audio is over the limit of {limits.MEDIA_SECONDS} seconds or "
                    f"{limits.AUDIO_SAMPLES} samples. Cut it shorter."
                )
        notes = damage_notes(playback.is_damaged, samples / rate, _stated_seconds(playback))
        if (tracks := len(container.streams.audio)) > 1:
            notes += (f"it has {tracks} audio tracks, and only the first is used",)
    if order := _RIFF_BYTE_ORDERS.get(content[:4] + content[8:12]):
        # FFmpeg ignores the size that a WAV states, and calls the end of a WAV that states no size
        # corrupt. So the size is checked here.
        size = int.from_bytes(content[4:8], order)
        share = size / len(content) if size < _RIFF_UNKNOWN_SIZE else 0
        notes = damage_notes(False, samples / rate, share * samples / rate)
    if not samples:
        raise cut_off("no audio decodes")
    data = np.ascontiguousarray(np.concatenate(chunks).T)
    if not np.isfinite(data).all():
        raise MediaError("some samples are not finite numbers. Export the audio again.")
    mime_type = _MIME_TYPES.get(name, f"audio/{name}")
    return Media("audio", data, float(rate), mime_type=mime_type, notes=notes)


def to_mono(media: Media, rate: int, *, second_resampler: bool = False) -> Media:
    """Return the audio mixed down to one channel, and resampled to `rate`.

    soxr does the resampling, or FFmpeg with `second_resampler`.
    """
    samples = media.data.mean(axis=0, dtype=np.float32)
    if media.rate != rate:
        resample = _resample_with_ffmpeg if second_resampler else _resample_with_soxr
        # Resamplers round the length differently, which could change the number of tokens.
        length = -(-len(samples) * rate // int(media.rate))
        samples = resample(samples, int(media.rate), rate)[:length]
        samples = np.pad(samples, (0, length - len(samples)))
    return replace(media, data=samples[None], rate=float(rate))


def _big_endian(decoder: Any) -> Any:
    """Return the big-endian counterpart of a little-endian PCM decoder, or any other unchanged.

    FFmpeg reads a big-endian WAV's header, but then takes its samples for little-endian.
    """
    import av

    if not decoder.name.endswith("le"):
        return decoder
    other: Any = av.CodecContext.create(decoder.name.removesuffix("le") + "be", "r")
    other.sample_rate, other.layout = decoder.sample_rate, decoder.layout
    return other


def _as_floats(frames: Iterable[Any], rate: int) -> Iterator[NDArray[Any]]:
    """Yield the decoded frames as float arrays of (samples, channels), all at `rate`.

    All get the first frame's channels, since joined files may change their rate or channels midway.
    """
    import av

    layout = None
    for _, alike in itertools.groupby(frames, lambda f: (f.sample_rate, f.layout, f.format.name)):
        first = next(alike)
        layout = layout or first.layout
        # The samples are interleaved, because PyAV cannot hold eight planes or more.
        to_float = av.AudioResampler("flt", layout, rate)
        for frame in itertools.chain([first], alike, [None]):
            for converted in to_float.resample(frame):
                yield converted.to_ndarray().reshape(converted.samples, -1)


def _stated_seconds(playback: Playback) -> float:
    """Return the track's seconds according to the file's header, or 0 if the header states none.

    A length that looks like FFmpeg's own estimate from the bit rate counts as not stated. That test
    needs `playback` to have been read to its end.
    """
    container, stream = playback.container, playback.stream
    if stream.duration:
        seconds = float(stream.duration * stream.time_base)
    else:
        whole = (container.duration or 0) - (container.start_time or 0)
        seconds = whole / 1e6 if len(container.streams) == 1 else 0
    # Without a header, FFmpeg works a length out from the size and the first frames' bit rate.
    estimate = 8 * playback.bytes_read / (stream.codec_context.bit_rate or math.inf)
    return 0 if math.isclose(seconds, estimate, rel_tol=0.05) else seconds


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
