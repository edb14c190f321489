"""Mistakes in reading and preparing media."""

import io
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from benchmarks.verdict.engine import PlantedEngine, wrap
from mm_conformance.engines import Media


def _change(engine: PlantedEngine, change: Callable[[Any], Any], *modalities: str) -> None:
    def changed(item: Media) -> Media:
        if item.modality not in (modalities or ("image", "video")):
            return item
        return replace(item, data=np.ascontiguousarray(change(item.data)))

    engine.change_media(changed)


def _change_picture(engine: PlantedEngine, change: Callable[[Image.Image], Image.Image]) -> None:
    _change(engine, lambda pixels: change(Image.fromarray(pixels)).convert("RGB"), "image")


def resize_filter(engine: PlantedEngine, name: str) -> None:
    engine.change_options(resample=int(Image.Resampling[name]))


def normalisation(engine: PlantedEngine, mean: list[float], deviation: list[float]) -> None:
    engine.change_options(image_mean=mean, image_std=deviation)


def bgr(engine: PlantedEngine) -> None:
    _change(engine, lambda pixels: pixels[..., [2, 1, 0, 3][: pixels.shape[-1]]])


def mirrored(engine: PlantedEngine) -> None:
    _change(engine, lambda pixels: pixels[..., ::-1, :])


def upside_down(engine: PlantedEngine) -> None:
    _change(engine, lambda pixels: pixels[..., ::-1, :, :])


def grey(engine: PlantedEngine) -> None:
    _change_picture(engine, lambda picture: picture.convert("L"))


def saved_as_jpeg(engine: PlantedEngine, quality: int) -> None:
    def saved(picture: Image.Image) -> Image.Image:
        picture.save(file := io.BytesIO(), "JPEG", quality=quality)
        return Image.open(file)

    _change_picture(engine, saved)


def letterboxed(engine: PlantedEngine) -> None:
    """Padded to a square, in as many tiles as before."""

    def padded(picture: Image.Image) -> Image.Image:
        return ImageOps.pad(picture, (max(picture.size),) * 2).resize(picture.size)

    _change_picture(engine, padded)


def limited_range(engine: PlantedEngine) -> None:
    """A decoder that leaves a clip's levels between 16 and 235."""
    _change(engine, lambda frames: np.uint8((16 + frames * (219 / 255)).round()), "video")


def cropped(engine: PlantedEngine, kept: float) -> None:
    def crop(pixels: Any) -> Any:
        top, left = (round(length * (1 - kept) / 2) for length in pixels.shape[:2])
        return pixels[top : pixels.shape[0] - top, left : pixels.shape[1] - left]

    _change(engine, crop, "image")


def premultiplied(engine: PlantedEngine) -> None:
    def flatten(pixels: Any) -> Any:
        return np.asarray(Image.fromarray(pixels).convert("RGBA").convert("RGBa"))[..., :3]

    _change(engine, flatten, "image")


def exif_ignored(engine: PlantedEngine) -> None:
    def decode(item: Media) -> Media:
        if item.file is None:
            return item
        return replace(item, data=np.asarray(Image.open(io.BytesIO(item.file)).convert("RGB")))

    engine.info = replace(engine.info, decodes=("image",))
    engine.change_media(decode)


def height_for_channels(engine: PlantedEngine) -> None:
    def misread(pixels: Any) -> Any:
        if len(pixels) not in (1, 3):
            return pixels
        return np.moveaxis(np.repeat(pixels, 3 // len(pixels), axis=0), 0, -1)

    _change(engine, misread, "image")


def tiling_off(engine: PlantedEngine) -> None:
    engine.change_options(do_image_splitting=False)


def tiles_rounded_down(engine: PlantedEngine, edge: int) -> None:
    def floor(pixels: Any) -> Any:
        height, width = (n // edge * edge or n for n in pixels.shape[:2])
        return np.asarray(Image.fromarray(pixels).resize((width, height)))

    _change(engine, floor, "image")


def overview_first(engine: PlantedEngine) -> None:
    """The whole picture belongs after its tiles."""

    def encode(original: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = original(*args, **kwargs)
        if "pixel_values" in inputs:
            inputs["pixel_values"] = inputs["pixel_values"].roll(1, dims=1)
        return inputs

    wrap(engine.prompter, "encode", encode)


def frames_reversed(engine: PlantedEngine) -> None:
    _change(engine, lambda frames: frames[::-1], "video")


def keyframe_repeated(engine: PlantedEngine) -> None:
    _change(engine, lambda frames: np.stack([frames[0]] * len(frames)), "video")


def frame_rate_assumed(engine: PlantedEngine, rate: float) -> None:
    engine.change_media(lambda item: replace(item, rate=rate) if item.modality == "video" else item)


def _takes_raw_sound(engine: PlantedEngine, prepare: Callable[[Media], Media]) -> None:
    engine.info = replace(engine.info, audio_rate=None)
    engine.change_media(prepare)


def rate_ignored(engine: PlantedEngine) -> None:
    _takes_raw_sound(engine, lambda item: replace(item, data=item.data.mean(0, keepdims=True)))


def left_channel(engine: PlantedEngine) -> None:
    import soxr

    rate = engine.prompter.audio_rate
    _takes_raw_sound(
        engine, lambda m: replace(m, data=soxr.resample(m.data[0], m.rate, rate)[None])
    )


def samples_dropped(engine: PlantedEngine) -> None:
    """Resampling with no low-pass filter."""

    def resampled(item: Media) -> Media:
        kept = np.arange(0, item.data.shape[1], item.rate / engine.prompter.audio_rate)
        return replace(item, data=item.data.mean(0, keepdims=True)[:, kept.astype(int)])

    _takes_raw_sound(engine, resampled)


def gain(engine: PlantedEngine, factor: float) -> None:
    _change(engine, lambda samples: samples * factor, "audio")


def last_chunk_lost(engine: PlantedEngine, seconds: float) -> None:
    lost = int(seconds * engine.prompter.audio_rate)
    _change(engine, lambda samples: samples[:, :-lost], "audio")
