"""Finds the explanation that belongs to each case, among those of all targets and shards."""

from mm_conformance.diagnose.serving.explanation import Explanation
from mm_conformance.judge.excuses import Diagnoses
from mm_conformance.judge.serving.tally import Tallies
from mm_conformance.recording.entries import Shrunk
from mm_conformance.recording.file import Recording
from mm_conformance.results.case import CaseResult
from mm_conformance.results.serving import Serving


class Explanations:
    """An explanation for each schedule of a recording. Each shard has its own schedule."""

    def __init__(self, recording: Recording, tallies: Tallies) -> None:
        shrunk = {(each.target, each.shard): each for each in recording.of_type(Shrunk)}
        self._tallies = tallies
        self._all = [
            (schedule, Explanation(tally, shrunk.get((label, schedule.shard))))
            for label, tally in tallies.items()
            for schedule in tally.schedules
        ]

    def diagnoses(self) -> Diagnoses:
        """Return the stage `serving` for each wrong request whose own answers show it."""
        return {key: found for _, each in self._all for key, found in each.diagnoses.items()}

    def placed(self, result: CaseResult) -> CaseResult:
        """Return a case's result with what its own schedule's explanation says about it."""
        for schedule, explanation in self._all:
            if schedule.target == result.target and result.id in schedule.cases:
                return explanation.placed(result)
        return result

    def accounts(self) -> tuple[Serving, ...]:
        """Return each target's account, with the first smallest schedule that any shard found."""

        def account(label: str) -> Serving:
            own = [each.serving for schedule, each in self._all if schedule.target == label]
            return max(
                own, key=lambda each: bool(each.schedule), default=self._tallies[label].serving
            )

        return tuple(map(account, self._tallies))
