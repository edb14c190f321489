"""The media and subjects of each half, and more that is cut from them."""

import wave
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soxr
from PIL import Image, ImageDraw, ImageOps

from mm_conformance.media.decode import decode

ASSETS = Path("assets")


@dataclass(frozen=True)
class Half:
    name: str
    colourful: tuple[str, ...]
    plain: tuple[str, ...]
    fine: tuple[str, ...]
    """Larger than a tile, with fine detail."""
    clips: tuple[str, ...]
    sounds: tuple[str, ...]
    others: tuple[str, ...]
    topics: tuple[str, ...]
    places: tuple[str, ...]

    @property
    def pictures(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.colourful, *self.plain, *self.fine)))

    def holds(self, file: str) -> bool:
        return file in (*self.pictures, *self.clips, *self.sounds, *self.others)


# These two divide the bundled media between them.
TUNING = Half(
    "tuning",
    ("astronaut.jpg", "coffee.jpg", "bar-chart.png", "shapes.png"),
    ("horse.jpg", "coins.jpg", "brick.jpg"),
    ("fine-print.png", "bar-chart.png"),
    ("numbered.mp4", "pan.mp4"),
    ("harbour-16k.flac", "train-22k.wav", "library-44k.mp3"),
    ("alpha.png", "one-pixel-high.png", "three-pixels-high.png"),
    ("the tide", "bread", "a volcano", "chess", "the Roman army", "jazz", "sleep"),
    ("a harbour", "a library"),
)
HELD_OUT = Half(
    "held-out",
    ("chelsea.jpg", "rocket.jpg", "hubble.jpg", "line-chart.png"),
    ("camera.jpg", "clock.jpg", "low-contrast.png"),
    ("dense-page.png", "line-chart.png"),
    ("ball.mp4", "slides.webm"),
    ("to-the-end-16k.flac", "weather-16k.wav", "phone-8k.wav", "stereo-48k.flac"),
    ("exif-6.jpg", "pair-cat.jpg", "pair-rocket.jpg", "large-portrait.jpg"),
    (
        *("a steam engine", "long division", "the stock market", "a honey bee"),
        *("a transistor", "a glacier"),
    ),
    ("a desert", "a kitchen"),
)
# No case of the standard suite uses any of this.
TUNING_ON_SCIKIT_IMAGE = Half(
    TUNING.name,
    ("motorcycle_left.png", "retina.jpg", "ihc.png", "color.png"),
    ("moon.png", "grass.png", "text.png", "page.png"),
    ("retina.jpg", "motorcycle_right.png"),
    ("motorcycle_right.mp4", "ihc.mp4"),
    ("long-36s.mp3", "long-67s.mp3"),
    (),
    ("a rainbow", "cheese", "a submarine", "prime numbers", "an owl", "the violin", "rust"),
    ("a railway station", "a forest"),
)
# No bundled case and no other half uses any of this. Each two clips begin with the same frame.
HELD_OUT_ON_OWN_MEDIA = Half(
    HELD_OUT.name,
    ("china.jpg", "flower.jpg", "grace_hopper.jpg", "logo.png"),
    ("cell.png", "gravel.png", "phantom.png"),
    ("china.jpg", "cell.png"),
    ("china-across.mp4", "china-down.mp4", "grace_hopper-across.mp4", "grace_hopper-down.mp4"),
    ("orchard.wav", "observatory.wav", "pottery.wav"),
    (),
    ("an earthquake", "tea", "a windmill", "fractions", "an octopus", "the alphabet", "soap"),
    ("a hospital", "a vineyard"),
)


def fitted(file: str, width: int, height: int) -> str:
    return _saved(_fit(file, width, height), f"{width}x{height}-{file}.png")


def collage(left: str, right: str, height: int) -> str:
    picture = Image.new("RGB", (1024, height))
    picture.paste(_fit(left, 512, height), (0, 0))
    picture.paste(_fit(right, 512, height), (512, 0))
    return _saved(picture, f"{left}-{right}-{height}.png")


def cut_out(file: str) -> str:
    """With the picture still there under the transparent pixels."""
    picture, mask = _fit(file, 448, 448), Image.new("L", (448, 448))
    ImageDraw.Draw(mask).ellipse((60, 60, 388, 388), fill=255)
    picture.putalpha(mask)
    return _saved(picture, f"alpha-{file}.png")


def stored_sideways(file: str) -> str:
    exif = Image.Exif()
    exif[0x0112] = 6
    picture = Image.open(ASSETS / file).convert("RGB").transpose(Image.Transpose.ROTATE_90)
    return _saved(picture, f"sideways-{file}.jpg", exif=exif, quality=92)


def excerpt(files: tuple[str, ...], start: float, seconds: float, rate: int) -> str:
    """A channel for each file. `start` is a fraction of what the file has to spare."""
    name = f"{'-'.join(files)}-{start:.3f}-{seconds}-{rate}.wav"
    if not (ASSETS / name).exists():
        length = int(seconds * rate)
        channels = np.zeros((len(files), length), np.float32)
        for channel, file in zip(channels, files, strict=True):
            sound = decode((ASSETS / file).read_bytes(), None)
            samples = soxr.resample(sound.data[0], sound.rate, rate)
            part = samples[int(start * max(0, len(samples) - length)) :][:length]
            channel[: len(part)] = part
        with wave.open(str(ASSETS / name), "wb") as out:
            out.setparams((len(files), 2, rate, 0, "NONE", ""))
            out.writeframes((channels.T.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return name


def _fit(file: str, width: int, height: int) -> Image.Image:
    return ImageOps.fit(Image.open(ASSETS / file).convert("RGB"), (width, height))


def _saved(picture: Image.Image, name: str, **options: object) -> str:
    if not (ASSETS / name).exists():
        picture.save(ASSETS / name, **options)
    return name
