"""Lays out the benchmark's media: the bundled files, packages' pictures, pans and speech."""

import io
import shutil
import subprocess
import wave
from pathlib import Path
from typing import Any

import av
import click
import numpy as np
from filelock import FileLock
from PIL import Image

from benchmarks.verdict.media import ASSETS, HELD_OUT_ON_OWN_MEDIA, TUNING_ON_SCIKIT_IMAGE
from benchmarks.verdict.triggers import BUNDLED

_FRAME, _FRAMES = (320, 240), 24
_FOLDERS = "skimage/data", "sklearn/datasets/images", "matplotlib/mpl-data/sample_data"
_DIRECTIONS = {"across": (1, 0), "down": (0, 1)}
# The voice, the amplitude (espeak-ng's usual one is 100) and the words of each sound.
_SPEECH = {
    "orchard.wav": (
        "en-gb",
        90,
        "The orchard behind the school has forty apple trees and nine pear trees. In September "
        "the children pick the fruit, weigh it in wooden boxes, and press the rest into juice. "
        "Last year a late frost took half of the blossom, so the teacher bought honey instead.",
    ),
    "observatory.wav": (
        "en-us+f3",
        60,
        "The observatory opens its dome an hour after sunset, if the sky is clear. Tonight we "
        "shall look at Saturn first, and then at a cloud of gas where new stars are being born. "
        "Please switch off your lamps, hold the rail, and do not touch the mirror.",
    ),
    "pottery.wav": (
        "en-us+m3",
        30,
        "Put the clay in the middle of the wheel and wet both of your hands. Press down slowly "
        "with your thumbs until the wall begins to rise. The bowl must dry for six days before "
        "it goes into the oven, and the blue colour is painted on afterwards.",
    ),
}


def lay_out() -> None:
    with FileLock("locks/assets"):
        if all((ASSETS / sound).exists() for sound in HELD_OUT_ON_OWN_MEDIA.sounds):
            return
        if not shutil.which("espeak-ng"):
            raise click.UsageError("install espeak-ng first.")
        draft = ASSETS.with_suffix(".new")
        shutil.copytree(BUNDLED / "assets", draft, dirs_exist_ok=True)
        for picture in (*TUNING_ON_SCIKIT_IMAGE.pictures, *HELD_OUT_ON_OWN_MEDIA.pictures):
            shutil.copy(_photograph(picture), draft)
        for clip in TUNING_ON_SCIKIT_IMAGE.clips:
            _save_pan(_photograph(f"{Path(clip).stem}.png"), draft / clip, (1, 1))
        for clip in HELD_OUT_ON_OWN_MEDIA.clips:
            name, direction = Path(clip).stem.split("-")
            # Only without loss do two pans from one corner decode to the same first frame.
            _save_pan(_photograph(f"{name}.jpg"), draft / clip, _DIRECTIONS[direction], qp="0")
        for sound in HELD_OUT_ON_OWN_MEDIA.sounds:
            _save_speech(*_SPEECH[sound], draft / sound)
        shutil.rmtree(ASSETS, ignore_errors=True)
        draft.rename(ASSETS)


def _photograph(name: str) -> Path:
    for folder in _FOLDERS:
        pattern = f".venvs/photographs/lib/*/site-packages/{folder}/{name}"
        if path := next(BUNDLED.parent.glob(pattern), None):
            return path
    raise click.UsageError("run scripts/make-env photographs first.")


def _save_pan(source: Path, path: Path, direction: tuple[int, int], **options: str) -> None:
    """Pan from the top left corner. `direction` has a 1 for going right, and one for going down."""
    picture, (width, height), (right, down) = Image.open(source), _FRAME, direction
    with av.open(str(path), "w") as container:
        stream: Any = container.add_stream("libx264", 12, options, width=width, height=height)
        for step in range(_FRAMES):
            left = (picture.width - width) * step * right // _FRAMES
            top = (picture.height - height) * step * down // _FRAMES
            frame = picture.crop((left, top, left + width, top + height))
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode(None))


def _save_speech(voice: str, amplitude: int, text: str, path: Path) -> None:
    """Synthesise the text, and add the faint noise that a real recording has."""
    command = ["espeak-ng", "-v", voice, "-a", str(amplitude), "-s", "155", "--stdout", text]
    with wave.open(io.BytesIO(subprocess.check_output(command))) as spoken:
        rate = spoken.getframerate()
        samples = np.frombuffer(spoken.readframes(spoken.getnframes()), "<i2")
    noisy = samples + np.random.default_rng(0).normal(0, 32, len(samples))
    with wave.open(str(path), "wb") as out:
        out.setparams((1, 2, rate, 0, "NONE", ""))
        out.writeframes(noisy.clip(-32768, 32767).astype("<i2").tobytes())
