"""Handles the recording of a run with several models.

Its recording.jsonl is one line that names the models. Each model has its own recording in a folder
under models/.
"""

import contextlib
import json
import re
from collections.abc import Iterable
from pathlib import Path

from mm_conformance.errors import InputError
from mm_conformance.recording import FILE_NAME
from mm_conformance.storage.atomic import write_atomically

MODELS = "models"
# The list of models has a format of its own, which has never changed.
_START = '{"entry":"header","format":1,"models":'
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")


def folder_of(out: Path, name: str) -> Path:
    return out / MODELS / name


def write_index(out: Path, names: Iterable[str]) -> None:
    """Write the one-line recording that lists the names of a run's models."""
    write_atomically(out / FILE_NAME, f"{_START}{json.dumps(list(names))}}}\n")


def model_folders(out: Path) -> list[Path]:
    """Return the folder of each model of the run in `out`.

    The list is empty if the run is not of several models, or if its list of models is damaged.
    """
    with contextlib.suppress(InputError):
        return list(folders_in(out).values())
    return []


def folders_in(path: Path) -> dict[str, Path]:
    """Return each model's folder by name, given a recording or the folder that holds it.

    The result is empty unless the recording is of several models. Raise `InputError` if the list of
    models is damaged, or is in a file with another name than recording.jsonl.
    """
    file, line = path / FILE_NAME if path.is_dir() else path, ""
    with contextlib.suppress(OSError), file.open(encoding="utf-8", errors="replace") as source:
        line = source.read(1 << 16)
    if not line.startswith(_START):
        return {}
    if file.name != FILE_NAME:
        raise InputError(
            f"{file}: it only lists models, whose folders now hold a later run. Give a copy of "
            "the whole folder, or one model's own recording from models/."
        )
    with contextlib.suppress(ValueError, TypeError):
        names = json.loads(line)["models"]
        if names and all(map(_NAME.fullmatch, names)):
            return {name: folder_of(file.parent, name) for name in names}
    raise InputError(f"{file}: its list of models is damaged. Copy it again, or record again.")
