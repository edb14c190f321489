"""Sums up all the answers that a target gave to one request under load, keeping only the worst."""

import math
from dataclasses import dataclass, field, replace

from mm_conformance.cases.model import Case
from mm_conformance.judge import parity
from mm_conformance.judge.attempt import after_failure
from mm_conformance.judge.conclusion import concluded, failed
from mm_conformance.judge.gathering import gathered
from mm_conformance.judge.sampling.answer import FORBIDDEN_TOKEN
from mm_conformance.judge.serving.outcomes import JudgedOutcome
from mm_conformance.judge.serving.times import RequestTimes
from mm_conformance.judge.subject import Subject
from mm_conformance.recording.entries import Failure, Served
from mm_conformance.results.case import CaseResult
from mm_conformance.results.checks import CheckResult, Flaw
from mm_conformance.results.measures import Noise, Sums

Place = tuple[int, int]
"""Where an outcome lies in a recording: the position of its burst, and its index there."""

_FAILURE_KINDS = {"refused": "refusal", "hung": "timeout", "crashed": "crash"}
_LEAST_RATIO = 1e-3


@dataclass
class RequestTally:
    """What is kept of all the outcomes of one request of a case, however many they are."""

    worst: CaseResult | None = None
    """The result of the worst answer, as if that were the case's only answer."""
    place: Place | None = None
    """Where the worst answer lies in the recording."""
    unanswered: CaseResult | None = None
    """The result of the first time that the request got no answer, or None if it always got one."""
    answers: int = 0
    wrong: int = 0
    badly_sampled: int = 0
    """The number of answers in which only the sampler is wrong."""
    unscored: int = 0
    was_sent_whole: bool = False
    """Whether the request has asked for logprobs at least once, without being cancelled."""
    prompt_tokens: int = 0
    asked_tokens: int = 0
    """The exact length that the request asks for, which is known even without an answer, or 0."""
    least_wrong_ratio: float = math.inf
    """The smallest error of a wrong answer that has logprobs, in noise floors."""
    least_right_ratio: float = math.inf
    """The smallest error of a whole answer that conforms and has logprobs, in noise floors."""
    right: int = 0
    """The number of whole answers that conform, and that asked for logprobs."""
    has_only_wrong_numbers: bool = True
    """Whether every wrong answer's flaws are of a size, which chance could carry over a limit."""
    sums: Sums = field(default_factory=Sums)
    checks: set[CheckResult] = field(default_factory=set)
    weaknesses: set[str] = field(default_factory=set)
    times: RequestTimes = field(default_factory=RequestTimes)
    _sampler_flaw: Flaw | None = None
    _flaw_without_logprobs: Flaw | None = None
    _is_model_wrong: bool = False
    _noise: Noise | None = None
    _logs: float = 0.0
    _measured: int = 0
    _badness: tuple[int, bool, float] = (-1, False, 0.0)

    @property
    def noise(self) -> Noise | None:
        """The request's typical error: the geometric mean over its answers that have logprobs.

        Repeats of one request share their rounding, so the test for a common bias counts them once.
        """
        if self._noise is None or not self._measured:
            return None
        return replace(self._noise, error=self._noise.floor * math.exp(self._logs / self._measured))

    @property
    def sampler_flaw(self) -> Flaw | None:
        """A flaw of the sampler in any answer, even in one that is wrong in other ways too.

        In an answer without logprobs, a wrong model looks like a forbidden token. So such a flaw
        counts only if none of the request's answers has shown a wrong model.
        """
        return self._sampler_flaw or (None if self._is_model_wrong else self._flaw_without_logprobs)

    def enter(
        self,
        judged: JudgedOutcome,
        served: Served,
        place: Place,
        blank: CaseResult,
        subject: Subject,
    ) -> None:
        """Add one outcome. `blank` is a result that only identifies the case and the target."""
        if length := judged.case.requests[judged.arrival.request].length:
            self.asked_tokens = length.tokens
        if judged.is_unanswered:
            self.unanswered = self.unanswered or _unanswered(judged, served, blank, subject)
        self.unscored += judged.is_unscored
        self.was_sent_whole |= judged.arrival.logprobs and judged.outcome.ending != "cancelled"
        if not (judgement := judged.judgement):
            return
        self.answers += 1
        self.prompt_tokens = len(judgement.scores.prompt_ids)
        self.checks.update(judgement.checks)
        self.weaknesses.update(judgement.weaknesses)
        if not judgement.broken_reference:
            self.sums = parity.added(self.sums, parity.sums_of(judgement.answer, judgement.scores))
        ratio = judgement.ratio if judged.is_measured else math.inf
        self._count(judged, ratio)
        if (badness := _badness(judged, ratio)) > self._badness:
            self._badness, self.place = badness, place
            self.worst = _as_the_only_answer(judged, blank)
        if math.isfinite(ratio) and judged.standard.policy.check == "noise":
            self._noise = self._noise or next(iter(_as_the_only_answer(judged, blank).noise), None)
            self._logs += math.log(max(ratio, _LEAST_RATIO))
            self._measured += 1

    def _count(self, judged: JudgedOutcome, ratio: float) -> None:
        assert judged.judgement is not None
        if judged.is_wrong:
            self.wrong += 1
            self.least_wrong_ratio = min(self.least_wrong_ratio, ratio)
            self.has_only_wrong_numbers &= judged.judgement.has("error", "step", "offset")
            self._is_model_wrong |= judged.judgement.flaws != judged.judgement.contradictions
        self.badly_sampled += judged.is_badly_sampled and not judged.is_wrong
        for each in judged.judgement.sampler_flaws:
            flaw = replace(each, request=judged.arrival.request)
            if flaw.symptom == FORBIDDEN_TOKEN and not judged.arrival.logprobs:
                self._flaw_without_logprobs = self._flaw_without_logprobs or flaw
            else:
                self._sampler_flaw = self._sampler_flaw or flaw
        if not judged.judgement.flaws and judged.arrival.logprobs:
            self.right += judged.outcome.ending == "answered"
            self.least_right_ratio = min(self.least_right_ratio, ratio)


