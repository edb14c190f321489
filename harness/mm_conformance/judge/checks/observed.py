"""The data that checks look at: one answer, one attempt at a case, or one target's whole run."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mm_conformance.cases.model import Case
from mm_conformance.cases.scheduling import is_bundled
from mm_conformance.judge import structure
from mm_conformance.judge.baseline import Baseline, baselines_of
from mm_conformance.judge.sampling import stopping
from mm_conformance.judge.sampling.answer import SampledAnswer
from mm_conformance.judge.sampling.candidates import candidates_of
from mm_conformance.judge.subject import Standard, Subject
from mm_conformance.protocol.engine import Answer
from mm_conformance.recording.entries import Answered, Header
from mm_conformance.recording.scores import TOP, Scores
from mm_conformance.results.case import CaseResult
from mm_conformance.results.measures import Timing
from mm_conformance.results.sampling import SamplerSums

# Logprobs that are further off than this fail anyway, and would overflow the sampler's sums.
_LARGEST_ERROR = 50.0


@dataclass(frozen=True)
class ScoredAnswer:
    """The target's answer to one request, with the reference's scores for it."""

    answer: Answer
    scores: Scores
    max_tokens: int
    ignore_eos: bool
    standard: Standard

    @functools.cached_property
    def baselines(self) -> list[Baseline]:
        """A list that begins with the errors against the reference on the model's weights.

        A second entry has the errors against the target's dequantised weights, if it handed them
        over.
        """
        return baselines_of(self.answer, self.scores, self.standard, self.banned_ids)

    @property
    def banned_ids(self) -> tuple[int, ...]:
        return self.standard.banned_ids(ignore_eos=self.ignore_eos)

    @functools.cached_property
    def has_finite_reference(self) -> bool:
        return bool(np.isfinite(self.scores.reference[:, : TOP.start]).all())

    @functools.cached_property
    def sampled(self) -> SampledAnswer | None:
        """The answer with the candidates at its steps, or None if its choices cannot be judged.

        They cannot be if it is not sampled, has a `response_format`, or has broken numbers.
        """
        answer, sampler = self.answer, self.standard.sampler
        if not answer.sampling or answer.is_constrained or not sampler:
            return None
        errors = self.baselines[0].measured.uncentred
        if not self.has_finite_reference or not (errors < _LARGEST_ERROR).all():
            return None
        seen = candidates_of(
            answer, self.scores, self.baselines[0], self.standard, ignore_eos=self.ignore_eos
        )
        return SampledAnswer(answer, self.scores, answer.sampling, sampler, seen)

    @functools.cached_property
    def may_stop(self) -> bool:
        """Whether the answer may end where it does, although it shows no end token.

        It may at a stop, under a `response_format` that may be complete, and if it is partial.
        """
        if not (sampling := self.answer.sampling):
            return False
        is_excused = sampling.response_format is not None or self.answer.is_partial
        return is_excused or stopping.has_met_stop(self.answer, self.scores, sampling)

    @property
    def ends_unexplained(self) -> bool:
        """Whether the answer claims to have ended before its limit, at no end token and no stop."""
        is_short = len(self.answer.tokens) < self.max_tokens and not self.may_stop
        return is_short and structure.stopped_unseen(self.answer, self.standard.facts)

    @property
    def stopped_unseen(self) -> bool:
        """Whether the answer ends unexplained, so that an end token must have been the best."""
        sampling = self.answer.sampling
        is_plain = not sampling or (
            sampling.keeps_best and not sampling.stop and not sampling.stop_token_ids
        )
        return is_plain and self.ends_unexplained


@dataclass(frozen=True)
class AnsweredCase:
    """The target's answers in one attempt at a case."""

    case: Case
    answered: Answered
    subject: Subject
    is_whole: bool
    """Whether the target answered all requests, and did not fail partway."""
    timing: Timing | None
    """The attempt's times.

    It is None if the target failed partway, or if these were its first answers after a start.
    """


@dataclass(frozen=True)
class TargetRun:
    """The results of all cases on one target, after known failures have been excused."""

    subject: Subject
    cases: Sequence[CaseResult]
    header: Header
    is_shard: bool
    with_adapter: Sequence[CaseResult]
    """Those of `cases` in which some request gets the LoRA adapter, if the run has one."""

    @property
    def label(self) -> str:
        return self.subject.target.label

    @property
    def own_cases(self) -> list[CaseResult]:
        """The user's cases, which are all but those that `stress` has added."""
        is_stress = self.subject.config.stress
        return [case for case in self.cases if not (is_stress and is_bundled(case.id))]

    @property
    def groups_that_pass(self) -> list[list[CaseResult]]:
        """The cases that pass, and then only the user's among them if that is fewer.

        The many prompts that `stress` adds must not drown out what the user's own cases share.
        """
        own = [case for case in self.own_cases if case.status == "pass"]
        return [self.passed, own] if own and len(own) < len(self.passed) else [self.passed]

    @property
    def sampler_sums(self) -> list[SamplerSums]:
        """What each passing case with `sampling` has shown of the sampler."""
        return [case.sampler for case in self.passed if case.sampler]

    @property
    def passed(self) -> list[CaseResult]:
        """The cases that pass.

        Excused cases are left out, since they are no evidence about the run.
        """
        return [case for case in self.cases if case.status == "pass"]
