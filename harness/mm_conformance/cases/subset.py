"""Samples the many cases of a JSONL file or a folder of media, holding only the chosen lines."""

import hashlib
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from mm_conformance.cases.discovery import CaseFile
from mm_conformance.cases.lines import lines_of


@dataclass
class Drawn:
    """The cases that were chosen from JSONL files and folders of media."""

    files: list[CaseFile] = field(default_factory=list)
    candidates: int = 0
    """The number of cases that were eligible, whether or not the sample includes them."""
    notes: list[str] = field(default_factory=list)
    """A sentence for the user about each source of which only a sample was taken."""


def each_case_file(files: Sequence[CaseFile]) -> Iterator[CaseFile]:
    """Yield each of the files, but replace a JSONL file by one entry for each of its lines."""
    for file in files:
        yield from lines_of(file) if file.kind == "lines" else [file]


def draw(
    files: Sequence[CaseFile], is_wanted: Callable[[CaseFile], bool], most: int | None
) -> Drawn:
    """Choose up to `most` wanted cases from each file or folder that the user named.

    If `most` is None, every case that `is_wanted` accepts is chosen. Otherwise the cases whose ids
    have the lowest hashes win, so every machine draws the same cases, and a new line displaces at
    most one case. The chosen cases keep their original order.
    """
    drawn = Drawn()
    for source in dict.fromkeys(file.source for file in files):
        own = each_case_file([file for file in files if file.source == source])
        numbers = itertools.count()
        wanted = ((next(numbers), file) for file in own if is_wanted(file))
        pairs = heapq.nsmallest(most, wanted, key=_rank) if most else list(wanted)
        count = next(numbers)
        drawn.files += [file for _, file in sorted(pairs, key=lambda pair: pair[0])]
        drawn.candidates += count
        if len(pairs) < count:
            drawn.notes.append(f"A sample of {len(pairs)} was drawn from {count} in {source}.")
    return drawn


def _rank(pair: tuple[int, CaseFile]) -> bytes:
    return hashlib.sha256(pair[1].id.encode(errors="replace")).digest()
