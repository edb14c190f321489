"""Decodes video and animations, and samples their frames evenly in time."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageSequence

from mm_conformance.inputs import limits
from mm_conformance.media.formats import MediaError, cut_off, open_container
from mm_conformance.media.images import check_pixels, on_white
from mm_conformance.media.playback import Playback, damage_notes
from mm_conformance.protocol.query import Media

DEFAULT_FRAMES = 8
_COVER_ART = 0x400
# The names of the HDR formats, by the number of their transfer characteristics in ITU-T H.273.
_HDR = {16: "PQ", 18: "HLG"}


@dataclass(frozen=True)
class _Timeline:
    """When each frame of a clip appears, in order, and how long the last frame stays.

    The times are in seconds. `size` is the frames' width and height in pixels.
    """

    starts: tuple[float, ...]
    last_seconds: float
    size: tuple[int, int]

    @property
    def seconds(self) -> float:
        return self.starts[-1] + self.last_seconds - self.starts[0]


@dataclass(frozen=True)
class _Sampling:
    """The frames that are chosen from a clip, and the clip's average frames a second."""

    rate: float
    indices: tuple[int, ...]
    """The positions that the chosen frames would have if the clip had a constant frame rate."""
    shown: tuple[int, ...]
    """The positions of the frames that are really on the screen at the moments of `indices`."""


@dataclass(frozen=True)
class _Played:
    """What decoding a whole video gave: each frame's start, and the pixels of the chosen frames.

    The starts are in seconds, and `pictures` is keyed by the frame's position in the video. `hdr`
    is `PQ` or `HLG` for an HDR video, and otherwise None.
    """

    starts: tuple[float, ...]
    pictures: dict[int, NDArray[Any]]
    is_damaged: bool
    hdr: str | None


def moving_stream(container: Any) -> Any:
    """Return the container's first video stream that is not cover art, or None if there is none."""
    return next((s for s in container.streams.video if not int(s.disposition) & _COVER_ART), None)


def decode_video(content: bytes, num_frames: int | None) -> Media:
    """Decode a video, and keep `num_frames` frames evenly spaced in time. None means up to 8.

    Raise a `MediaError` if the video has too few frames, or is over a limit. Damage that leaves
    enough frames, and HDR colours, only add to the result's `notes`.
    """
    timeline, missing_seconds = _read_packets(content)
    sampling = _sampling(timeline, num_frames)
    played = _play(content, timeline, sampling)
    # Most packets hold one frame, but some show none, and a damaged one may not decode.
    if len(played.starts) != len(timeline.starts):
        timeline = replace(timeline, starts=played.starts)
        sampling = _sampling(timeline, num_frames)
        played = _play(content, timeline, sampling)
    notes = damage_notes(played.is_damaged, timeline.seconds, timeline.seconds + missing_seconds)
    if played.hdr:
        notes += (
            f"it is HDR ({played.hdr}), and is not tone-mapped, so every side gets paler frames "
            "than a player shows. Convert it to SDR for true colours",
        )
    return _clip(timeline, sampling, played.pictures, notes)


def decode_animation(image: Image.Image, num_frames: int | None) -> Media:
    """Decode an animated GIF, PNG or WebP as a video of `num_frames` evenly spaced frames.

    None means up to 8 frames. Transparent pixels are laid over white. If a frame is damaged, the
    video ends before that frame and gets a note.
    """
    starts, now, is_damaged = list[float](), 0.0, False
    try:
        for frame in ImageSequence.Iterator(image):
            check_pixels(*frame.size)
            frame.load()
            starts.append(now)
            # Browsers show a frame that states no duration for a tenth of a second.
            now += (frame.info.get("duration") or 100) / 1000
            _check_length(len(starts), now, frame.size, limits.ANIMATION_PIXELS)
    except MediaError:
        raise
    except Exception:  # Each of Pillow's decoders has exceptions of its own.
        is_damaged = True
    timeline = _Timeline(tuple(starts), now - max(starts, default=0), image.size)
    sampling, pictures = _sampling(timeline, num_frames), {}
    try:
        for index in sorted(set(sampling.shown)):
            image.seek(index)
            pictures[index] = on_white(np.asarray(image.convert("RGBA")))
    except Exception as error:
        raise cut_off(error) from error
    return _clip(timeline, sampling, pictures, damage_notes(is_damaged, now))


