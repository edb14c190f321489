import base64

import numpy as np
import pytest
from PIL import Image

from mm_conformance.media.decode import decode, resized
from mm_conformance.media.formats import MediaError
from mm_conformance.media.images import on_white
from mm_conformance.media.previews import preview
from tests.media.samples import BLUE, RED, distance, picture, saved

LOSSY = ["JPEG", "WEBP", "AVIF", "HEIF"]
# What has to be done to an upright picture to store it under each EXIF orientation.
STORED_AS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "BMP", "GIF", "PPM", *LOSSY])
def test_every_format_gives_the_picture(kind):
    media = decode(saved(picture(), kind))
    assert media.modality == "image"
    assert media.mime_type.startswith("image/")
    assert distance(media.data, picture()) <= (6 if kind in LOSSY else 0)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", *LOSSY])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_exif_orientation_is_applied_once(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(picture().transpose(STORED_AS[orientation]), kind, exif=exif.tobytes())
    assert distance(decode(content).data, picture()) < 6


def test_damaged_exif_does_not_cost_the_picture():
    content = saved(picture(), "PNG", exif=b"Exif\0\0not a directory")
    assert distance(decode(content).data, picture()) == 0


@pytest.mark.parametrize(("mode", "kind"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "PNG")])
def test_other_colour_models_become_rgb(mode, kind):
    image = picture().quantize() if mode == "P" else picture().convert(mode)
    assert distance(decode(saved(image, kind)).data, picture()) < 6


def test_a_broken_colour_profile_is_left_aside():
    content = saved(picture().convert("CMYK"), "TIFF", icc_profile=b"not a profile")
    assert distance(decode(content).data, picture()) == 0


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        (np.array([[False, True]]), "PNG", [0, 255]),
        (np.array([[False, True]]), "TIFF", [0, 255]),
        (np.array([[0, 77]], np.uint8), "PNG", [0, 77]),
        (np.array([[0, 257 * 77, 65535]], np.uint16), "PNG", [0, 77, 255]),
        (np.array([[0, 257 * 77, 65535]], ">u2"), "TIFF", [0, 77, 255]),
        (np.array([[0, 0.2, 1]], np.float32), "TIFF", [0, 51, 255]),
    ],
)
def test_grey_of_any_depth_keeps_its_brightness(values, kind, expected):
    pixels = decode(saved(Image.fromarray(values), kind)).data
    assert pixels.tolist() == [[[level] * 3 for level in expected]]


def test_colour_under_transparent_pixels_survives_decoding_and_resizing():
    media = resized(decode(saved(Image.new("RGBA", (8, 8), (*RED, 0)), "PNG")), 0.5)
    assert media.data.tolist() == [[[*RED, 0]] * 4] * 4
    assert (on_white(media.data) == 255).all()


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_a_transparent_palette_entry_becomes_alpha(kind):
    image = picture().quantize()
    pixels = decode(saved(image, kind, transparency=image.getpixel((0, 0)))).data
    assert pixels[0, 0, 3] == 0
    assert pixels[-1, 0].tolist() == [*BLUE, 255]


def test_an_opaque_alpha_band_is_dropped():
    assert distance(decode(saved(picture().convert("RGBA"), "PNG")).data, picture()) == 0


@pytest.mark.parametrize(("kind", "mime_type"), [("TIFF", "image/tiff"), ("MPO", "image/jpeg")])
def test_further_pages_are_not_a_video(kind, mime_type):
    content = saved(picture(), kind, save_all=True, append_images=[picture().rotate(180)])
    media = decode(content)
    assert (media.modality, media.mime_type) == ("image", mime_type)
    assert distance(media.data, picture()) < 6


@pytest.mark.parametrize(("factor", "shape"), [(0.5, (24, 32)), (0.1, (4, 6)), (2, (96, 128))])
def test_resizing_rounds_down(factor, shape):
    assert resized(decode(saved(picture(), "PNG")), factor).data.shape == (*shape, 3)


def test_a_factor_that_leaves_no_pixels_is_refused():
    with pytest.raises(MediaError, match="leaves no pixels of 64x48"):
        resized(decode(saved(picture(), "PNG")), 0.02)


def test_a_preview_is_a_small_copy():
    (uri,), _ = preview(decode(saved(picture().resize((1024, 768)), "PNG")))
    header, content = uri.split(",")
    assert header == "data:image/webp;base64"
    assert distance(decode(base64.b64decode(content)).data, picture().resize((512, 384))) < 6
