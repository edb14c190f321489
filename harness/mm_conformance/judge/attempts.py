"""Finds a case's attempts among its entries.

A case is attempted `--repeat` times. An engine's first answers after a start are judged like any
others, but their time holds compilation. So a case whose only attempts were first answers gets
one attempt more, which is timed.
"""

from collections.abc import Sequence
from typing import TypeVar

from mm_conformance.recording.entries import Answered, CaseEntry, Failure, Rescored

E = TypeVar("E", Answered, Rescored, Failure)


def latest(entries: Sequence[CaseEntry], kind: type[E], target: str, attempt: int) -> E | None:
    found = (e for e in reversed(entries) if isinstance(e, kind))
    return next((e for e in found if (e.target, e.attempt) == (target, attempt)), None)


def failure_of(
    side: str, entries: Sequence[CaseEntry], target: str, attempt: int
) -> Failure | None:
    of_side = [entry for entry in entries if isinstance(entry, Failure) and entry.side == side]
    return latest(of_side, Failure, target, attempt)


def answered_in(entries: Sequence[CaseEntry], target: str, attempt: int) -> Answered | None:
    """Return an attempt's answers. If the target failed partway, those are the first few."""
    failure = failure_of("target", entries, target, attempt)
    return latest(entries, Answered, target, attempt) or (failure.answered if failure else None)


def attempt_count(entries: Sequence[CaseEntry], target: str, repeat: int) -> int:
    """Count the attempts that the case needs on that target, made or not."""
    count = max(1, repeat)
    while all(
        (each := latest(entries, Answered, target, n)) and each.is_first for n in range(count)
    ):
        count += 1
    return count
