"""The request that stands for a failing case."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mm_conformance.cases.model import Case, Request
from mm_conformance.judge.case import Subject, judgements
from mm_conformance.judge.request import Judgement, Standard, judge_request
from mm_conformance.judge.verdicts import CaseResult
from mm_conformance.recording.entries import CaseEntry, Probe, Scores


@dataclass(frozen=True)
class Failing:
    case: Case
    index: int
    judgement: Judgement
    standard: Standard

    @property
    def request(self) -> Request:
        return self.case.requests[self.index]

    @property
    def kind(self) -> str:
        return "+".join(sorted({asset.modality for asset in self.request.assets})) or "text"

    @property
    def group(self) -> str:
        """Cases of one group share the probes of the target."""
        return f"{self.kind} batch" if self.case.is_batch else self.kind

    def against(self, scores: Scores) -> Judgement:
        answer, request = self.judgement.answer, self.request
        return judge_request(
            answer, [scores], request.max_tokens, request.ignore_eos, self.standard
        )

    def judge_probe(self, probe: Probe) -> list[Judgement]:
        return [
            judge_request(answer, [scores], len(answer.tokens), True, self.standard)
            for answer, scores in zip(probe.answers, probe.scores, strict=False)
            if scores.fits(answer)
        ]


def failing_request(
    result: CaseResult, case: Case, entries: Sequence[CaseEntry], subject: Subject
) -> Failing | None:
    """None if the noise check finds nothing, as when a stricter check has failed on rounding."""
    subject = replace(subject, policy=replace(subject.policy, check="noise"))
    case = replace(case, check=None)
    judged = judgements(case, entries, subject, result.attempt)
    if not judged or not judged[result.request].flaws:
        return None
    return Failing(case, result.request, judged[result.request], subject.standard(case))
