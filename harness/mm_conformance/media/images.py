"""Decodes and resizes still images."""

import io
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from mm_conformance.inputs import limits
from mm_conformance.media.formats import MediaError, cut_off
from mm_conformance.protocol.query import Media

_FORMATS = ["PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF"]
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*", b"GIF8")
_BITS_PER_SAMPLE = 258  # The number of that tag in a TIFF.
_BRANDS = (b"ftypavif", b"ftypavis", b"ftypheic", b"ftypheix", b"ftypmif1")


def open_image(content: bytes) -> Image.Image | None:
    """Open an image without decoding its pixels. Return None if the file is of another kind.

    Raise a `MediaError` if the file is an image, but has a damaged header or too many pixels.
    """
    formats = _FORMATS
    if content[4:8] == b"ftyp":
        import pillow_heif

        pillow_heif.register_heif_opener()
        formats = [*formats, "HEIF"]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = Image.open(io.BytesIO(content), formats=formats)
    except UnidentifiedImageError:
        if content.startswith(_SIGNATURES) or content[4:12] in _BRANDS:
            raise cut_off("its header is incomplete") from None
        return None
    except Image.DecompressionBombError:
        raise _too_large("the image") from None
    except Exception as error:  # Each of Pillow's decoders has exceptions of its own.
        raise cut_off(error) from error
    check_pixels(*image.size)
    return image


def is_animation(image: Image.Image) -> bool:
    # The further frames of a phone's JPEG or HEIC, or of a TIFF, are not a sequence in time.
    try:
        return image.format in ("GIF", "PNG", "WEBP") and getattr(image, "is_animated", False)
    except Exception as error:
        raise cut_off(error) from error


def check_pixels(width: int, height: int) -> None:
    """Raise a `MediaError` if a picture of this size is over the limit of pixels."""
    if width * height > limits.IMAGE_PIXELS:
        raise _too_large(f"{width}x{height}")


def decode_image(image: Image.Image, *, upright: bool = True) -> Media:
    """Decode an opened image to 8-bit RGB, or to RGBA if any pixel is transparent.

    With `upright`, the image is turned as its EXIF orientation says.
    """
    kind = "JPEG" if image.format == "MPO" else image.format
    mime_type = Image.MIME.get(kind or "", "application/octet-stream")
    bits = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, (16,))
    try:
        image.load()
        if upright:
            with suppress(Exception):  # Viewers show a picture whose EXIF data is damaged.
                ImageOps.exif_transpose(image, in_place=True)
        pixels = np.asarray(_to_eight_bit_colour(image, min(bits[0], 16)))
    except Exception as error:
        raise cut_off(error) from error
    if pixels.shape[-1] == 4 and pixels[..., 3].min() == 255:
        pixels = pixels[..., :3]
    has_pages = image.format == "TIFF" and getattr(image, "is_animated", False)
    notes = ("it has several pages, and only the first is used",) if has_pages else ()
    return Media("image", pixels, mime_type=mime_type, notes=notes)


def scaled_size(width: int, height: int, factor: float) -> tuple[int, int]:
    """Return the width and height scaled by `factor`, and rounded down.

    Raise a `MediaError` if that leaves no pixels, or too many.
    """
    size = int(width * factor), int(height * factor)
    if min(size) < 1:
        raise MediaError(f"{factor} leaves no pixels of {width}x{height}. Use a larger factor.")
    check_pixels(*size)
    return size


def resize(pixels: NDArray[Any], factor: float) -> NDArray[Any]:
    if factor == 1:
        return pixels
    size = scaled_size(pixels.shape[1], pixels.shape[0], factor)
    # Band by band, since Pillow would otherwise erase the colour under transparent pixels.
    bands = Image.fromarray(pixels).split()
    return np.stack([np.asarray(b.resize(size, Image.Resampling.BICUBIC)) for b in bands], axis=-1)


def on_white(pixels: NDArray[Any]) -> NDArray[Any]:
    """Return RGBA pixels as RGB, laid over a white background.

    RGB pixels are returned unchanged.
    """
    if pixels.shape[-1] != 4:
        return pixels
    image = Image.fromarray(pixels)
    white = Image.new("RGBA", image.size, "white")
    return np.asarray(Image.alpha_composite(white, image).convert("RGB"))


def _to_eight_bit_colour(image: Image.Image, bits: int) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips at 255, which turns a 16-bit image white.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 2**bits - 1 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        try:
            screen = ImageCms.createProfile("sRGB")
            shown = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB")
        except ImageCms.PyCMSError:
            shown = None
        image = shown or image
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


def _too_large(what: str) -> MediaError:
    return MediaError(f"{what} is over the limit of {limits.IMAGE_PIXELS} pixels. Scale it down.")
