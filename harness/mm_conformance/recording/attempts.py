"""Finds a case's attempts among its entries.

A case is attempted `--repeat` times. An engine's first answers after a start are judged like any
others, but their time includes compilation. So each attempt that holds such first answers is
followed by an extra attempt, which is timed.
"""

from collections.abc import Sequence
from typing import TypeVar

from mm_conformance.recording.entries import Answered, CaseEntry, Failure, Planned, Rescored

E = TypeVar("E", Answered, Rescored, Failure)


def latest(entries: Sequence[CaseEntry], kind: type[E], target: str, attempt: int) -> E | None:
    """Return the last entry of this type for this target and attempt, or None if there is none."""
    found = (e for e in reversed(entries) if isinstance(e, kind))
    return next((e for e in found if (e.target, e.attempt) == (target, attempt)), None)


def failure_of(
    side: str, entries: Sequence[CaseEntry], target: str, attempt: int
) -> Failure | None:
    """Return the last `Failure` of `side`, "target" or "reference", in this attempt, or None."""
    of_side = [entry for entry in entries if isinstance(entry, Failure) and entry.side == side]
    return latest(of_side, Failure, target, attempt)


def answered_in(entries: Sequence[CaseEntry], target: str, attempt: int) -> Answered | None:
    """Return the target's answers in this attempt, or None if there are none.

    If the target failed partway, these are the answers to the case's first few requests.
    """
    failure = failure_of("target", entries, target, attempt)
    return latest(entries, Answered, target, attempt) or (failure.answered if failure else None)


def attempt_count(entries: Sequence[CaseEntry], target: str, repeat: int) -> int:
    """Count the attempts that a case needs on this target, whether or not they have been made.

    `entries` are the case's entries so far. The count is `repeat`, plus one for each recorded
    attempt that holds an engine's first answers after a start, since such answers are not timed.
    A case with a seed needs at least two attempts, to show that its answers repeat.
    """
    answered = (each for each in entries if isinstance(each, Answered) and each.target == target)
    count = max(1, repeat) + len({each.attempt for each in answered if each.is_first})
    has_seed = any(each.content.has_seed for each in entries if isinstance(each, Planned))
    return max(count, 2) if has_seed else count
