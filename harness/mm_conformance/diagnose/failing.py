"""Finds the request on which a failing case is diagnosed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mm_conformance.cases.model import Case, Request
from mm_conformance.judge.attempt import judgements
from mm_conformance.judge.bias import common_bias
from mm_conformance.judge.excuses import awaited_diagnosis
from mm_conformance.judge.noise import rms
from mm_conformance.judge.request import Judgement, judge_numbers, judge_request
from mm_conformance.judge.subject import Standard, Subject
from mm_conformance.protocol.engine import Answer
from mm_conformance.recording.attempts import answered_in, attempt_count
from mm_conformance.recording.entries import CaseEntry, Probe, Trial
from mm_conformance.recording.file import Recording
from mm_conformance.recording.scores import BEST, CHOSEN, TOP, Scores
from mm_conformance.results.case import CaseResult

# An answer that is shorter than this tells little.
FEW_STEPS = 8


@dataclass(frozen=True)
class FailingRequest:
    """A request whose answer is being diagnosed, with its case and the answer's judgement."""

    case: Case
    index: int
    """The index of the request within its case."""
    judgement: Judgement
    standard: Standard
    attempt: int = 0
    awaited: str = ""
    """The stage or cause, in words, that the case's known failure asks for. Empty if none."""
    cohort: str = ""
    """A suffix that gives this request a group of its own. It is empty unless `awaited` is set.

    A known failure that names a stage or a cause may be confirmed only by evidence about this very
    request.
    """

    @property
    def request(self) -> Request:
        return self.case.requests[self.index]

    @property
    def kind(self) -> str:
        """The request's modalities, such as `image` or `audio+video`, or `text` without media."""
        return "+".join(sorted({asset.modality for asset in self.request.assets})) or "text"

    @property
    def group(self) -> str:
        """The name of this request's group, such as `image batch`. A group shares its probes."""
        return self.groups[-1]

    @property
    def groups(self) -> list[str]:
        """The names of the groups whose evidence applies to this request, with its own group last.

        A batch may also use the evidence on single requests with the same kind of media. If
        `awaited` is set, only the request's own group applies.
        """
        kinds = [self.kind, f"{self.kind} batch"] if self.case.is_batch else [self.kind]
        return [kinds[-1] + self.cohort] if self.awaited else kinds

    def was_asked_in(self, probe: Probe) -> bool:
        """Return whether the probe's first request was this request.

        That is told by the prompt's ids, and by the reference's logprobs at the first step.
        """
        theirs, ours = probe.scores[0], self.judgement.scores
        firsts = theirs.reference[0, BEST], ours.reference[0, BEST]
        return theirs.prompt_ids == ours.prompt_ids and np.allclose(*firsts, rtol=0, atol=1e-4)

    def resembles(self, other: Answer) -> bool:
        """Return whether `other` is at least twice as near the failing answer as the reference is.

        The logprobs are compared until the tokens first differ. Logprobs within two noise floors of
        each other always count as near. If either answer has no logprobs, the tokens must be equal.
        """
        own, distances = self.judgement.answer, []
        if not own.top_k or not other.top_k:
            return own.tokens == other.tokens
        for step, (ours, theirs) in enumerate(zip(own.tokens, other.tokens, strict=False)):
            ids = own.top_ids[step], other.top_ids[step]
            _, left, right = np.intersect1d(*ids, return_indices=True)
            gaps = own.top_logprobs[step, left] - other.top_logprobs[step, right]
            distances.append(gaps.std() if len(gaps) else np.inf)
            if ours != theirs:
                break
        error = rms(self.judgement.steps.error[: len(distances)])
        return not rms(np.array(distances)) > max(0.5 * error, 2 * self.judgement.floor)

    def own_trials(self, entries: Sequence[CaseEntry], target: str) -> list[Trial]:
        """Return the trials in which a deliberately mistaken reference scored this answer.

        A trial from another attempt counts too, if that attempt gave the same tokens and top ids.
        """

        def is_own(trial: Trial) -> bool:
            if (trial.attempt, trial.request) in ((None, None), (self.attempt, self.index)):
                return True
            theirs, ours = trial.scores.ids, self.judgement.scores.ids
            is_alike = all(np.array_equal(theirs[:, c], ours[:, c]) for c in (CHOSEN, TOP))
            return trial.request == self.index and is_alike

        return [e for e in entries if isinstance(e, Trial) and e.target == target and is_own(e)]

    def against(self, scores: Scores) -> Judgement:
        """Judge the failing answer against other scores, such as those of a mistaken reference."""
        answer, request = self.judgement.answer, self.request
        return judge_request(
            answer, [scores], request.max_tokens, request.ignore_eos, self.standard
        )

    def judge_probe(self, probe: Probe) -> list[Judgement]:
        return [
            judge_numbers(answer, [scores], self.standard)
            for answer, scores in zip(probe.answers, probe.scores, strict=False)
            if scores.fits(answer)
        ]


