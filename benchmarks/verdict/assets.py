"""Lays out the benchmark's media: the bundled files, and pictures of scikit-image's."""

import shutil
from pathlib import Path
from typing import Any

import av
import click
from filelock import FileLock
from PIL import Image

from benchmarks.verdict.media import ASSETS, REDRAWN
from benchmarks.verdict.triggers import BUNDLED

_FRAME, _FRAMES = (320, 240), 24


def lay_out() -> None:
    with FileLock("locks/assets"):
        if ASSETS.exists():
            return
        pattern = ".venvs/photographs/lib/*/site-packages/skimage/data"
        if not (photographs := next(BUNDLED.parent.glob(pattern), None)):
            raise click.UsageError("run scripts/make-env photographs first.")
        draft = ASSETS.with_suffix(".new")
        shutil.copytree(BUNDLED / "assets", draft, dirs_exist_ok=True)
        for picture in REDRAWN.pictures:
            shutil.copy(photographs / picture, draft)
        for clip in REDRAWN.clips:
            _save_pan(Image.open((photographs / clip).with_suffix(".png")), draft / clip)
        draft.rename(ASSETS)


def _save_pan(picture: Image.Image, path: Path) -> None:
    """From the top left corner to the bottom right."""
    width, height = _FRAME
    with av.open(str(path), "w") as container:
        stream: Any = container.add_stream("libx264", rate=12, width=width, height=height)
        for step in range(_FRAMES):
            left = (picture.width - width) * step // _FRAMES
            top = (picture.height - height) * step // _FRAMES
            frame = picture.crop((left, top, left + width, top + height))
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode(None))
