"""Keeps a target's dequantised weights in a file beside its recording, until that is scored.

A quantising engine may hand over the weights that it really computes with. The reference then
scores the engine's answers on those weights too.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from mm_conformance.recording.entries import TargetLoaded
from mm_conformance.recording.file import Recording
from mm_conformance.recording.migration import weights_in_cache
from mm_conformance.storage.cache import Cache


def weights_path(folder: Path, name: str) -> Path:
    """Return the path in `folder` of the dequantised weights whose hash is `name`."""
    return (folder / f"weights-{Path(name).name}.npz").absolute()


def find_weights(name: str, folders: list[Path], cache: Cache) -> Path | None:
    """Return the file of the weights whose hash is `name`, in `folders` or the cache, or None."""
    paths = [
        *(weights_path(folder, name) for folder in folders),
        weights_in_cache(cache.folder, name),
    ]
    return next((path for path in paths if path.is_file()), None)


def missing_weights(name: str) -> str:
    """Return the error message for dequantised weights, with the hash `name`, that are missing."""
    return (
        f"the target's dequantised weights, {weights_path(Path(), name).name}, are not beside its "
        "recording, and scoring needs them. Give the whole folder of `record`, or record again."
    )


def carry_weights(source: Recording, out: Path) -> None:
    """Link or copy a recording's dequantised weights into `out`, so that its copy can be scored."""
    for path in _paths(source):
        if path.is_file() and not (out / path.name).exists():
            try:
                os.link(path, out / path.name)
            except OSError:  # A hard link fails across disks, for example.
                draft = Path(shutil.copyfile(path, out / f".{path.name}.tmp"))
                draft.replace(out / path.name)


def discard_weights(recording: Recording) -> None:
    """Delete the files of dequantised weights that lie beside a recording that has been scored.

    A file is kept if an earlier recording in the same folder needs it and has not been scored yet.
    """
    for path in _paths(recording):
        name = path.stem.partition("-")[2].encode()
        earlier = (each.read_bytes() for each in path.parent.glob("recording.previous*.jsonl"))
        if not any(name in lines and b'{"entry":"reference"' not in lines for lines in earlier):
            path.unlink(missing_ok=True)


def _paths(recording: Recording) -> Iterator[Path]:
    names = (loaded.weights for loaded in recording.of_type(TargetLoaded))
    return (weights_path(recording.path.parent, name) for name in names if name)
