"""Decides which parts of a failing schedule to replay, and records the smallest that fails."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from mm_conformance.cases.model import Case
from mm_conformance.cases.scheduling import LENGTHS
from mm_conformance.diagnose.serving.explanation import (
    culprits_by_burst,
    is_clearly_right,
    is_right_elsewhere,
)
from mm_conformance.judge.excuses import awaited_diagnosis
from mm_conformance.judge.serving.tally import Mishap, Tally
from mm_conformance.protocol.serving import Arrival, Burst
from mm_conformance.recording.entries import Shrunk
from mm_conformance.recording.file import Recording
from mm_conformance.reports.progress import Progress
from mm_conformance.run.investigate.investigator import OutOfTime
from mm_conformance.run.stress.replayer import Replayer
from mm_conformance.run.stress.scoring import Scorer
from mm_conformance.run.stress.sender import BurstSender
from mm_conformance.run.stress.shrinking import Schedule, Shrinker
from mm_conformance.worker.client import WorkerError

_MOST_ASKED_ALONE, _MOST_ROUNDS = 8, 3
# A longer history is not replayed, since its file could be too large to read.
_LONGEST_HISTORY = 5000
_RELATED = 24
# In a replay, the target has hung once it takes this many times as long as any request of the run.
_SLOWER, _LEAST_PATIENCE = 5, 10.0
_STAYS_WRONG = (
    "The server now fails even a lone request that it had answered rightly, so the fault may have "
    "stuck. Give the engine the option `command`, so that the server can be restarted."
)


def shrink_failure(
    recording: Recording,
    tally: Tally,
    mishaps: Sequence[Mishap],
    sender: BurstSender,
    scorer: Scorer,
    *,
    deadline: float,
    progress: Progress,
) -> Shrunk:
    """Replay parts of a target's schedule until `deadline`, and return what that has shown.

    `mishaps` are the requests that went wrong, and that no known failure excuses. Wrong answers are
    looked into before crashes. The target's process has ended when this function returns.
    """
    mishaps, config = [each for each in mishaps if each.is_wrong] or mishaps, scorer.config
    patience = config.case_timeout
    answered = [s.ended - s.sent for s in tally.serving.timeline if s.ending == "answered"]
    if answered and not mishaps[0].is_wrong:
        patience = min(patience, max(_LEAST_PATIENCE, _SLOWER * max(answered)))
    control = _plainest(tally, scorer.cases)
    replayer = Replayer(sender, scorer, progress, deadline, patience, control, mishaps[0].is_wrong)
    search = _Search(recording, tally, replayer, Shrunk(tally.serving.target, config.shard))
    try:
        search.run(mishaps)
    except OutOfTime:
        search.found = replace(search.found, is_out_of_time=True)
    except WorkerError as error:
        why = "its message is in logs/" if scorer.config.is_private else str(error)
        search.found = replace(search.found, gap=f"The replays could not go on: {why}")
    finally:
        sender.running.close(at_once=True)
    return replace(search.found, replays=replayer.replays)


@dataclass
class _Search:
    """The search for the smallest failing schedule. `found` always holds what is known so far."""

    recording: Recording
    tally: Tally
    replayer: Replayer
    found: Shrunk

    def run(self, mishaps: Sequence[Mishap]) -> None:
        """Find the smallest schedule for the first failure that needs load, and sort out the rest.

        A request that turns out to fail without load is set aside, and the search begins again.
        """
        subject, left = self.replayer.scorer.judge.subject, mishaps
        # The verdict hangs on the requests whose known failure names the stage, so they go first.
        for arrival in self._in_doubt(mishaps):
            if awaited_diagnosis(arrival.case, subject):
                self._ask_alone(arrival)
        for _ in range(_MOST_ROUNDS):
            if not left or self._explains(left):
                break
            left = self._still_open(left)
        # Other cases that were never right may have a fault of their own, which needs no load.
        self.replayer.ignored = frozenset()
        one_of_each = {arrival.case: arrival for arrival in reversed(self._in_doubt(mishaps))}
        with contextlib.suppress(OutOfTime):  # The smallest schedule has been found all the same.
            for arrival in list(one_of_each.values())[:_MOST_ASKED_ALONE]:
                self._ask_alone(arrival)

    def _needs_load(self, arrival: Arrival) -> bool:
        return is_right_elsewhere(self.tally.of(arrival)) or arrival.key in self.found.right_alone

    def _in_doubt(self, mishaps: Sequence[Mishap]) -> list[Arrival]:
        """Return the failing requests that were never right, and have not been sent alone."""
        arrivals = dict.fromkeys(_alone(each.arrival) for each in mishaps)
        return [
            a for a in arrivals if not self._needs_load(a) and a.key not in self.found.wrong_alone
        ]

    def _still_open(self, mishaps: Sequence[Mishap]) -> list[Mishap]:
        """Return the mishaps that may need load, now that some requests are known to need none."""
        culprits = culprits_by_burst(self.tally, self.found.wrong_alone)
        return [
            each
            for each in mishaps
            if (each.is_wrong or each.place[0] not in culprits)
            and each.arrival.key not in self.found.wrong_alone
            and (each.arrival.case == LENGTHS or self._needs_load(each.arrival))
        ]

    def _explains(self, mishaps: Sequence[Mishap]) -> bool:
        """Look into the first of the mishaps. Return False if that finds one that needs no load."""
        certain = [each for each in mishaps if self._needs_load(each.arrival)]
        # A request that was never right may be what crashes its neighbours, so it does count then.
        doubtful = self._in_doubt(mishaps) if certain and mishaps[0].is_wrong else ()
        self.replayer.ignored = frozenset(arrival.key for arrival in doubtful)
        arrival = (certain or mishaps)[0].arrival
        if self._fails_alone(arrival):
            return bool(certain or self.found.needs) or arrival.case == LENGTHS
        self._shrink(certain or mishaps)
        arrivals = [each for burst in self.found.bursts for each in burst.arrivals]
        is_plain = len(arrivals) == 1 and set(self.found.needs) <= {"prompt"}
        if is_plain and not self._needs_load(arrivals[0]):
            self._note_alone(arrivals[0], is_wrong=True)
            self.found = replace(self.found, bursts=(), needs=(), is_confirmed=False)
            return False
        return True

    def _fails_alone(self, arrival: Arrival) -> bool:
        """Send a failing request alone to a new engine, and return whether it fails so as a rule.

        If it fails only as the engine's first request, or only alone, no schedule is smaller.
        """
        replayer, is_certain = self.replayer, self._needs_load(arrival)
        first, again = ((Burst((_alone(arrival, salt),)),) for salt in (None, 0))
        if not replayer.fails_on_a_new_engine(first):
            self._note_alone(arrival, is_wrong=not is_certain and self._is_barely_right(arrival))
            return arrival.key in self.found.wrong_alone
        is_wrong_again = replayer.fails(again)
        if is_wrong_again and is_certain and not replayer.can_restart:
            self.found = replace(self.found, gap=_STAYS_WRONG)
            return True
        self._note_alone(arrival, is_wrong=is_wrong_again)
        if not is_wrong_again and not replayer.fails_on_a_new_engine(first):
            return False
        needs = ("first",) if not is_wrong_again else ("alone",) if is_certain else ()
        if needs or arrival.case == LENGTHS:
            confirmed = replayer.can_restart
            self.found = replace(self.found, bursts=first, needs=needs, is_confirmed=confirmed)
        return True

    def _ask_alone(self, arrival: Arrival) -> None:
        schedule = (Burst((_alone(arrival, salt=0),)),)
        is_wrong = all(self.replayer.fails_on_a_clean_engine(schedule) for _ in range(2))
        self._note_alone(arrival, is_wrong=is_wrong or self._is_barely_right(arrival))

    def _is_barely_right(self, arrival: Arrival) -> bool:
        """Return whether the latest answer has passed, but is nearly as far off as a wrong one."""
        request, (latest,) = self.tally.of(arrival), self.replayer.latest
        ratio = latest.judgement.ratio if latest.judgement and latest.is_measured else math.inf
        return bool(request.wrong) and not is_clearly_right(request, ratio)

    def _note_alone(self, arrival: Arrival, *, is_wrong: bool) -> None:
        if is_wrong:
            self.found = replace(self.found, wrong_alone=(*self.found.wrong_alone, arrival.key))
        else:
            self.found = replace(self.found, right_alone=(*self.found.right_alone, arrival.key))

    def _shrink(self, mishaps: Sequence[Mishap]) -> None:
        """Shrink the first part of the schedule that fails twice, and fails on a new engine too."""
        replayer = self.replayer
        for part, restarts in dict.fromkeys(self._parts(mishaps)):
            fails = replayer.fails_on_a_new_engine if restarts else replayer.fails_on_a_clean_engine
            schedule = _without_requests(part, self.found.wrong_alone)
            # A rare fault can come back once by chance, and shrinking would then mislead.
            if not schedule or not fails(schedule) or not fails(schedule):
                continue
            shrinker = Shrinker(schedule, fails, replayer.control)
            try:
                shrinker.shrink()
            finally:
                smallest = shrinker.schedule
                self.found = replace(self.found, bursts=smallest, needs=tuple(shrinker.needs))
            # The control request came before each replay, and may itself be what the fault needs.
            after_control = [(Burst((replayer.control,)), *smallest)] if replayer.control else []
            for whole in (smallest, *after_control):
                if replayer.fails_on_a_new_engine(whole):
                    confirmed = replayer.can_restart
                    self.found = replace(self.found, bursts=whole, is_confirmed=confirmed)
                    return
            self.found = replace(self.found, bursts=(), needs=())

    def _parts(self, mishaps: Sequence[Mishap]) -> Iterator[tuple[Schedule, bool]]:
        """Yield the parts of the schedule to try, cheapest first, with whether each needs restarts.

        A part that runs without restarts is salted all through. A salt replaces the engine's own
        cache keys for media, and some engines ignore it, so other parts run as they were.
        """
        first, smallest = mishaps[0], min(mishaps, key=lambda each: each.burst_size)
        history = self._history(first)
        related = [
            Burst((_alone(arrival, arrival.salt),))
            for arrival in dict.fromkeys(a for burst in history[:-1] for a in burst.arrivals)
            if (arrival.case, arrival.salt) == (first.arrival.case, first.arrival.salt)
        ]
        with_related = (*related[-_RELATED:], *history[-1:])
        before_smallest = self._history(smallest)[-2:]
        twice = (Burst((_alone(first.arrival),)),) * 2
        for part in (twice, before_smallest[-1:], before_smallest, history[-2:], with_related):
            yield _salted(part), False
        yield with_related, True
        for count in (8, 32):
            yield _salted(history[-count:]), False
        yield history, True

    def _history(self, mishap: Mishap) -> Schedule:
        """Return the bursts from the engine's start to the mishap, but at most 5,000 requests."""
        bursts, room = list[Burst](), _LONGEST_HISTORY
        for position in range(mishap.place[0], -1, -1):
            served = self.recording.burst_at(position)
            if served.target != self.found.target or (room := room - len(served.outcomes)) < 0:
                break
            bursts.append(served.burst)
            if served.is_first:
                break
        return tuple(reversed(bursts))


def _alone(arrival: Arrival, salt: int | None = None) -> Arrival:
    return Arrival(arrival.case, arrival.request, salt=salt)


def _without_requests(schedule: Schedule, keys: Sequence[str]) -> Schedule:
    kept = (
        replace(b, arrivals=tuple(a for a in b.arrivals if a.key not in keys)) for b in schedule
    )
    return tuple(burst for burst in kept if burst.arrivals)


def _salted(schedule: Schedule) -> Schedule:
    """Return the schedule with one common salt for the arrivals that have none."""
    return tuple(
        replace(burst, arrivals=tuple(replace(a, salt=a.salt or 0) for a in burst.arrivals))
        for burst in schedule
    )


def _plainest(tally: Tally, cases: Mapping[str, Case]) -> Arrival | None:
    """Return the shortest request that has conformed, preferring one that has no media."""
    right = [
        (bool(request.assets), each.prompt_tokens + 3 * request.max_tokens, case_id, index)
        for case_id, own in tally.requests.items()
        for index, each in own.items()
        if each.right and (request := cases[case_id].requests[index])
    ]
    return Arrival(*min(right)[2:]) if right else None