def _badness(judged: JudgedOutcome, ratio: float) -> tuple[int, bool, float]:
    """Return a key that is higher for the answer that a report should rather show.

    A wrong answer comes first, then a badly sampled one, then one that cannot be judged, and then
    one with weak evidence. Among those that pass, a whole answer with logprobs and the largest
    error comes first.
    """
    judgement, accepted = judged.judgement, (*judged.standard.policy.accept, "all-spikes")
    assert judgement is not None
    if judged.is_wrong or judged.is_badly_sampled:
        return 3, judged.is_wrong, 0.0
    if judgement.flaws or judgement.problems or judgement.broken_reference:
        return 2, False, 0.0
    is_weak = any(name not in accepted for name in judgement.weaknesses)
    return int(is_weak), judged.outcome.ending == "answered", ratio if judged.is_measured else 0.0


def _as_the_only_answer(judged: JudgedOutcome, blank: CaseResult) -> CaseResult:
    """Return the result that the case would have, if this were the only answer that it got."""
    assert judged.judgement is not None
    case, index, standard = judged.case, judged.arrival.request, judged.standard
    alone: Case = replace(case, requests=(case.requests[index],))
    is_private = blank.is_private or bool(judged.judgement.answer.exact_text)
    result, found = gathered(
        replace(blank, is_private=is_private), alone, [judged.judgement], standard
    )
    result = replace(concluded(result, alone, found, standard.policy), request=index)
    if result.status != "fail" or not result.flaw:
        return result
    divergence = result.divergence and replace(result.divergence, request=index)
    return replace(failed(result, case, replace(result.flaw, request=index)), divergence=divergence)


def _unanswered(
    judged: JudgedOutcome, served: Served, blank: CaseResult, subject: Subject
) -> CaseResult:
    outcome = judged.outcome
    kind = _FAILURE_KINDS.get(outcome.ending, outcome.ending)
    message = (
        outcome.message
        or "the engine reported that it had no work left, but never answered this request"
    )
    may_quote = outcome.ending not in ("lost", "hung")
    failure = Failure("", "", 0, "target", kind, message, served.log_tail, may_quote=may_quote)
    return after_failure(replace(blank, request=judged.arrival.request), failure, subject.config)
