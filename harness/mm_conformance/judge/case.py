"""One case on one target."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from mm_conformance.cases.model import Case, Request
from mm_conformance.cases.suite import all_tags
from mm_conformance.codec import digest
from mm_conformance.config import SELF_REFERENCE, Target
from mm_conformance.judge import agreement, noise, structure
from mm_conformance.judge.budgets import over_budget, timing_of
from mm_conformance.judge.excuses import Diagnose, excused, unless_expected_to_fail
from mm_conformance.judge.parity import sums_of
from mm_conformance.judge.request import (
    Judgement,
    depends_on_media,
    divergence,
    figure_of,
    is_swamped,
    judge_request,
)
from mm_conformance.judge.subject import Subject
from mm_conformance.judge.verdicts import CaseResult, Flaw, Noise
from mm_conformance.policy import WEAKNESSES, Policy
from mm_conformance.protocol.engine import FEWEST_LOGPROBS
from mm_conformance.protocol.reference import ModelFacts
from mm_conformance.recording.entries import Answered, CaseEntry, Failure, Rescored

E = TypeVar("E", Answered, Rescored, Failure)

_DIGITS, _PROMPT_END = 16, 200
_WORST_FIRST = ("fail", "error", "xfail", "pass", "skip")
_SWAMPED = (
    "the twin, with another correct resampler or resizer, is as far off as the target. Give this "
    "model media at its own rate and size, or leave the case out."
)
_VERBS = {"refusal": "refused it", "input": "cannot take it", "timeout": "hung"}


def skip_reason(case: Case, target: Target, facts: ModelFacts | None) -> str | None:
    for modality in sorted(case.modalities) or ["text"]:
        if modality in target.lacks:
            return f"the target is declared to lack {modality}"
        if facts and modality not in facts.modalities:
            return (
                f"the model takes no {'request without media' if modality == 'text' else modality}"
            )
    return case.unfit or None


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
    result = replace(result, digest=case.digest()[:_DIGITS], answers=_digest_of(answered))
    if case.line and result.finished and result.status in ("fail", "error"):
        result = replace(result, reason=f"line {case.line}: {result.reason}")
    if len(answered) > 1 and result.status != "skip":
        same = all(_same_answers(answered[0], other) for other in answered[1:])
        result = replace(result, deterministic=same)
    result = unless_expected_to_fail(result, subject)
    if result.status in ("pass", "skip") or not case.requests:
        return result
    is_unknown = len(case.requests) > 1 and not result.flaw
    which = f"(the first of {len(case.requests)} requests) " * is_unknown
    return replace(result, prompt=which + _prompt(case.requests[result.request]))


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
    if answered and len(case.requests) > 1 and not case.sequential:
        told = [answer.batched for answer in answered.answers if answer.batched is not None]
        timed = replace(timed, batched=any(told) if told else None)
    if answered and (told := [a.preempted for a in answered.answers if a.preempted is not None]):
        timed = replace(timed, preempted=any(told))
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
    trouble = "the recorded answer is not scored yet" if answered else ""
    return replace(
        blank, reason="not scored" if answered else "not run", trouble=trouble, finished=False
    )


def _after_failure(blank: CaseResult, failure: Failure) -> CaseResult:
    trouble = f"the {failure.side} {_VERBS.get(failure.kind, 'crashed')}"
    return replace(
        blank,
        reason=f"{trouble}: {failure.message}",
        trouble=trouble.removesuffix(" it") + " a request" * trouble.endswith(" it"),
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
                f"the model takes audio but no video, and {asset.name} has both. Give the asset "
                '"track": "audio" to test its audio, or "track": "video" to skip it here.'
            )
            return replace(blank, reason=reason, bad_input=True)
    return replace(blank, status="skip", reason=reason)


def _against_reference(
    result: CaseResult, case: Case, judged: list[Judgement], subject: Subject
) -> CaseResult:
    standard = subject.standard(case)
    failing = [n for n, each in enumerate(judged) if each.flaws and not is_swamped(each, standard)]
    index = next(iter(failing), 0)
    dependence = {depends_on_media(judgement, standard) for judgement in judged} - {None}
    figures = filter(None, (figure_of(judgement, standard) for judgement in judged))
    result = replace(
        result,
        figure=max(figures, key=lambda each: each.ratio / each.limit, default=None),
        sums=tuple(sums_of(j.answer, j.scores) for j in judged if not j.broken_reference),
        request=index,
        failing_requests=tuple(failing),
        text=judged[index].scores.text,
        reference_text=judged[index].scores.reference_text,
        depends_on_media=any(dependence) if dependence else None,
        noise=tuple(
            Noise(judgement.error, judgement.floor, len(judgement.steps), _source(request))
            for request, judgement in zip(case.requests, judged, strict=True)
            if judgement.answer.top_k >= FEWEST_LOGPROBS
            and np.isfinite(judgement.error)
            and standard.policy.check == "noise"
        ),
        weaknesses=tuple(sorted({name for each in judged for name in each.weaknesses})),
        spiked_requests=sum("all-spikes" in each.weaknesses for each in judged),
    )
    if all(routers := [judgement.scores.routers for judgement in judged]):
        is_replayed = all(each and each.is_replayed for each in routers)
        is_told = any(judgement.answer.routing is not None for judgement in judged)
        result = replace(
            result,
            routing="replayed" if is_replayed else "black-box",
            has_unfit_routing=is_told and not is_replayed,
        )
    if failing:
        result = replace(result, divergence=divergence(judged[index], index))
        return _failed(result, case, judged[index].flaws[0])
    if swamped := [n for n, judgement in enumerate(judged) if judgement.flaws]:
        result = replace(result, request=swamped[0], flaw=judged[swamped[0]].flaws[0], figure=None)
        return replace(result, reason=_SWAMPED, trouble="the twin is as far off as the target")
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
    if any(answer.top_k < FEWEST_LOGPROBS for answer in answered.answers + answered.on_raw_media):
        result = replace(result, weaknesses=("tokens-only",))
    return _unless_slow_or_weak(result, subject.policy)


def _failed(result: CaseResult, case: Case, flaw: Flaw) -> CaseResult:
    place = f"request {result.request + 1} of {len(case.requests)}: " * (len(case.requests) > 1)
    return replace(result, status="fail", flaw=flaw, figure=flaw.figure, reason=place + flaw.text)


def _unless_slow_or_weak(result: CaseResult, policy: Policy) -> CaseResult:
    assert result.timing is not None
    for text in over_budget(result.timing, policy):
        return replace(
            result,
            status="fail",
            flaw=Flaw("budget", text),
            figure=None,
            reason=text,
            trouble="the target is too slow",
        )
    if policy.max_first_token and result.timing.first_token_seconds is None:
        return replace(
            result, reason="the engine gives no true time for its first token. Drop that budget."
        )
    for name in result.weaknesses:
        # A healthy engine has a few such answers, so `whole.py` weighs them against all.
        if name not in (*policy.accept, "all-spikes"):
            return replace(
                result, reason=weak_evidence(name), trouble=f"the evidence is weak ({name})"
            )
    return replace(result, status="pass")


def weak_evidence(name: str) -> str:
    return f"weak evidence: {WEAKNESSES[name]}. If that is enough for you, pass --accept {name}."


def _prompt(request: Request) -> str:
    """A long one keeps its two ends."""

    def spelt(part: str | int) -> str:
        return part if isinstance(part, str) else f"[{request.assets[part].name}]"

    turns = ((m.role, " ".join(map(spelt, m.parts))) for m in request.messages)
    text = " ".join(f"{role}: " * (len(request.messages) > 1) + words for role, words in turns)
    return text if len(text) <= 2 * _PROMPT_END else f"{text[:_PROMPT_END]} … {text[-_PROMPT_END:]}"


def _source(request: Request) -> str:
    media = " ".join(f"{a.modality}:{a.sha256[:12]}" for a in request.assets)
    return (
        f"{media} {request.resize_factor}"
        if media
        else f"text:{[(m.role, m.parts) for m in request.messages]}"
    )


def _digest_of(attempts: Sequence[Answered]) -> str | None:
    each = {
        digest(
            [
                (a.tokens, a.stop, a.prompt_ids, a.top_ids, a.top_logprobs + 0.0)
                for a in attempt.answers
            ]
        )
        for attempt in attempts
    }
    return digest(sorted(each))[:_DIGITS] if each else None


def _same_answers(first: Answered, second: Answered) -> bool:
    return all(
        one.tokens == other.tokens and np.array_equal(one.top_logprobs, other.top_logprobs, True)
        for one, other in zip(first.answers, second.answers, strict=False)
    )
