"""Keeps the last few recordings of an output folder under new names, and deletes older ones."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from mm_conformance.recording import FILE_NAME
from mm_conformance.storage.own_files import is_run_output

PREVIOUS = "recording.previous.jsonl"
"""The name that the last run's recording gets when a new run starts in the same folder."""
KEPT = 5
"""The number of earlier recordings that a folder keeps, `PREVIOUS` included."""
_NUMBERED = re.compile(r"recording\.previous\.([1-9]\d*)\.jsonl")
_WEIGHTS = re.compile(rb'"weights":"([0-9a-f]+)"')
_ANSWERS = (b'{"entry":"answers",', b'{"entry":"served",')


def keep_as_previous(folder: Path, in_use: Collection[Path] = ()) -> None:
    """Rename the folder's recording to `PREVIOUS`, and delete the oldest beyond `KEPT`.

    An existing `PREVIOUS` first gets the next number in its name. Recordings without any answer
    are deleted before the others, so that a few runs that cannot start do not cost hours of work on
    an accelerator. The recordings `in_use`, which the present command reads, are never deleted.
    """
    # Files are told by what they are and not by their names, which are about to change.
    spared = [path.stat() for path in in_use if path.exists()]
    numbered = _numbered(folder)
    if (folder / PREVIOUS).exists():
        number = max(numbered, default=0) + 1
        numbered[number] = (folder / PREVIOUS).replace(
            folder / f"recording.previous.{number}.jsonl"
        )
    (folder / FILE_NAME).replace(folder / PREVIOUS)
    ours = [(n, path) for n, path in numbered.items() if _is_ours(path)]
    if len(ours) < KEPT:
        return
    ours.sort(key=lambda pair: (_has_answers(pair[1]), pair[1].stat().st_mtime, pair[0]))
    for _, path in ours[: 1 - KEPT]:
        if not any(os.path.samestat(path.stat(), each) for each in spared):
            _delete(path, in_use)


def _numbered(folder: Path) -> dict[int, Path]:
    """Return the files that are named like a numbered earlier recording, by their numbers."""
    matches = (_NUMBERED.fullmatch(path.name) for path in folder.iterdir())
    return {int(match[1]): folder / match[0] for match in matches if match}


def _is_ours(path: Path) -> bool:
    return not path.is_symlink() and is_run_output(path)


def _has_answers(recording: Path) -> bool:
    with recording.open("rb") as lines:
        return any(line.startswith(_ANSWERS) for line in lines)


def _delete(recording: Path, in_use: Collection[Path]) -> None:
    """Delete a recording, and the files of dequantised weights that no other recording needs."""
    names = _weights_of(recording)
    recording.unlink()
    if names:
        others = filter(Path.is_file, [*recording.parent.glob("*.jsonl"), *in_use])
        for name in names.difference(*map(_weights_of, others)):
            (recording.parent / f"weights-{name}.npz").unlink(missing_ok=True)


def _weights_of(recording: Path) -> set[str]:
    """Return the hashes of the dequantised weights that the recording's targets handed over."""
    with recording.open("rb") as lines:
        targets = (line for line in lines if line.startswith(b'{"entry":"target",'))
        return {name.decode() for line in targets for name in _WEIGHTS.findall(line)}
