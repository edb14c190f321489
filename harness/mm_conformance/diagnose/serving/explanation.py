"""Decides which failures under `stress` need a serving condition, and words the evidence."""

import functools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mm_conformance.cases.scheduling import LENGTHS
from mm_conformance.diagnose.serving import words
from mm_conformance.judge.excuses import Diagnoses
from mm_conformance.judge.serving.requests import RequestTally
from mm_conformance.judge.serving.tally import Tally
from mm_conformance.protocol.serving import Arrival
from mm_conformance.recording.entries import Shrunk
from mm_conformance.recording.file import Recording
from mm_conformance.results.case import CaseResult, Inquiry
from mm_conformance.results.serving import Serving
from mm_conformance.settings.policy import SERVING

# An error near its limit passes now and then by chance. So a right answer counts only if its error
# is at most this share of the wrong answer's.
_CLEARLY_LESS = 0.6
_SELDOM_ASKED = 3


def is_right_elsewhere(request: RequestTally) -> bool:
    """Return whether a request that went wrong was clearly right elsewhere in the same schedule."""
    if not request.wrong:
        return request.answers > 0
    is_clear = request.least_right_ratio <= _CLEARLY_LESS * request.least_wrong_ratio
    return request.right > 0 and (is_clear or not request.has_only_wrong_numbers)


@dataclass(frozen=True)
class Explanation:
    """The evidence on one target's failures under `stress`: the run itself, and any replays."""

    tally: Tally
    shrunk: Shrunk | None
    """What came of replaying the failure, or None if the target was not asked again."""

    @staticmethod
    def of(recording: Recording, tally: Tally) -> "Explanation":
        own = [each for each in recording.of_type(Shrunk) if each.target == tally.serving.target]
        return Explanation(tally, own[-1] if own and tally.mishaps else None)

    @property
    def serving(self) -> Serving:
        """The target's account, with the condition and the smallest schedule added."""
        serving = self.tally.serving
        if any(self.needs_load(mishap.arrival) for mishap in self.tally.mishaps):
            serving = replace(serving, condition=self._condition)
        if not self.shrunk:
            return serving
        return replace(serving, schedule=self.shrunk.bursts, wrong_in_schedule=self.shrunk.wrong)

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
        if is_right_elsewhere(self.tally.of(arrival)):
            return True
        return bool(self._lengths) or bool(self.shrunk and arrival.key in self.shrunk.right_alone)

    def placed(self, result: CaseResult) -> CaseResult:
        """Return a red result with the stage `serving`, or else with what is known instead."""
        arrival = Arrival(result.id, result.request)
        request = self.tally.requests.get(result.id, {}).get(result.request)
        if not request or not (request.wrong or request.unanswered) or not result.is_red:
            return result
        inquiry = Inquiry(tuple(self._steps()), bool(self.shrunk and self.shrunk.is_out_of_time))
        if self.needs_load(arrival) or self._fails_like_the_others(request):
            return replace(result, stage=SERVING, evidence=self._evidence, inquiry=inquiry)
        if self.shrunk and arrival.key in self.shrunk.wrong_alone:
            finding = "it fails when it is sent alone too, so it needs no load"
        else:
            finding = "it was never clearly right, so it may need no load"
        return replace(
            result, inquiry=replace(inquiry, modules=f"{finding}; `run` can diagnose it")
        )

    def _fails_like_the_others(self, request: RequestTally) -> bool:
        """Return whether a request that has no evidence of its own may share that of the others.

        It may if it came up only a few times, or if all wrong answers have a condition in common.
        """
        if self.shrunk and self.shrunk.wrong_alone:
            return False
        has_others = any(self.needs_load(mishap.arrival) for mishap in self.tally.mishaps)
        is_alike = request.answers <= _SELDOM_ASKED or words.from_the_run(self.tally)
        return bool(has_others and is_alike)

    @functools.cached_property
    def _lengths(self) -> str:
        """The lengths that go wrong in words, if the other lengths of the same text are right."""
        siblings = self.tally.requests.get(LENGTHS, {}).values()
        wrong = [each for each in siblings if each.wrong]
        right = [each.least_right_ratio for each in siblings if each.right and not each.wrong]
        if not wrong or not right:
            return ""
        least = min(each.least_wrong_ratio for each in wrong)
        is_by_chance = all(each.has_only_wrong_numbers for each in wrong) and not (
            statistics.median(right) <= _CLEARLY_LESS * least
        )
        # A rare fault strikes a few lengths too, but not each of them every time.
        is_rare = sum(each.wrong for each in wrong) < sum(each.right for each in wrong)
        fails_alone = self.shrunk and self.shrunk.wrong_alone
        return "" if is_by_chance or (is_rare and not fails_alone) else self._named_lengths

    @property
    def _named_lengths(self) -> str:
        is_right_alone = self.shrunk and self.shrunk.right_alone and not self.shrunk.wrong_alone
        return "" if is_right_alone else words.from_the_lengths(self.tally)

    @functools.cached_property
    def _condition(self) -> str:
        shrunk, of_the_run = self.shrunk, words.from_the_run(self.tally)
        of_replays = words.from_the_smallest_schedule(shrunk, self.tally) if shrunk else ""
        if shrunk and shrunk.is_out_of_time and not shrunk.needs:
            of_replays = ""
        if self._lengths and (not shrunk or shrunk.wrong_alone):
            return of_the_run if not shrunk and of_the_run else self._lengths
        return of_replays or of_the_run or "only now and then"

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
