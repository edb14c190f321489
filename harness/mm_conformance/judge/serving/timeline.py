"""Chooses the requests of a schedule that report.html draws, since it cannot draw millions."""

from collections import deque
from collections.abc import Sequence

from mm_conformance.judge.serving.outcomes import JudgedOutcome
from mm_conformance.recording.entries import Served
from mm_conformance.results.serving import Span

# The requests that are kept from the start of the schedule, and the further ones near wrong ones.
_FROM_THE_START, _NEAR_THE_WRONG = 1000, 1000
_BURSTS_BEFORE = 2


class Timeline:
    """Keeps a schedule's first requests, and later bursts that go wrong with those before them."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self._passed_over = deque[list[Span]](maxlen=_BURSTS_BEFORE + 1)
        self._seconds, self._bursts = 0.0, 0

    def enter(self, served: Served, judged: Sequence[JudgedOutcome]) -> None:
        began = self._seconds + served.burst.idle
        spans = [
            Span(
                each.case.id,
                each.arrival.request,
                self._bursts,
                outcome.index,
                began + outcome.sent,
                None if outcome.first_token is None else began + outcome.first_token,
                began + outcome.ended,
                outcome.ending,
                each.is_wrong or each.is_badly_sampled or each.is_unanswered,
            )
            for each, outcome in ((each, each.outcome) for each in judged)
        ]
        self._seconds = began + max(outcome.ended for outcome in served.outcomes)
        self._bursts += 1
        self._passed_over.append(spans)
        is_wrong = any(span.is_wrong for span in spans)
        if len(self.spans) < _FROM_THE_START + is_wrong * _NEAR_THE_WRONG:
            self.spans += (span for burst in self._passed_over for span in burst)
            self._passed_over.clear()
