"""Marks a recording that a later command was meant to replace, and did not.

After a mistyped or refused `run`, the folder still holds the run before it. The mark keeps the next
step of a pipeline from taking that for the new one.
"""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from mm_conformance.errors import InputError
from mm_conformance.recording import FILE_NAME
from mm_conformance.recording.several import model_folders

MARK = ".mm-conformance-superseded"
_BY_RESUMING = b"--resume"


def is_superseded(folder: Path) -> bool:
    return (folder / MARK).is_file()


def has_ended(folder: Path) -> bool:
    """Whether the command was to begin another run, where a refused `--resume` was not."""
    return is_superseded(folder) and (folder / MARK).read_bytes() != _BY_RESUMING


def mark(folders: Iterable[Path], *, by_resuming: bool = False) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            if not has_ended(folder):
                (folder / MARK).write_bytes(_BY_RESUMING if by_resuming else b"")


def refuse_superseded(path: Path) -> None:
    """`path` is a recording or its folder."""
    file = path / FILE_NAME if path.is_dir() else path
    if file.name != FILE_NAME or not file.exists():
        return
    for folder in filter(is_superseded, (file.parent, *model_folders(file.parent))):
        raise InputError(
            f"{file}: it is older than a command that was to replace it, and did not. Run that "
            f"command again. To use the old recording all the same, remove {folder / MARK}."
        )
