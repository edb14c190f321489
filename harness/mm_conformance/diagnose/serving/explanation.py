"""Decides which failures under `stress` need a serving condition, and words the evidence."""

import functools
import statistics
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from mm_conformance.cases.scheduling import LENGTHS
from mm_conformance.diagnose.serving import words
from mm_conformance.judge.excuses import Diagnoses
from mm_conformance.judge.serving.conditions import BLOCK
from mm_conformance.judge.serving.requests import RequestTally
from mm_conformance.judge.serving.tally import Tally
from mm_conformance.protocol.serving import Arrival
from mm_conformance.recording.entries import Shrunk
from mm_conformance.results.case import CaseResult, Inquiry
from mm_conformance.results.serving import Serving
from mm_conformance.settings.policy import SERVING

# An error near its limit passes now and then by chance. So a right answer counts only if its error
# is at most this share of the wrong answer's.
_CLEARLY_LESS = 0.6
_SELDOM_ASKED = 3


def is_clearly_right(request: RequestTally, ratio: float) -> bool:
    """Return whether a passing answer with this error, in floors, is unlike the wrong answers."""
    return ratio <= _CLEARLY_LESS * request.least_wrong_ratio or not request.has_only_wrong_numbers


def is_right_elsewhere(request: RequestTally) -> bool:
    """Return whether a request that went wrong was clearly right elsewhere in the same schedule."""
    if not request.wrong:
        return request.answers > 0
    return request.right > 0 and is_clearly_right(request, request.least_right_ratio)


def culprits_by_burst(tally: Tally, suspects: Collection[str]) -> dict[int, Arrival]:
    """Return a suspect for each burst in which one got no answer, by the burst's position.

    `suspects` are the keys of requests that may bring the engine down all by themselves. The other
    requests of such a burst were only in the way.
    """
    unanswered = (each for each in tally.mishaps if not each.is_wrong)
    return {each.place[0]: each.arrival for each in unanswered if each.arrival.key in suspects}


