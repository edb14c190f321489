"""Decides which parts of a failing schedule to replay, and records the smallest that fails."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from mm_conformance.cases.model import Case
from mm_conformance.diagnose.serving.explanation import is_right_elsewhere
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

_MOST_ASKED_ALONE = 8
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
    mishaps = [each for each in mishaps if each.is_wrong] or mishaps
    certain = [each for each in mishaps if is_right_elsewhere(tally.of(each.arrival))]
    answered = (s.ended - s.sent for s in tally.serving.timeline if s.ending == "answered")
    patience = max(_LEAST_PATIENCE, _SLOWER * max(answered, default=scorer.config.case_timeout))
    replayer = Replayer(
        sender,
        scorer,
        progress,
        deadline,
        scorer.config.case_timeout
        if mishaps[0].is_wrong
        else min(patience, scorer.config.case_timeout),
        _plainest(tally, scorer.cases) or _alone((certain or mishaps)[0].arrival),
        seeks_wrong_answers=mishaps[0].is_wrong,
    )
    search = _Search(recording, replayer, Shrunk(tally.serving.target))
    try:
        search.run(mishaps, certain)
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
    replayer: Replayer
    found: Shrunk

    def run(self, mishaps: Sequence[Mishap], certain: Sequence[Mishap]) -> None:
        """Look into the first failure. `certain` are the mishaps known to need a condition."""
        if certain:
            others = {each.arrival.key for each in mishaps} - {each.arrival.key for each in certain}
            self.replayer.ignored = frozenset(others)
        if not self._fails_alone((certain or mishaps)[0].arrival, is_certain=bool(certain)):
            self._shrink(certain or mishaps)
        # Other cases that were never right may have a fault of their own, which needs no load.
        self.replayer.ignored = frozenset()
        asked = {*self.found.right_alone, *self.found.wrong_alone}
        asked |= {each.arrival.key for each in certain}
        unknown = {
            m.arrival.case: m.arrival for m in reversed(mishaps) if m.arrival.key not in asked
        }
        try:
            for arrival in itertools.islice(unknown.values(), _MOST_ASKED_ALONE):
                schedule = (Burst((_alone(arrival, salt=0),)),)
                is_wrong = all(self.replayer.on_a_clean_engine(schedule) for _ in range(2))
                self._note_alone(arrival, is_wrong=is_wrong)
        except OutOfTime:  # The smallest schedule has been found all the same.
            return

    def _fails_alone(self, arrival: Arrival, *, is_certain: bool) -> bool:
        """Send a failing request alone to a new engine, and return whether that explains it."""
        first, again = ((Burst((_alone(arrival, salt),)),) for salt in (None, 0))
        if not (wrong := self.replayer.on_a_new_engine(first)):
            self._note_alone(arrival, is_wrong=False)
            return False
        is_wrong_again = bool(self.replayer.as_it_is(again))
        is_restarted = not self._outlives_worker
        if is_wrong_again and is_certain and not is_restarted:
            self.found = replace(self.found, gap=_STAYS_WRONG)
            return True
        self._note_alone(arrival, is_wrong=is_wrong_again)
        if not is_wrong_again and not self.replayer.on_a_new_engine(first):
            return False
        needs = ("first",) if not is_wrong_again else ("alone",) if is_certain else ()
        self.found = replace(
            self.found, bursts=first, wrong=wrong, needs=needs, is_confirmed=is_restarted
        )
        return True

    def _note_alone(self, arrival: Arrival, *, is_wrong: bool) -> None:
        if is_wrong:
            self.found = replace(self.found, wrong_alone=(*self.found.wrong_alone, arrival.key))
        else:
            self.found = replace(self.found, right_alone=(*self.found.right_alone, arrival.key))

    def _shrink(self, mishaps: Sequence[Mishap]) -> None:
        """Shrink the first part of the schedule that fails twice, and fails on a new engine too."""
        replayer = self.replayer
        for schedule, restarts in dict.fromkeys(self._parts(mishaps)):
            replay = replayer.on_a_new_engine if restarts else replayer.on_a_clean_engine
            # A rare fault can come back once by chance, and shrinking would then mislead.
            if not replay(schedule) or not (wrong := replay(schedule)):
                continue
            shrinker = Shrinker(schedule, wrong, replay, replayer.control)
            try:
                shrinker.shrink()
            finally:
                smallest, needs = shrinker.schedule, tuple(shrinker.needs)
                self.found = replace(self.found, bursts=smallest, wrong=shrinker.wrong, needs=needs)
            # The control request came before each replay, and may itself be what the fault needs.
            for whole in (smallest, (Burst((replayer.control,)), *smallest)):
                if wrong := replayer.on_a_new_engine(whole):
                    is_new = not self._outlives_worker
                    self.found = replace(self.found, bursts=whole, wrong=wrong, is_confirmed=is_new)
                    return
            self.found = replace(self.found, bursts=(), wrong=(), needs=())

    @property
    def _outlives_worker(self) -> bool:
        return self.replayer.scorer.pairing.target.outlives_worker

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
        for part in (before_smallest[-1:], before_smallest, history[-2:], with_related):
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