def _read_packets(content: bytes) -> tuple[_Timeline, float]:
    """Work out a video's timeline from its packets, without decoding them.

    Return the timeline, which says when each frame appears, and the seconds by which the length in
    the file's header exceeds the end of its last packet. That number may be negative.
    """
    with open_container(content) as container:
        stream = moving_stream(container)
        if not stream.codec_context.width or not stream.codec_context.height:
            raise cut_off("it states no picture size")
        size = (
            max(1, round(stream.codec_context.width * (stream.sample_aspect_ratio or 1))),
            stream.codec_context.height,
        )
        check_pixels(max(stream.codec_context.width, size[0]), size[1])
        tick = float(stream.time_base or 0)
        starts = list[float]()
        last_seconds = 0.0
        end_of_all = 0.0
        last_dts, offset = None, 0.0
        for packet in Playback(container, stream).packets():
            if packet.pts is not None and packet.time_base:
                last_tick = packet.pts + (packet.duration or 0)
                end_of_all = max(end_of_all, last_tick * float(packet.time_base))
            if packet.stream.index == stream.index and packet.size and not packet.is_discard:
                start = _start(stream, packet, len(starts))
                if last_dts is not None and packet.dts is not None and packet.dts < last_dts:
                    offset = max(starts) + last_seconds - start  # Another file was joined on.
                last_dts = last_dts if packet.dts is None else packet.dts
                starts.append(start + offset)
                # MP4 gives durations in decoding order, so only the last packet's ends the clip.
                last_seconds = (packet.duration or 0) * tick or 1 / _rate(stream)
                _check_length(len(starts), starts[-1] - starts[0], size, limits.VIDEO_PIXELS)
        # FFmpeg scales an AVI's duration to the bytes that are there, but not its count of ticks.
        is_avi = container.format.name == "avi"
        stated = stream.frames * tick if is_avi else (container.duration or 0) / 1e6
    end = max(max(starts, default=0) + last_seconds, end_of_all)
    return _Timeline(tuple(sorted(starts)), last_seconds, size), stated - end


def _play(content: bytes, timeline: _Timeline, sampling: _Sampling) -> _Played:
    """Decode the whole video, and keep the pixels of the frames that `sampling` has chosen."""
    (width, height), starts, pictures = timeline.size, list[float](), {}
    with open_container(content) as container:
        stream = moving_stream(container)
        # A later frame can be larger than the header says.
        stream.codec_context.options = {"max_pixels": str(limits.IMAGE_PIXELS)}
        playback = Playback(container, stream)
        for index, frame in enumerate(playback.frames()):
            starts.append(_start(stream, frame, index))
            _check_length(len(starts), 0, timeline.size, limits.VIDEO_PIXELS)
            if index in sampling.shown:
                pixels = frame.to_ndarray(format="rgb24", width=width, height=height)
                pictures[index] = _as_displayed(pixels, frame)
        hdr = _HDR.get(stream.codec_context.color_trc)
    return _Played(tuple(sorted(starts)), pictures, playback.is_damaged, hdr)


def _as_displayed(pixels: NDArray[Any], frame: Any) -> NDArray[Any]:
    """Return the pixels turned and mirrored as the frame's display matrix says, if it has any.

    The matrix takes (x, y) to (ax + cy, bx + dy).
    """
    with contextlib.suppress(KeyError):
        a, b, _, c, d = np.frombuffer(bytes(frame.side_data["DISPLAYMATRIX"]), np.int32)[
            :5
        ].tolist()
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return pixels


def _rate(stream: Any) -> float:
    return float(stream.average_rate or stream.guessed_rate or 25)


def _start(stream: Any, timed: Any, index: int) -> float:
    """Return the time, in seconds, at which `timed`, a packet or a frame, comes on the screen.

    If it has no timestamp, the time is worked out from the frame rate and its position, `index`.
    """
    if timed.pts is None:
        return index / _rate(stream)
    return float(timed.pts * float(stream.time_base or 0))


def _sampling(timeline: _Timeline, num_frames: int | None) -> _Sampling:
    total, (width, height) = len(timeline.starts), timeline.size
    if not total:
        raise cut_off("no frame decodes")
    count = num_frames or min(DEFAULT_FRAMES, total)
    if count > total:
        raise MediaError(f"num_frames is {count}, but the clip has only {total}. Ask for fewer.")
    if count * width * height > limits.PIXELS_PER_CASE:
        raise MediaError(
            f"{count} frames of {width}x{height} are over the limit of "
            f"{limits.PIXELS_PER_CASE} pixels. Ask for fewer, or scale the clip down."
        )
    # Engines know only a constant rate, so a variable one is read off a steady clock.
    rate = round(total / max(timeline.seconds, 1e-3), 3)
    indices = np.linspace(0, total - 1, count).round().astype(int)
    since_first = np.array(timeline.starts) - timeline.starts[0]
    shown = np.searchsorted(since_first, (indices + 0.25) / rate, "right") - 1
    return _Sampling(rate, tuple(indices.tolist()), tuple(shown.tolist()))


def _clip(
    timeline: _Timeline,
    sampling: _Sampling,
    pictures: dict[int, NDArray[Any]],
    notes: tuple[str, ...],
) -> Media:
    if len({picture.shape for picture in pictures.values()}) > 1:
        raise MediaError("its frames differ in shape. Export the clip again.")
    data = np.stack([pictures[index] for index in sampling.shown])
    return Media("video", data, sampling.rate, sampling.indices, len(timeline.starts), notes=notes)


def _check_length(frames: int, seconds: float, size: tuple[int, int], most_pixels: int) -> None:
    if frames > limits.VIDEO_FRAMES or seconds > limits.MEDIA_SECONDS:
        raise MediaError(
            f"the clip is over the limit of {limits.VIDEO_FRAMES} frames or "
            f"{limits.MEDIA_SECONDS} seconds. Cut it shorter."
        )
    if frames * size[0] * size[1] > most_pixels:
        raise MediaError(
            f"the clip is over the limit of {most_pixels} pixels in all its frames. "
            "Cut it shorter, or scale it down."
        )
