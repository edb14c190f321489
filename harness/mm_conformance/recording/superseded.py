"""Marks a recording that a later command was meant to replace, and did not.

After a mistyped or refused `run`, the folder still holds the run before it. The mark keeps the next
step of a pipeline from taking that for the new one.
"""

from pathlib import Path

from mm_conformance.errors import InputError
from mm_conformance.recording import FILE_NAME

MARK = ".mm-conformance-superseded"


def is_superseded(folder: Path) -> bool:
    return (folder / MARK).is_file()


def refuse_superseded(path: Path) -> None:
    """`path` is a recording or its folder."""
    file = path / FILE_NAME if path.is_dir() else path
    if file.name == FILE_NAME and file.exists() and is_superseded(file.parent):
        raise InputError(
            f"{file}: it is older than a command that was to replace it, and did not. Run that "
            f"command again. To use the old recording all the same, remove {file.parent / MARK}."
        )
