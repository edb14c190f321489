"""Video and animations, sampled evenly in time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageSequence

from mm_conformance import limits
from mm_conformance.media.formats import MediaError, cut_off, open_container
from mm_conformance.media.images import check_pixels, on_white
from mm_conformance.query import Media

DEFAULT_FRAMES = 8


def decode_video(content: bytes, num_frames: int | None) -> Media:
    with open_container(content) as container:
        stream = container.streams.video[0]
        if not stream.width or not stream.height:
            raise cut_off("it states no picture size")
        size = max(1, round(stream.width * (stream.sample_aspect_ratio or 1))), stream.height
        check_pixels(max(stream.width, size[0]), size[1])
        rate = float(stream.average_rate or stream.guessed_rate or 25)
        tick = float(stream.time_base or 0)
        starts: list[float] = []
        packets, last_duration, end_of_all = 0, 0.0, 0.0
        for packet in container.demux():
            if packet.pts is not None and packet.time_base:
                last_tick = packet.pts + (packet.duration or 0)
                end_of_all = max(end_of_all, last_tick * float(packet.time_base))
            if packet.stream.index != stream.index:
                continue
            if packet.is_corrupt:
                raise cut_off("a frame is incomplete")
            packets += packet.size > 0
            if packet.size and not packet.is_discard:
                starts.append(len(starts) / rate if packet.pts is None else packet.pts * tick)
                # MP4 gives durations in decoding order, so only the last one ends the clip.
                last_duration = (packet.duration or 0) * tick or 1 / rate
                _check_length(len(starts), starts[-1] - starts[0], size, limits.VIDEO_PIXELS)
        end = max(starts, default=0) + last_duration
        missing = (container.duration or 0) / 1e6 - max(end, end_of_all)
        if not starts or packets < stream.frames or missing > max(0.25, 2 / rate):
            raise cut_off(f"it ends after {len(starts)} frames")

    def frames(wanted: set[int]) -> Iterator[NDArray[Any]]:
        with open_container(content) as container:
            # A later frame can be larger than the header says.
            decoder = container.streams.video[0].codec_context
            decoder.options = {"max_pixels": str(limits.IMAGE_PIXELS)}
            for index, frame in enumerate(container.decode(video=0)):
                if index in wanted:
                    pixels = frame.to_ndarray(format="rgb24", width=size[0], height=size[1])
                    yield np.rot90(pixels, round(frame.rotation / 90))
                if index == max(wanted):
                    return

    return _sample(np.sort(starts), end, size, num_frames, frames)


def decode_animation(image: Image.Image, num_frames: int | None) -> Media:
    def frames(wanted: set[int]) -> Iterator[NDArray[Any]]:
        for index in sorted(wanted):
            image.seek(index)
            yield on_white(np.asarray(image.convert("RGBA")))

    try:
        times = [0.0]
        for frame in ImageSequence.Iterator(image):
            check_pixels(*frame.size)
            frame.load()
            # Browsers show a frame that states no duration for a tenth of a second.
            times.append(times[-1] + (frame.info.get("duration") or 100) / 1000)
            _check_length(len(times) - 1, times[-1], frame.size, limits.ANIMATION_PIXELS)
        return _sample(np.array(times[:-1]), times[-1], image.size, num_frames, frames)
    except MediaError:
        raise
    except Exception as error:  # Each of Pillow's decoders has exceptions of its own.
        raise cut_off(error) from error


def _sample(
    starts: NDArray[Any],
    end: float,
    size: tuple[int, int],
    num_frames: int | None,
    read: Callable[[set[int]], Iterator[NDArray[Any]]],
) -> Media:
    total = len(starts)
    count = num_frames or min(DEFAULT_FRAMES, total)
    if count > total:
        raise MediaError(f"num_frames is {count}, but the clip has only {total}. Ask for fewer.")
    if count * size[0] * size[1] > limits.PIXELS_PER_CASE:
        raise MediaError(
            f"{count} frames of {size[0]}x{size[1]} are over the limit of "
            f"{limits.PIXELS_PER_CASE} pixels. Ask for fewer, or scale the clip down."
        )
    # Engines know only a constant rate, so a variable one is read off a steady clock.
    rate = round(total / max(end - float(starts[0]), 1e-3), 3)
    indices = np.linspace(0, total - 1, count).round().astype(int)
    shown = (np.searchsorted(starts - starts[0], (indices + 0.25) / rate, "right") - 1).tolist()
    decoded = dict(zip(sorted(set(shown)), read(set(shown)), strict=False))
    if len(decoded) < len(set(shown)):
        raise cut_off("its last frames do not decode")
    data = np.stack([decoded[index] for index in shown])
    return Media("video", data, rate, tuple(indices.tolist()), total)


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
