"""What the product, and the checks in use today, make of one recording."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mm_conformance.diagnose.findings import assess
from mm_conformance.judge import agreement
from mm_conformance.judge.attempt import judgements
from mm_conformance.judge.request import Judgement
from mm_conformance.judge.subject import subjects
from mm_conformance.protocol.codec import digest
from mm_conformance.recording.entries import Diagnosed
from mm_conformance.recording.file import Recording
from mm_conformance.recording.scores import BEST, CHOSEN
from mm_conformance.settings.policy import Policy

CHECKS = ("This product", "Same text", "Top 5", "Bound of 0.08")


class NotJudgedError(Exception):
    """A case has no answer, or no scores."""


@dataclass(frozen=True)
class Judged:
    case: str
    key: str
    """Equal for two requests with the same model, prompt and media."""
    ratio: float
    is_touched: bool
    """Whether the planted fault had anything to act on."""
    failed_checks: tuple[str, ...]


@dataclass(frozen=True)
class Outcome:
    verdict: str
    stage: str | None
    """Of the finding that the reports lead with."""
    causes: tuple[str, ...]
    modules: tuple[str, ...]
    settings: tuple[str, ...]
    diagnosis_seconds: float
    requests: tuple[Judged, ...]
    is_out_of_time: bool
    """Whether the default budget of the diagnosis ran out before it had taken every step."""

    @property
    def touched(self) -> set[str]:
        return {request.case for request in self.requests if request.is_touched}

    def failing(self, check: str) -> set[str]:
        return {request.case for request in self.requests if check in request.failed_checks}

    @property
    def median_ratio(self) -> float:
        return float(np.median([request.ratio for request in self.requests]))

    @property
    def largest_ratio(self) -> float:
        return max(request.ratio for request in self.requests)


def outcome_of(path: Path) -> Outcome:
    recording = Recording.open(path)
    results = assess(recording, recording.header.config.policy)
    diagnosed = [finding.example for finding in results.findings]
    return Outcome(
        verdict=results.verdict,
        stage=next((finding.stage for finding in results.findings), None),
        causes=tuple(dict.fromkeys(finding.cause for finding in results.findings if finding.cause)),
        modules=tuple(sorted({case.module for case in diagnosed if case.module})),
        settings=tuple(sorted({case.setting for case in diagnosed if case.setting})),
        diagnosis_seconds=round(results.seconds.get("diagnosis", 0), 1),
        requests=tuple(_requests(recording, path)),
        is_out_of_time=any(each.is_out_of_time for each in recording.of_type(Diagnosed)),
    )


def _requests(recording: Recording, path: Path) -> Iterator[Judged]:
    (subject,) = subjects(recording, Policy())
    for case_id in recording.header.planned:
        case = recording.case(case_id)
        judged = case and judgements(case, recording.entries_of(case_id), subject, 0)
        if not case or not judged:
            raise NotJudgedError(f"{case_id} could not be judged. Delete {path}, and repeat")
        for request, judgement in zip(case.requests, judged, strict=True):
            yield Judged(
                case=case_id,
                key=digest([subject.config.model, request.messages, request.content().assets])[:12],
                ratio=round(float(judgement.ratio), 4),
                is_touched=not judgement.answer.statistics.get("untouched"),
                failed_checks=_failed_checks(judgement),
            )


def _failed_checks(judgement: Judgement) -> tuple[str, ...]:
    top_5 = agreement.top_k_flaws(judgement.answer, judgement.scores, False, 5)
    failed = judgement.flaws, _other_text(judgement), any(top_5), _over_bound(judgement)
    return tuple(check for check, flag in zip(CHECKS, failed, strict=True) if flag)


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
