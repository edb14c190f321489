"""Makes a failing schedule as small and as plain as it can be while it still fails.

Requests are removed by delta debugging: first in halves, and at last one by one. Then each serving
condition is taken away in turn. A condition without which the schedule passes is one that it needs.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from mm_conformance.protocol.serving import AT_ONCE, Arrival, Burst

Schedule = tuple[Burst, ...]


@dataclass
class Shrinker:
    """The smallest failing schedule so far. It stays valid if `fails` raises midway."""

    schedule: Schedule
    fails: Callable[[Schedule], bool]
    """Serves a schedule, and returns whether anything went wrong in it."""
    plain: Arrival | None
    """A short request that is known to conform and may stand in for the others, or None."""
    needs: list[str] = field(default_factory=list)
    """The ids of the conditions without which `schedule` passes."""
    _passing: set[Schedule] = field(default_factory=set)

    def shrink(self) -> None:
        """Remove requests and conditions until none can be spared."""
        # Short prompts make every further replay quicker.
        self._take(self._with_plain_prompts(self.schedule))
        before = None
        while self.schedule != before:
            self.needs = []
            self._remove_requests()
            before = self.schedule
            for condition, without in self._conditions():
                changed = without(self.schedule)
                if changed != self.schedule and not self._take(changed):
                    self.needs.append(condition)
        self._try_other_moments_to_cancel()

    def _take(self, candidate: Schedule) -> bool:
        """Make `candidate` the smallest schedule if it fails, and return whether it does."""
        if not candidate or candidate in self._passing or candidate == self.schedule:
            return False
        if not self.fails(candidate):
            self._passing.add(candidate)
            return False
        self.schedule = candidate
        return True

    def _remove_requests(self) -> None:
        chunk = _size(self.schedule)
        while (chunk := min(chunk, _size(self.schedule)) // 2) > 0:
            start = 0
            while start < _size(self.schedule):
                if not self._take(_without(self.schedule, range(start, start + chunk))):
                    start += chunk

    def _conditions(self) -> Iterator[tuple[str, Callable[[Schedule], Schedule]]]:
        """Yield the id of each condition, with a function that takes it out of a schedule."""
        yield "idle", lambda schedule: tuple(replace(burst, idle=0.0) for burst in schedule)
        yield "cancel", _each(lambda arrival: replace(arrival, cancel=None))
        yield "no-logprobs", _each(lambda arrival: replace(arrival, logprobs=True))
        yield "together", _one_by_one
        yield "late", _each(lambda arrival: replace(arrival, at=0))
        yield "shared", _with_nothing_shared
        yield "prompt", self._with_plain_prompts

    def _try_other_moments_to_cancel(self) -> None:
        """Find out whether a cancellation must come before the first token, or after it."""
        if cancels := {a.cancel for burst in self.schedule for a in burst.arrivals} - {None}:
            is_early = cancels <= {AT_ONCE, 0}
            other = _each(lambda a: _cancelled(a, 1 if is_early else AT_ONCE))(self.schedule)
            if not self.fails(other):
                self.needs.append("early-cancel" if is_early else "late-cancel")

    def _with_plain_prompts(self, schedule: Schedule) -> Schedule:
        if not (plain := self.plain):
            return schedule
        return _each(lambda a: replace(a, case=plain.case, request=plain.request))(schedule)


def _size(schedule: Sequence[Burst]) -> int:
    return sum(len(burst.arrivals) for burst in schedule)


def _each(change: Callable[[Arrival], Arrival]) -> Callable[[Schedule], Schedule]:
    """Return a function that makes this change to every arrival of a schedule."""
    return lambda schedule: tuple(
        replace(burst, arrivals=tuple(map(change, burst.arrivals))) for burst in schedule
    )


def _cancelled(arrival: Arrival, when: int | str) -> Arrival:
    return arrival if arrival.cancel is None else replace(arrival, cancel=when)


def _without(schedule: Schedule, removed: range) -> Schedule:
    """Return the schedule without these of its arrivals, which are counted through all bursts.

    If a whole burst goes, the next one keeps its idle gap.
    """
    numbers, kept, idle = itertools.count(), [], 0.0
    for burst in schedule:
        idle = max(idle, burst.idle)
        if arrivals := tuple(each for each in burst.arrivals if next(numbers) not in removed):
            first = min(arrival.at for arrival in arrivals)
            kept.append(Burst(tuple(replace(a, at=a.at - first) for a in arrivals), idle))
            idle = 0.0
    return tuple(kept)


def _one_by_one(schedule: Schedule) -> Schedule:
    """Give each arrival a burst of its own. The cancelled go first, since they do the harm."""
    return tuple(
        Burst((replace(arrival, at=0),), 0.0 if index else burst.idle)
        for burst in schedule
        for index, arrival in enumerate(
            sorted(burst.arrivals, key=lambda a: (a.cancel is None, a.at))
        )
    )


def _with_nothing_shared(schedule: Schedule) -> Schedule:
    """Give each arrival a salt of its own, unless no two arrivals have the same salt already."""
    if len({arrival.salt for burst in schedule for arrival in burst.arrivals}) == _size(schedule):
        return schedule
    salts = itertools.count(1)
    return _each(lambda arrival: replace(arrival, salt=next(salts)))(schedule)
