"""Marks a recording that a later command was meant to replace, but did not.

After a mistyped or refused `run`, the folder still holds the earlier run. The mark keeps the next
step of a pipeline from mistaking the earlier run for the new run.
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


def was_to_be_replaced(folder: Path) -> bool:
    """Return whether the folder is marked by a failed command that was to begin a new run.

    A mark that a refused `--resume` left does not count, since the old run was meant to go on.
    """
    return is_superseded(folder) and (folder / MARK).read_bytes() != _BY_RESUMING


def mark(folders: Iterable[Path], *, by_resuming: bool = False) -> None:
    """Put a mark in each folder, so that later commands refuse its recording as superseded.

    `by_resuming` says that the command was a `--resume`. Such a mark never replaces the mark of a
    command that was to begin a new run.
    """
    for folder in folders:
        with contextlib.suppress(OSError):
            if not was_to_be_replaced(folder):
                (folder / MARK).write_bytes(_BY_RESUMING if by_resuming else b"")


def refuse_superseded(path: Path) -> None:
    """Raise `InputError` if the recording at `path`, a file or its folder, is marked superseded.

    The mark says that a later command was to replace the recording, and failed. In a run of several
    models, a mark on any model's folder counts too. A file with another name than recording.jsonl
    is never refused.
    """
    file = path / FILE_NAME if path.is_dir() else path
    if file.name != FILE_NAME or not file.exists():
        return
    for folder in (file.parent, *model_folders(file.parent)):
        if is_superseded(folder):
            raise InputError(
                f"{file}: a later command should have replaced this recording, but did not start. "
                "Run that command again. To use the old recording all the same, remove "
                f"{folder / MARK}."
            )
