"""One case on one target."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from mm_conformance.cases.model import Case, Request
from mm_conformance.cases.suite import all_tags
from mm_conformance.config import SELF_REFERENCE, Target
from mm_conformance.judge import agreement, noise, structure
from mm_conformance.judge.budgets import over_budget, timing_of
from mm_conformance.judge.excuses import Diagnose, excused, unless_expected_to_fail
from mm_conformance.judge.request import Judgement, depends_on_media, divergence, judge_request
from mm_conformance.judge.subject import Subject
from mm_conformance.judge.verdicts import CaseResult, Flaw, Noise
from mm_conformance.policy import WEAKNESSES, Policy
from mm_conformance.protocol.reference import ModelFacts
from mm_conformance.recording.entries import Answered, CaseEntry, Failure, Rescored

E = TypeVar("E", Answered, Rescored, Failure)

_WORST_FIRST = ("fail", "error", "xfail", "pass", "skip")
_VERBS = {"refusal": "refused it", "input": "cannot take it", "timeout": "hung"}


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


def failure_of(
    side: str, entries: Sequence[CaseEntry], target: str, attempt: int
) -> Failure | None:
    of_side = [entry for entry in entries if isinstance(entry, Failure) and entry.side == side]
    return latest(of_side, Failure, target, attempt)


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


def judge_case(
    case: Case,
    entries: Sequence[CaseEntry],
    subject: Subject,
    diagnose: Diagnose = lambda result: result,
) -> CaseResult:
    """The worst attempt counts, so that no retry turns red into green."""
    attempts = [excused(each, subject, diagnose) for each in judge_attempts(case, entries, subject)]
    result = min(attempts, key=lambda each: _WORST_FIRST.index(each.status))
    result = replace(result, finished=all(each.finished for each in attempts))
    for other in attempts:
        if other.target_failed and not result.target_failed:
            reason = f"{result.reason.rstrip('.')}. In attempt {other.attempt + 1}, {other.reason}"
            result = replace(result, reason=reason, log_tail=other.log_tail)
            break
    answered = [e for e in entries if isinstance(e, Answered) and e.target == result.target]
    if len(answered) > 1 and result.status != "skip":
        same = all(_same_answers(answered[0], other) for other in answered[1:])
        result = replace(result, deterministic=same)
    return unless_expected_to_fail(result, subject)


def judge_attempts(case: Case, entries: Sequence[CaseEntry], subject: Subject) -> list[CaseResult]:
    """With nothing excused."""
    label = subject.target.label
    blank = CaseResult(case.id, label, "error", file=case.file, tags=tuple(all_tags(case)))
    return [
        _judge_attempt(replace(blank, attempt=attempt), case, entries, subject)
        for attempt in range(max(1, subject.config.repeat))
    ]


def _judge_attempt(
    blank: CaseResult, case: Case, entries: Sequence[CaseEntry], subject: Subject
) -> CaseResult:
    failure = failure_of("target", entries, blank.target, blank.attempt)
    if reason := skip_reason(case, subject.target, subject.facts):
        return _skipped(blank, reason, case, failure, subject)
    answered = latest(entries, Answered, blank.target, blank.attempt)
    timed = replace(blank, timing=timing_of(answered)) if answered else blank
    if answered and subject.config.reference == SELF_REFERENCE:
        return _against_itself(timed, case, answered, subject)
    if judged := judgements(case, entries, subject, blank.attempt):
        return _against_reference(timed, case, judged, subject)
    if references := failure_of("reference", entries, blank.target, blank.attempt):
        result = _after_failure(blank, references)
        if failure and failure.kind in ("crash", "timeout"):
            reason = (
                f"{result.reason.rstrip('.')}. Before that, {_after_failure(blank, failure).reason}"
            )
            return replace(result, reason=reason, log_tail=failure.log_tail)
        return result
    if failure:
        return _after_failure(blank, failure)
    return replace(blank, reason="not scored" if answered else "not run", finished=False)


def _after_failure(blank: CaseResult, failure: Failure) -> CaseResult:
    return replace(
        blank,
        reason=f"the {failure.side} {_VERBS.get(failure.kind, 'crashed')}: {failure.message}",
        log_tail=failure.log_tail,
        bad_input=failure.kind == "input",
        target_failed=failure.side == "target",
    )


def _skipped(
    blank: CaseResult, reason: str, case: Case, failure: Failure | None, subject: Subject
) -> CaseResult:
    """A skip hides no crash, and no speech that was taken for a video."""
    if failure and failure.kind in ("crash", "timeout"):
        crashed = _after_failure(blank, failure)
        hint = f"Since {reason}, it should refuse; --lacks keeps such cases from it."
        return replace(crashed, reason=f"{crashed.reason.rstrip('.')}. {hint}")
    heard = subject.facts.modalities if subject.facts else ()
    if "audio" in heard and "video" not in (*heard, *subject.target.lacks):
        for asset in (asset for asset in case.assets if asset.unheard_sound):
            reason = (
                f"the model takes sound but no video, and {asset.name} has both. Give the asset "
                '"track": "audio" to test its sound, or "track": "video" to skip it here.'
            )
            return replace(blank, reason=reason, bad_input=True)
    return replace(blank, status="skip", reason=reason)


def _against_reference(
    result: CaseResult, case: Case, judged: list[Judgement], subject: Subject
) -> CaseResult:
    standard = subject.standard(case)
    index = next((n for n, judgement in enumerate(judged) if judgement.flaws), 0)
    dependence = {depends_on_media(judgement, standard) for judgement in judged} - {None}
    result = replace(
        result,
        request=index,
        failing_requests=tuple(n for n, judgement in enumerate(judged) if judgement.flaws),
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
    if all(routers := [judgement.scores.routers for judgement in judged]):
        is_replayed = all(each and each.is_replayed for each in routers)
        result = replace(result, routing="replayed" if is_replayed else "black-box")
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
            *structure.answer_flaws(answer, request.max_tokens, request.ignore_eos, None),
            *structure.answer_flaws(raw, request.max_tokens, request.ignore_eos, None),
            *agreement.self_flaws(answer, raw, k, bound),
        ):
            return _failed(replace(result, request=index), case, flaw)
    if any(
        answer.top_k < noise.FEWEST_LOGPROBS for answer in answered.answers + answered.on_raw_media
    ):
        result = replace(result, weaknesses=("tokens-only",))
    return _unless_slow_or_weak(result, subject.policy)


def _failed(result: CaseResult, case: Case, flaw: Flaw) -> CaseResult:
    place = f"request {result.request + 1} of {len(case.requests)}: " * (len(case.requests) > 1)
    return replace(result, status="fail", flaw=flaw, reason=place + flaw.text)


def _unless_slow_or_weak(result: CaseResult, policy: Policy) -> CaseResult:
    assert result.timing is not None
    for text in over_budget(result.timing, policy):
        return replace(result, status="fail", flaw=Flaw("budget", text), reason=text)
    if policy.max_first_token and result.timing.first_token_seconds is None:
        return replace(
            result, reason="the engine gives no true time for its first token. Drop that budget."
        )
    for name in result.weaknesses:
        if name not in policy.accept:
            return replace(result, reason=weak_evidence(name))
    return replace(result, status="pass")


def weak_evidence(name: str) -> str:
    return f"weak evidence: {WEAKNESSES[name]}. If that is enough for you, pass --accept {name}."


def _source(request: Request) -> str:
    media = " ".join(f"{a.modality}:{a.sha256[:12]}" for a in request.assets)
    return f"{media} {request.resize_factor}" if media else f"text:{request.messages}"


def _same_answers(first: Answered, second: Answered) -> bool:
    return all(
        one.tokens == other.tokens and np.array_equal(one.top_logprobs, other.top_logprobs, True)
        for one, other in zip(first.answers, second.answers, strict=False)
    )
