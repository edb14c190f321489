"""What the product, and the checks in use today, make of one recording."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mm_conformance.codec import digest
from mm_conformance.diagnose.findings import assess
from mm_conformance.judge import agreement
from mm_conformance.judge.case import judgements
from mm_conformance.judge.request import Judgement
from mm_conformance.judge.subject import subjects
from mm_conformance.judge.verdicts import CaseResult, Results
from mm_conformance.policy import Policy
from mm_conformance.recording.entries import BEST, CHOSEN
from mm_conformance.recording.file import Recording

CHECKS = ("This product", "Same text", "Top 5", "Bound of 0.08")


@dataclass(frozen=True)
class Judged:
    case: str
    key: str
    """Equal for two requests with the same model, prompt and media."""
    judgement: Judgement

    @property
    def failed_checks(self) -> set[str]:
        judgement = self.judgement
        top_5 = agreement.top_k_flaws(judgement.answer, judgement.scores, False, 5)
        failed = judgement.flaws, _other_text(judgement), any(top_5), _over_bound(judgement)
        return {check for check, flag in zip(CHECKS, failed, strict=True) if flag}


@dataclass(frozen=True)
class Outcome:
    results: Results
    requests: tuple[Judged, ...]

    @property
    def touched(self) -> set[str]:
        return {r.case for r in self.requests if not r.judgement.answer.statistics.get("untouched")}

    def failing(self, check: str) -> set[str]:
        return {request.case for request in self.requests if check in request.failed_checks}

    @property
    def stage(self) -> str | None:
        """Of the finding that the reports lead with."""
        return next((finding.stage for finding in self.results.findings), None)

    @property
    def causes(self) -> Counter[str]:
        return Counter(finding.cause for finding in self.results.findings if finding.cause)

    @property
    def modules(self) -> list[str]:
        return sorted({case.module for case in self._diagnosed if case.module})

    @property
    def settings(self) -> list[str]:
        return sorted({case.setting for case in self._diagnosed if case.setting})

    @property
    def _diagnosed(self) -> list[CaseResult]:
        return [finding.example for finding in self.results.findings]

    @property
    def median_ratio(self) -> float:
        return float(np.median([request.judgement.ratio for request in self.requests]))


def outcome_of(path: Path) -> Outcome:
    recording = Recording.open(path)
    (subject,) = subjects(recording, Policy())
    requests = []
    for case_id in recording.header.planned:
        case = recording.case(case_id)
        judged = case and judgements(case, recording.entries_of(case_id), subject, 0)
        if not case or not judged:
            raise RuntimeError(
                f"{path}: {case_id} could not be judged. Delete that run, and repeat."
            )
        for request, judgement in zip(case.requests, judged, strict=True):
            key = digest([subject.config.model, request.messages, request.content().assets])
            requests.append(Judged(case_id, key, judgement))
    return Outcome(assess(recording, recording.header.config.policy), tuple(requests))


def _other_text(judgement: Judgement) -> bool:
    answer = judgement.answer
    return agreement.first_other_token(answer, judgement.scores) is not None or judgement.has(
        "stop"
    )


def _over_bound(judgement: Judgement) -> bool:
    """Each side's probability for its own token, up to where the two answers part."""
    answer, reference = judgement.answer, judgement.scores.reference
    parted = agreement.first_other_token(answer, judgement.scores)
    steps = len(answer.tokens) if parted is None else parted + 1
    theirs = np.maximum(reference[:steps, CHOSEN], reference[:steps, BEST.start])
    return not (abs(np.exp(answer.top_logprobs[:steps, 0]) - np.exp(theirs)) <= 0.08).all()
