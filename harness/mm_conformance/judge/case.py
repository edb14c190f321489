"""One case on one target."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from mm_conformance.cases.model import Case, Request
from mm_conformance.cases.suite import all_tags, matches
from mm_conformance.config import SELF_REFERENCE, Config, Target
from mm_conformance.engines.device_names import same_device
from mm_conformance.engines.protocol import EngineInfo
from mm_conformance.engines.scoring import ModelFacts
from mm_conformance.judge import agreement, noise, structure
from mm_conformance.judge.request import (
    Judgement,
    Standard,
    depends_on_media,
    divergence,
    judge_request,
)
from mm_conformance.judge.verdicts import CaseResult, Flaw, Noise, Timing
from mm_conformance.policy import WEAKNESSES, KnownFailure, Policy
from mm_conformance.precision import Precision, parse_precision
from mm_conformance.recording.entries import Answered, CaseEntry, Failure, Rescored

E = TypeVar("E", Answered, Rescored, Failure)


@dataclass(frozen=True)
class Subject:
    """A target, and what the run has learnt about it and about the model."""

    config: Config
    policy: Policy
    target: Target
    info: EngineInfo | None
    facts: ModelFacts | None

    @property
    def precision(self) -> Precision:
        return parse_precision(self.target.dtype, self.target.declare)

    def standard(self, case: Case) -> Standard:
        assert self.facts is not None
        policy = replace(
            self.policy,
            check=case.check or self.policy.check,
            top_k=case.top_k or self.policy.top_k,
            tolerance=self.policy.tolerance * (case.tolerance or 1),
        )
        return Standard(self.facts, self.precision, policy)

    def applies(self, known: KnownFailure) -> bool:
        device = self.info.device if self.info else self.target.device or ""
        return known.engine in (None, self.target.engine_name, self.target.label) and (
            known.device is None or same_device(known.device, device)
        )


def skip_reason(case: Case, target: Target, facts: ModelFacts | None) -> str | None:
    for modality in sorted(case.modalities) or ["text"]:
        if modality in target.lacks:
            return f"the target is declared to lack {modality}"
        if facts and modality not in facts.modalities:
            return (
                f"the model takes no {'request without media' if modality == 'text' else modality}"
            )
    return None


def latest(entries: Sequence[CaseEntry], kind: type[E], target: str, attempt: int) -> E | None:
    found = (e for e in reversed(entries) if isinstance(e, kind))
    return next((e for e in found if (e.target, e.attempt) == (target, attempt)), None)


def judgements(
    case: Case, entries: Sequence[CaseEntry], subject: Subject, attempt: int
) -> list[Judgement] | None:
    """Of each request, or None if the recording lacks a part of the attempt."""
    answered = latest(entries, Answered, subject.target.label, attempt)
    rescored = latest(entries, Rescored, subject.target.label, attempt)
    if not answered or not rescored or not subject.facts:
        return None
    if not len(case.requests) == len(answered.answers) == len(rescored.readings):
        return None
    rows = list(zip(case.requests, answered.answers, rescored.readings, strict=True))
    if not all(readings and all(s.fits(answer) for s in readings) for _, answer, readings in rows):
        return None
    standard = subject.standard(case)
    return [
        judge_request(answer, readings, request.max_tokens, request.ignore_eos, standard)
        for request, answer, readings in rows
    ]


def judge_case(case: Case, entries: Sequence[CaseEntry], subject: Subject) -> CaseResult:
    """The worst attempt counts, so that no retry turns red into green."""
    label = subject.target.label
    blank = CaseResult(case.id, label, "error", file=case.file, tags=tuple(all_tags(case)))
    if reason := skip_reason(case, subject.target, subject.facts):
        return replace(blank, status="skip", reason=reason)
    attempts = [
        _judge_attempt(replace(blank, attempt=attempt), case, entries, subject)
        for attempt in range(max(1, subject.config.repeat))
    ]
    result = min(attempts, key=lambda each: ("fail", "error", "pass").index(each.status))
    result = replace(result, finished=all(each.finished for each in attempts))
    answered = [e for e in entries if isinstance(e, Answered) and e.target == label]
    if len(answered) > 1:
        same = all(_same_answers(answered[0], other) for other in answered[1:])
        result = replace(result, deterministic=same)
    known = (k for k in subject.policy.known_failures if matches(case.id, k.case))
    if (excuse := next(filter(subject.applies, known), None)) and result.status != "error":
        if result.status == "fail":
            return replace(result, status="xfail", reason=f"{excuse.reason}: {result.reason}")
        reason = f"it passes, but is a known failure ({excuse.reason}). Remove that entry."
        return replace(result, status="xpass", reason=reason)
    return result


def _judge_attempt(
    blank: CaseResult, case: Case, entries: Sequence[CaseEntry], subject: Subject
) -> CaseResult:
    answered = latest(entries, Answered, blank.target, blank.attempt)
    if answered and subject.config.reference == SELF_REFERENCE:
        return _against_itself(replace(blank, timing=_timing(answered)), case, answered, subject)
    judged = judgements(case, entries, subject, blank.attempt)
    if answered and judged:
        return _against_reference(replace(blank, timing=_timing(answered)), case, judged, subject)
    if failure := latest(entries, Failure, blank.target, blank.attempt):
        verb = {"refusal": "refused it", "input": "cannot take it", "timeout": "hung"}
        reason = f"the {failure.side} {verb.get(failure.kind, 'crashed')}: {failure.message}"
        bad_input = failure.kind == "input"
        return replace(blank, reason=reason, log_tail=failure.log_tail, bad_input=bad_input)
    return replace(blank, reason="not scored" if answered else "not run", finished=False)


def _against_reference(
    result: CaseResult, case: Case, judged: list[Judgement], subject: Subject
) -> CaseResult:
    standard = subject.standard(case)
    index = next((n for n, judgement in enumerate(judged) if judgement.flaws), 0)
    dependence = {depends_on_media(judgement, standard) for judgement in judged} - {None}
    result = replace(
        result,
        request=index,
        text=judged[index].scores.text,
        reference_text=judged[index].scores.reference_text,
        depends_on_media=any(dependence) if dependence else None,
        noise=tuple(
            Noise(judgement.error, judgement.floor, len(judgement.steps), _source(request))
            for request, judgement in zip(case.requests, judged, strict=True)
            if judgement.answer.top_k >= noise.FEWEST_LOGPROBS
            and np.isfinite(judgement.error)
            and standard.policy.check == "noise"
        ),
        weaknesses=tuple(sorted({name for each in judged for name in each.weaknesses})),
    )
    if judged[index].flaws:
        result = replace(result, divergence=divergence(judged[index], index))
        return _failed(result, case, judged[index].flaws[0])
    if any(judgement.broken_reference for judgement in judged):
        return replace(result, reason="the reference's own logprobs are not finite")
    return _unless_slow_or_weak(result, subject.policy)


def _against_itself(
    result: CaseResult, case: Case, answered: Answered, subject: Subject
) -> CaseResult:
    if not len(case.requests) == len(answered.answers) == len(answered.on_raw_media):
        reason = 'it sends no embeddings, so --reference self has nothing to compare. Add "send".'
        return replace(result, reason=reason, bad_input=True)
    k = case.top_k or subject.policy.top_k
    bound = noise.floor_bound(subject.precision) * subject.policy.tolerance * (case.tolerance or 1)
    rows = zip(case.requests, answered.answers, answered.on_raw_media, strict=True)
    for index, (request, answer, raw) in enumerate(rows):
        for flaw in (
            *structure.logprob_flaws(answer, None),
            *structure.ending_flaws(answer, request.max_tokens, request.ignore_eos, ()),
            *agreement.self_flaws(answer, raw, k, bound),
        ):
            return _failed(replace(result, request=index), case, flaw)
    if any(answer.top_k < noise.FEWEST_LOGPROBS for answer in answered.answers):
        result = replace(result, weaknesses=("tokens-only",))
    return _unless_slow_or_weak(result, subject.policy)


def _failed(result: CaseResult, case: Case, flaw: Flaw) -> CaseResult:
    place = f"request {result.request + 1} of {len(case.requests)}: " * (len(case.requests) > 1)
    return replace(result, status="fail", flaw=flaw, reason=place + flaw.text)


def _unless_slow_or_weak(result: CaseResult, policy: Policy) -> CaseResult:
    assert result.timing is not None
    for text in _over_budget(result.timing, policy):
        return replace(result, status="fail", flaw=Flaw("budget", text), reason=text)
    if policy.max_first_token and result.timing.first_token_seconds is None:
        return replace(result, reason="the engine does not time its first token. Drop that budget.")
    for name in result.weaknesses:
        if name not in policy.accept:
            return replace(result, reason=weak_evidence(name))
    return replace(result, status="pass")


def weak_evidence(name: str) -> str:
    return f"weak evidence: {WEAKNESSES[name]}. If that is enough for you, pass --accept {name}."


def _over_budget(timing: Timing, policy: Policy) -> Iterator[str]:
    if policy.max_latency and timing.seconds > policy.max_latency:
        yield f"it took {timing.seconds:.3g} s, over the budget of {policy.max_latency:g} s"
    first, speed = timing.first_token_seconds, timing.tokens_per_second
    if policy.max_first_token and first and first > policy.max_first_token:
        yield f"its first token took {first:.3g} s, over the budget of {policy.max_first_token:g} s"
    if policy.min_tokens_per_second and speed and speed < policy.min_tokens_per_second:
        yield f"it gave {speed:.3g} tokens a second, under {policy.min_tokens_per_second:g}"


def _timing(answered: Answered) -> Timing:
    firsts = [a.first_token_seconds for a in answered.answers if a.first_token_seconds]
    tokens = sum(len(answer.tokens) for answer in answered.answers)
    speed = tokens / answered.seconds if answered.seconds > 0 else None
    return Timing(answered.seconds, max(firsts, default=None), speed)


def _source(request: Request) -> str:
    media = " ".join(f"{a.modality}:{a.sha256[:12]}" for a in request.assets)
    return f"{media} {request.resize_factor}" if media else f"text:{request.messages}"


def _same_answers(first: Answered, second: Answered) -> bool:
    return all(
        one.tokens == other.tokens and np.array_equal(one.top_logprobs, other.top_logprobs, True)
        for one, other in zip(first.answers, second.answers, strict=False)
    )
