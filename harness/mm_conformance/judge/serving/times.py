"""Holds the answers to one request under load to the budgets, allowing for a cold engine."""

from dataclasses import dataclass, field, replace

from mm_conformance.judge.checks.budgets import timing_of
from mm_conformance.judge.checks.check import Checked, run_checks
from mm_conformance.judge.checks.observed import AnsweredCase
from mm_conformance.judge.checks.table import CASE_CHECKS
from mm_conformance.judge.serving.outcomes import JudgedOutcome
from mm_conformance.judge.subject import Subject
from mm_conformance.recording.entries import Answered, Served
from mm_conformance.results.measures import Timing


@dataclass
class RequestTimes:
    """What is kept of the times of all the answers to one request.

    An engine that has just started may still be compiling. So a cold answer can show that a budget
    is kept, but not that it is broken. A slow cold answer leaves the budget undecided until a warm
    engine answers the request under a salt that is new to it, so that no cache can have helped.
    """

    slowest: Timing | None = None
    """The times of the slowest answer, apart from those of a cold engine."""
    budgets: tuple[Checked, ...] = ()
    """How the budgets fared on the first answer that broke one, or else on the latest answer."""
    is_undecided: bool = False
    """Whether a cold answer has missed a budget, and no warm answer has made up for it yet."""
    _used_salts: set[tuple[str, int] | None] = field(default_factory=set)

    def enter(
        self,
        judged: JudgedOutcome,
        served: Served,
        subject: Subject,
        *,
        is_cold: bool,
        is_warm_up: bool,
    ) -> None:
        """Add one outcome, even a cancelled one, since that too may have filled a cache.

        `is_cold` says that the engine had given no token before this burst, since it started.
        `is_warm_up` says that a resumed run has only repeated the burst, so its times do not count.
        """
        salt = None if judged.arrival.salt is None else (served.salt_prefix, judged.arrival.salt)
        may_be_cached = salt in self._used_salts
        # Other salts are of no use, and would make the memory grow with the schedule.
        if is_cold or self.is_undecided:
            self._used_salts.add(salt)
        if is_warm_up or not judged.judgement or judged.outcome.ending != "answered":
            return
        answered = _as_the_client_saw_it(judged)
        timing = timing_of(answered)
        seen = AnsweredCase(judged.case, answered, subject, True, timing)
        budgets = tuple(run_checks(CASE_CHECKS, subject, seen))
        if not is_cold:
            self.is_undecided &= may_be_cached
            self.slowest = max(self.slowest or timing, timing, key=lambda each: each.seconds)
        if is_cold and any(check.result.status == "fail" for check in budgets):
            self.is_undecided = True
        elif not any(check.found for check in self.budgets):
            self.budgets = budgets


def _as_the_client_saw_it(judged: JudgedOutcome) -> Answered:
    """Return the answer with its times counted from the request's arrival."""
    outcome, answer = judged.outcome, judged.outcome.answer
    assert answer is not None
    if outcome.first_token is not None and answer.first_token_seconds is not None:
        answer = replace(answer, first_token_seconds=outcome.first_token - outcome.sent)
    return Answered("", "", 0, (answer,), outcome.ended - outcome.sent)
