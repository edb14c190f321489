"""A target's dequantised weights, which lie beside its recording until that is scored."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from mm_conformance.recording.entries import TargetLoaded
from mm_conformance.recording.file import Recording
from mm_conformance.recording.migration import weights_in_cache
from mm_conformance.storage.cache import Cache


def weights_path(folder: Path, name: str) -> Path:
    return (folder / f"weights-{Path(name).name}.npz").absolute()


def find_weights(name: str, folders: list[Path], cache: Cache) -> Path | None:
    """Look for the weights of this hash in each folder, and return None if none has them."""
    paths = [
        *(weights_path(folder, name) for folder in folders),
        weights_in_cache(cache.folder, name),
    ]
    return next((path for path in paths if path.is_file()), None)


def missing_weights(name: str) -> str:
    return (
        f"the target's dequantised weights, {weights_path(Path(), name).name}, are not beside its "
        "recording, and scoring needs them. Give the whole folder of `record`, or record again."
    )


def carry_weights(source: Recording, out: Path) -> None:
    """So that a copy of the recording can be scored too."""
    for path in _paths(source):
        if path.is_file() and not (out / path.name).exists():
            try:
                os.link(path, out / path.name)
            except OSError:  # As on another disk.
                draft = Path(shutil.copyfile(path, out / f".{path.name}.tmp"))
                draft.replace(out / path.name)


def discard_weights(recording: Recording) -> None:
    """Unless an earlier recording in that folder still waits to be scored on them."""
    for path in _paths(recording):
        name = path.stem.partition("-")[2].encode()
        earlier = (each.read_bytes() for each in path.parent.glob("recording.previous*.jsonl"))
        if not any(name in lines and b'{"entry":"reference"' not in lines for lines in earlier):
            path.unlink(missing_ok=True)


def _paths(recording: Recording) -> Iterator[Path]:
    names = (loaded.weights for loaded in recording.of_type(TargetLoaded))
    return (weights_path(recording.path.parent, name) for name in names if name)
