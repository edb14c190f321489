"""Judges what became of one request of a burst, by limits that are set for the whole run."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import NormalDist

from mm_conformance.cases.model import Case
from mm_conformance.judge.checks import needs
from mm_conformance.judge.request import Judgement, is_swamped, judge_request
from mm_conformance.judge.subject import Standard, Subject
from mm_conformance.protocol.engine import FEWEST_LOGPROBS
from mm_conformance.protocol.serving import Arrival, Outcome
from mm_conformance.recording.continuations import Continuations, answer_in
from mm_conformance.recording.entries import Scheduled
from mm_conformance.recording.file import Recording

# The limits of the noise check lie four deviations out, which suits a run of up to 100 answers. The
# deviation of the log of error over floor is 0.6 for one token, and falls with the root of more.
_DEVIATIONS, _ORDINARY_RUN, _SPREAD = 4.0, 100, 0.6
_RECENT_CASES = 64


@dataclass(frozen=True)
class JudgedOutcome:
    """One request of a burst, with the judgement of its answer."""

    case: Case
    arrival: Arrival
    outcome: Outcome
    standard: Standard
    """The standard that the answer was held to, whose tolerance allows for the size of the run."""
    judgement: Judgement | None
    """The judgement, or None if there is no answer, or if the reference has not scored it."""

    @functools.cached_property
    def is_wrong(self) -> bool:
        """Whether the answer has a flaw that is not the sampler's, nor due to resized media."""
        found = self.judgement
        return bool(found and found.flaws and not is_swamped(found, self.standard))

    @property
    def is_badly_sampled(self) -> bool:
        return bool(self.judgement and self.judgement.sampler_flaws)

    @property
    def is_unanswered(self) -> bool:
        """Whether the request was refused, failed or lost, or met a crash or a hang."""
        return self.outcome.ending not in ("answered", "cancelled")

    @property
    def is_unscored(self) -> bool:
        return self.judgement is None and answer_in(self.outcome) is not None

    @property
    def is_measured(self) -> bool:
        """Whether the answer is whole and has enough logprobs to measure its error."""
        is_whole = self.outcome.ending == "answered"
        return bool(is_whole and self.judgement and self.judgement.answer.top_k >= FEWEST_LOGPROBS)


def allowance(tokens: int, requests: int) -> float:
    """Return the factor on the limits for an answer this long, in a run of this many requests.

    Each answer is one more chance of a false alarm. The factor moves the limits out so far that a
    long run has no more chance of one than a run of 100 answers.
    """
    return math.exp(_SPREAD / math.sqrt(max(tokens, 1)) * _further_deviations(requests))


@functools.cache
def _further_deviations(requests: int) -> float:
    normal = NormalDist()
    tail = normal.cdf(-_DEVIATIONS) * _ORDINARY_RUN / max(requests, _ORDINARY_RUN)
    return max(0.0, -normal.inv_cdf(tail) - _DEVIATIONS)


class OutcomeJudge:
    """Judges the outcomes of one target's requests, against the scores in a recording."""

    def __init__(self, recording: Recording, subject: Subject) -> None:
        label = subject.target.label
        self.subject, self.continuations = subject, Continuations(recording, label)
        self.case: Callable[[str], Case | None] = functools.lru_cache(_RECENT_CASES)(recording.case)
        self._requests = sum(s.requests for s in recording.of_type(Scheduled) if s.target == label)

    def judge(self, arrival: Arrival, outcome: Outcome) -> JudgedOutcome | None:
        """Judge one outcome. Return None if the recording does not have its request."""
        case = self.case(arrival.case)
        if case is None or not 0 <= arrival.request < len(case.requests):
            return None
        standard, facts = self.subject.standard(case), self.subject.facts
        answer = answer_in(outcome)
        if not answer or not facts:
            return JudgedOutcome(case, arrival, outcome, standard, None)
        readings = self.continuations.readings(arrival, answer, facts.vocabulary_size)
        if not readings:
            return JudgedOutcome(case, arrival, outcome, standard, None)

        tolerance = standard.policy.tolerance * allowance(len(answer.tokens), self._requests)
        standard = replace(standard, policy=replace(standard.policy, tolerance=tolerance))
        request, is_cancelled = case.requests[arrival.request], outcome.ending == "cancelled"
        limit = min(request.max_tokens, len(answer.tokens)) if is_cancelled else request.max_tokens
        judgement = judge_request(answer, readings, limit, request.ignore_eos, standard)
        if is_cancelled or not arrival.logprobs:
            judgement = _without_what_was_not_asked(judgement, is_cancelled=is_cancelled)
        return JudgedOutcome(case, arrival, outcome, standard, judgement)


def _without_what_was_not_asked(judgement: Judgement, *, is_cancelled: bool) -> Judgement:
    """Return the judgement without the complaints that its evidence is weak by our own choice.

    A request that asks for no logprobs is not expected to have any. A cancelled request's few
    tokens can fail, but nothing else is expected of them. The flaws all stay.
    """
    weaknesses = () if is_cancelled else judgement.weaknesses
    return replace(
        judgement,
        weaknesses=tuple(name for name in weaknesses if name != "tokens-only"),
        checks=tuple(
            check
            for check in judgement.checks
            if check.status == "fail" or not (is_cancelled or check.lacks == needs.LOGPROBS.id)
        ),
    )