@dataclass(frozen=True)
class Explanation:
    """The evidence on one target's failures under `stress`: the run itself, and any replays."""

    tally: Tally
    shrunk: Shrunk | None
    """What came of replaying the failure, or None if the target was not asked again."""

    @property
    def serving(self) -> Serving:
        """The target's account, with the condition and the smallest schedule if load is needed."""
        if not self._has_serving_fault:
            return self.tally.serving
        schedule = self.shrunk.bursts if self.shrunk else ()
        return replace(self.tally.serving, condition=self._condition, schedule=schedule)

    @property
    def diagnoses(self) -> Diagnoses:
        """The stage `serving` for each wrong request whose own answers show it.

        A known failure of that stage excuses only these requests.
        """
        label = self.tally.serving.target
        return {
            (case_id, label, 0, index): replace(each.worst, stage=SERVING)
            for case_id, case in self.tally.requests.items()
            for index, each in case.items()
            if each.wrong and each.worst and self.needs_load(Arrival(case_id, index))
        }

    def needs_load(self, arrival: Arrival) -> bool:
        """Return whether the evidence on this very request shows that it needs a condition.

        That is so if it was right elsewhere or alone, or if only its length sets it apart.
        """
        request = self.tally.of(arrival)
        if not request.wrong and arrival.key in self._bystanders:
            return False
        if is_right_elsewhere(request) or (self.shrunk and arrival.key in self.shrunk.right_alone):
            return True
        if not request.wrong:
            return arrival.case == LENGTHS and bool(self._fatal_length)
        siblings = self.tally.requests.get(LENGTHS, {}).values() if self._lengths else ()
        return any(each.wrong and each.prompt_tokens == request.prompt_tokens for each in siblings)

    def placed(self, result: CaseResult) -> CaseResult:
        """Return a red result with the stage `serving`, or else with what is known instead."""
        arrival = Arrival(result.id, result.request)
        request = self.tally.requests.get(result.id, {}).get(result.request)
        if not request or not (request.wrong or request.unanswered) or not result.is_red:
            return result
        inquiry = Inquiry(tuple(self._steps()), bool(self.shrunk and self.shrunk.is_out_of_time))
        if not request.wrong and (culprit := self._bystanders.get(arrival.key)):
            reason = f"{result.reason.rstrip('.')}. A request of {culprit.case} was under way too"
            finding = f"it may only have been in the way of {culprit.case}"
            return replace(result, reason=reason, inquiry=replace(inquiry, modules=finding))
        if self.needs_load(arrival) or self._fails_like_the_others(arrival):
            return replace(result, stage=SERVING, evidence=self._evidence, inquiry=inquiry)
        if self.shrunk and arrival.key in self.shrunk.wrong_alone:
            finding = "it fails when it is sent alone too, so it needs no load"
        else:
            finding = "it was never clearly right, so it may need no load"
        finding += "; `run` can diagnose it"
        return replace(result, inquiry=replace(inquiry, modules=finding))

    def _fails_like_the_others(self, arrival: Arrival) -> bool:
        """Return whether a request that has no evidence of its own may share that of the others.

        It may if it came up only a few times, if another failing request of its case needs load, or
        if all wrong answers have a condition in common.
        """
        if (
            not self._has_serving_fault
            or self._lengths
            or (self.shrunk and self.shrunk.wrong_alone)
        ):
            return False
        siblings = (
            each.arrival for each in self.tally.mishaps if each.arrival.case == arrival.case
        )
        is_alike = any(map(self.needs_load, siblings)) or words.from_the_run(self.tally)
        return self.tally.of(arrival).answers <= _SELDOM_ASKED or bool(is_alike)

    @functools.cached_property
    def _has_serving_fault(self) -> bool:
        return any(self.needs_load(mishap.arrival) for mishap in self.tally.mishaps)

    @functools.cached_property
    def _bystanders(self) -> dict[str, Arrival]:
        """The requests that got no answer only beside a suspect, each with such a suspect.

        A suspect has never been answered. If the replays have found the failure, the suspects are
        only those that fail alone.
        """
        shrunk, mishaps = self.shrunk or Shrunk(""), self.tally.mishaps
        suspects = {each.arrival.key for each in mishaps if not self.tally.of(each.arrival).answers}
        if shrunk.bursts or shrunk.wrong_alone:
            suspects &= set(shrunk.wrong_alone)
        suspects -= set(shrunk.right_alone)
        culprits = culprits_by_burst(self.tally, suspects)
        others = [
            each for each in mishaps if not each.is_wrong and each.arrival.key not in suspects
        ]
        elsewhere = {each.arrival.key for each in others if each.place[0] not in culprits}
        return {
            m.arrival.key: culprits[m.place[0]] for m in others if m.arrival.key not in elsewhere
        }

    @functools.cached_property
    def _lengths(self) -> str:
        """The lengths that go wrong in words, if the other lengths of the same text are right."""
        siblings, shrunk = self.tally.requests.get(LENGTHS, {}), self.shrunk or Shrunk("")
        wrong = {Arrival(LENGTHS, n).key: each for n, each in siblings.items() if each.wrong}
        right = [
            each.least_right_ratio for each in siblings.values() if each.right and not each.wrong
        ]
        if not wrong or not right:
            return ""
        if not all(is_clearly_right(each, statistics.median(right)) for each in wrong.values()):
            return ""
        # A rare fault strikes a few lengths too, but not alone, and not each of them most times.
        is_steady = sum(e.wrong for e in wrong.values()) > max(
            1, sum(e.right for e in wrong.values())
        )
        is_steady &= wrong.keys().isdisjoint(shrunk.right_alone)
        fails_alone = not wrong.keys().isdisjoint(shrunk.wrong_alone)
        return words.from_the_lengths(self.tally) if fails_alone or is_steady else ""

    @functools.cached_property
    def _fatal_length(self) -> str:
        """A length that gets no answer even alone, in words, if other lengths are right."""
        siblings = self.tally.requests.get(LENGTHS, {})
        alone = self.shrunk.wrong_alone if self.shrunk else ()
        fatal = [e for n, e in siblings.items() if not e.wrong and Arrival(LENGTHS, n).key in alone]
        if not fatal or not any(each.right for each in siblings.values()):
            return ""
        remainder = fatal[0].asked_tokens % BLOCK
        return f"only at certain prompt lengths, such as one that is {remainder} modulo {BLOCK}"

    @functools.cached_property
    def _condition(self) -> str:
        if self._fatal_length:
            return self._fatal_length
        shrunk, of_the_run = self.shrunk, words.from_the_run(self.tally)
        of_replays = words.from_the_smallest_schedule(shrunk, self.tally) if shrunk else ""
        if self._lengths and (not shrunk or shrunk.wrong_alone):
            return of_the_run if not shrunk and of_the_run else self._lengths
        return of_replays or of_the_run or words.for_want_of_a_condition(self.tally)

    @functools.cached_property
    def _evidence(self) -> str:
        serving, shrunk = self.tally.serving, self.shrunk
        count = serving.wrong + serving.unanswered
        seen = f"{self._condition}. {count:,} of {serving.requests:,} requests went wrong"
        if not shrunk or not shrunk.replays:
            return seen
        if not shrunk.bursts:
            return f"{seen}, and no replay has brought that back for certain"
        size = sum(len(burst.arrivals) for burst in shrunk.bursts)
        requests = "one request" if size == 1 else f"{size:,} requests"
        return f"{seen}, and a schedule of {requests} shows it"

    def _steps(self) -> Iterator[str]:
        shrunk = self.shrunk
        if not shrunk:
            yield "The target was not asked again. `stress` does that, given --diagnosis-seconds."
            return
        if alone := len(shrunk.right_alone) + len(shrunk.wrong_alone):
            yield f"Sent {alone} of the failing requests alone: {len(shrunk.wrong_alone)} failed."
        yield f"Replayed parts of the schedule {shrunk.replays} times."
        if shrunk.is_confirmed:
            yield "The smallest schedule fails on an engine that has just started."
        elif shrunk.bursts:
            yield "The smallest schedule was not tried on an engine that has just started."
        if shrunk.is_out_of_time:
            yield "The time ran out, so a smaller schedule may fail too."
        if shrunk.gap:
            yield shrunk.gap
