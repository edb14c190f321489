"""The data that checks look at: one answer, one attempt at a case, or one target's whole run."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mm_conformance.cases.model import Case
from mm_conformance.cases.scheduling import is_bundled
from mm_conformance.judge import structure
from mm_conformance.judge.baseline import Baseline, baselines_of
from mm_conformance.judge.subject import Standard, Subject
from mm_conformance.protocol.engine import Answer
from mm_conformance.recording.entries import Answered, Header
from mm_conformance.recording.scores import TOP, Scores
from mm_conformance.results.case import CaseResult
from mm_conformance.results.measures import Timing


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
        return baselines_of(self.answer, self.scores, self.standard)

    @functools.cached_property
    def has_finite_reference(self) -> bool:
        return bool(np.isfinite(self.scores.reference[:, : TOP.start]).all())

    @property
    def stopped_unseen(self) -> bool:
        """Whether the answer claims to have ended before its limit, and shows no end token."""
        is_short = len(self.answer.tokens) < self.max_tokens
        return is_short and structure.stopped_unseen(self.answer, self.standard.facts)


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
    def passed(self) -> list[CaseResult]:
        """The cases that pass.

        Excused cases are left out, since they are no evidence about the run.
        """
        return [case for case in self.cases if case.status == "pass"]
