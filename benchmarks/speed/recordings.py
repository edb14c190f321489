"""Recordings of other sizes, made of a real one's cases."""

from dataclasses import replace
from pathlib import Path

from mm_conformance.recording.entries import Header, ReferenceLoaded, TargetLoaded
from mm_conformance.recording.file import Recording


def first_cases(source: Path, count: int, path: Path) -> None:
    recording = Recording.open(source)
    ids = recording.header.planned[:count]
    made = _begin(recording, replace(recording.header, planned=ids, selected=ids), path)
    for case_id in ids:
        made.append(*recording.entries_of(case_id))


def repeated(source: Path, count: int, path: Path) -> None:
    """The source's cases in turn, under new ids."""
    recording = Recording.open(source)
    originals = [recording.entries_of(case_id) for case_id in recording.header.planned]
    ids = tuple(f"copy/{number}" for number in range(count))
    made = _begin(recording, replace(recording.header, planned=ids, selected=ids, suite=ids), path)
    for number, case_id in enumerate(ids):
        planned, *rest = originals[number % len(originals)]
        planned = replace(planned, content=replace(planned.content, id=case_id))
        made.append(*(replace(entry, case=case_id) for entry in (planned, *rest)))


def _begin(source: Recording, header: Header, path: Path) -> Recording:
    made = Recording.create(path, header)
    made.append(*source.of_type(TargetLoaded), *source.of_type(ReferenceLoaded))
    return made