def failing_request(
    result: CaseResult, case: Case, entries: Sequence[CaseEntry], subject: Subject
) -> FailingRequest | None:
    """Return the request that the result fails on, or None if there is nothing to diagnose.

    The answer is judged again as under `--check noise`. There is nothing to diagnose if it then has
    no flaw, as when a stricter check has failed on rounding. Nor is there if the attempt has no
    scores, or if only the engine's first answer after a start is wrong, which no probe could narrow
    down. A flaw that only the comparison of layers shows has named its module already.
    """
    subject = replace(subject, policy=replace(subject.policy, check="noise"))
    case = replace(case, check=None)
    judged = judgements(case, entries, subject, result.attempt)
    if not judged or result.request >= len(judged) or not judged[result.request].flaws:
        return None
    if all(flaw.module for flaw in judged[result.request].flaws):
        return None
    if result.is_first and _conforms_later(result, case, entries, subject):
        return None
    judgement, awaited = judged[result.request], awaited_diagnosis(case.id, subject) or ""
    flaws = ", not finite" if judgement.has("not-finite") else ""
    cohort = awaited and f", request {result.request + 1} of {case.id}{flaws}"
    standard = subject.standard(case)
    return FailingRequest(
        case, result.request, judgement, standard, result.attempt, awaited, cohort
    )


def _conforms_later(
    result: CaseResult, case: Case, entries: Sequence[CaseEntry], subject: Subject
) -> bool:
    later = [
        judgements(case, entries, subject, attempt) or []
        for attempt in range(attempt_count(entries, result.target, subject.config.repeat))
        if (answered := answered_in(entries, result.target, attempt)) and not answered.is_first
    ]
    own = [judged[result.request] for judged in later if result.request < len(judged)]
    return bool(own) and not any(judgement.flaws for judgement in own)


def most_biased(
    results: Sequence[CaseResult], recording: Recording, subject: Subject
) -> tuple[CaseResult, FailingRequest] | None:
    """Choose the passing request on which to diagnose a bias that the passing cases share.

    Return the case's result and the request with the largest ratio of error to noise floor,
    preferring answers of at least `FEW_STEPS` tokens. Return None if a case fails, or if the cases'
    `noise` shows no bias. Their `last_noise` is not looked at.
    """
    passed = [result for result in results if result.status == "pass"]
    noises = [(result, noise) for result in passed for noise in result.noise]
    bias = common_bias((noise for _, noise in noises), subject.policy.tolerance)
    if not bias or any(result.status == "fail" for result in results):
        return None
    biased = set(bias.noises)
    sharing = [(result, noise) for result, noise in noises if noise in biased]
    result, noise = max(sharing, key=lambda p: (p[1].steps >= FEW_STEPS, p[1].ratio))
    case = recording.case(result.id)
    judged = case and judgements(case, recording.entries_of(case.id), subject, result.attempt)
    assert case is not None
    index, judgement = next((n, j) for n, j in enumerate(judged or ()) if j.error == noise.error)
    return result, FailingRequest(case, index, judgement, subject.standard(case), result.attempt)
