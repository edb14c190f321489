"""One case on one target."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mm_conformance.cases.model import Case, Request
from mm_conformance.cases.suite import all_tags
from mm_conformance.judge import itself
from mm_conformance.judge.attempts import answered_in, attempt_count, failure_of, latest
from mm_conformance.judge.budgets import held_to_budget, timing_of
from mm_conformance.judge.excuses import Diagnose, excused, unless_expected_to_fail
from mm_conformance.judge.parity import sums_of
from mm_conformance.judge.privacy import is_private, shown_log, told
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
from mm_conformance.protocol.codec import digest
from mm_conformance.protocol.engine import FEWEST_LOGPROBS
from mm_conformance.protocol.reference import ModelFacts
from mm_conformance.recording.entries import Answered, CaseEntry, Failure, Rescored
from mm_conformance.settings.config import SELF_REFERENCE, Config
from mm_conformance.settings.policy import WEAKNESSES, Policy
from mm_conformance.settings.target import Target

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


def judgements(
    case: Case, entries: Sequence[CaseEntry], subject: Subject, attempt: int
) -> list[Judgement] | None:
    """Judge each answer of an attempt. Return None if the recording lacks a part of it."""
    answered = answered_in(entries, subject.target.label, attempt)
    rescored = latest(entries, Rescored, subject.target.label, attempt)
    if not answered or not rescored or not subject.facts:
        return None
    is_cut_short = failure_of("target", entries, subject.target.label, attempt) is not None
    requests = case.requests[: len(answered.answers) if is_cut_short else None]
    if not len(requests) == len(answered.answers) == len(rescored.readings):
        return None
    rows = list(zip(requests, answered.answers, rescored.readings, strict=True))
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
    attempts = [
        held_to_budget(excused(each, subject, diagnose), subject.policy)
        for each in judge_attempts(case, entries, subject)
    ]
    result = _worst_of(attempts)
    if subject.config.repeat > 1:
        result = replace(result, last_noise=attempts[-1].noise)
    answered = [
        entry
        for entry in entries
        if isinstance(entry, Answered)
        and entry.target == result.target
        and entry.attempt < subject.config.repeat
    ]
    result = replace(result, digest=case.digest()[:_DIGITS], answers=_digest_of(answered))
    if case.line and result.finished and result.status in ("fail", "error"):
        result = replace(result, reason=f"{case.file}: line {case.line}: {result.reason}")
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
    """Judge each attempt, with no excuse and no budget.

    An attempt in which the target answered and then failed has a result for each of the two.
    """
    label = subject.target.label
    blank = CaseResult(
        case.id,
        label,
        "error",
        file=case.file,
        tags=tuple(all_tags(case)),
        line=case.line,
        left_out=case.left_out,
        is_private=is_private(case, subject.config),
    )
    return [
        result
        for attempt in range(attempt_count(entries, label, subject.config.repeat))
        for result in _judge_attempt(replace(blank, attempt=attempt), case, entries, subject)
    ]


def _worst_of(attempts: Sequence[CaseResult]) -> CaseResult:
    result = min(attempts, key=lambda each: _WORST_FIRST.index(each.status))
    result = replace(
        result,
        finished=all(each.finished for each in attempts),
        timing=result.timing or next((each.timing for each in attempts if each.timing), None),
    )
    later = {each.status for each in attempts if not each.is_first}
    if result.status == "fail" and result.is_first and later == {"pass"}:
        reason = f"in the first answer after loading, {result.reason}. Asked again, it conforms"
        return replace(result, reason=reason, trouble="the first answer after loading is wrong")
    for other in attempts:
        if other.target_failed and not result.target_failed:
            when = "Then" if other.attempt == result.attempt else f"In attempt {other.attempt + 1},"
            reason = f"{result.reason.rstrip('.')}. {when} {other.reason}"
            result = replace(result, log_tail=other.log_tail, withheld=other.withheld)
            return replace(result, reason=reason, failed_later=True)
    return result


def _judge_attempt(
    blank: CaseResult, case: Case, entries: Sequence[CaseEntry], subject: Subject
) -> list[CaseResult]:
    failure = failure_of("target", entries, blank.target, blank.attempt)
    answered = answered_in(entries, blank.target, blank.attempt)
    if reason := skip_reason(case, subject.target, subject.facts):
        # No reference can score these answers, but each must still make sense by itself.
        for index, flaw in itself.own_flaws(case, answered) if answered else ():
            if flaw.kind != "stop":
                return [_failed(replace(blank, request=index), case, flaw)]
        return [_skipped(blank, reason, case, failure, subject)]
    judged = _judge_answers(blank, case, answered, entries, subject) if answered else None
    after = [_after_failure(blank, failure, subject.config)] if failure else []
    if judged:
        return [judged, *after]
    if references := failure_of("reference", entries, blank.target, blank.attempt):
        result = _after_failure(blank, references, subject.config)
        if failure and failure.kind in ("crash", "timeout"):
            reason = f"{result.reason.rstrip('.')}. Before that, {after[0].reason}"
            withheld = "\n".join(filter(None, (result.withheld, after[0].withheld)))
            return [replace(result, reason=reason, log_tail=after[0].log_tail, withheld=withheld)]
        return [result]
    if answered:
        trouble = "the recorded answer is not scored yet"
        return [*after, replace(blank, reason="not scored", trouble=trouble, finished=False)]
    return after or [replace(blank, reason="not run", finished=False)]


def _judge_answers(
    blank: CaseResult,
    case: Case,
    answered: Answered,
    entries: Sequence[CaseEntry],
    subject: Subject,
) -> CaseResult | None:
    """Return None if the reference has not scored them."""
    is_whole = not failure_of("target", entries, blank.target, blank.attempt)
    timing = timing_of(answered) if is_whole and not answered.is_first else None
    result = replace(blank, timing=timing, is_first=answered.is_first)
    if case.is_batch:
        said = [answer.batched for answer in answered.answers if answer.batched is not None]
        result = replace(result, batched=any(said) if said else None)
    if said := [a.preempted for a in answered.answers if a.preempted is not None]:
        result = replace(result, preempted=any(said))
    if any(answer.exact_text for answer in answered.answers):
        result = replace(result, is_private=True)
    if subject.config.reference == SELF_REFERENCE:
        return _against_itself(result, case, answered, subject, is_whole=is_whole)
    judged = judgements(case, entries, subject, blank.attempt)
    return _against_reference(result, case, judged, subject) if judged else None


def _after_failure(blank: CaseResult, failure: Failure, config: Config) -> CaseResult:
    trouble = f"the {failure.side} {_VERBS.get(failure.kind, 'crashed')}"
    whole = f"{failure.message}\n{failure.log_tail}".strip()
    return replace(
        blank,
        reason=f"{trouble}: {told(failure.message, config, may_quote=failure.may_quote)}",
        trouble=trouble.removesuffix(" it") + " a request" * trouble.endswith(" it"),
        log_tail=shown_log(failure.log_tail, config),
        withheld=whole if config.is_private else "",
        bad_input=failure.kind == "input",
        target_failed=failure.side == "target",
    )


def _skipped(
    blank: CaseResult, reason: str, case: Case, failure: Failure | None, subject: Subject
) -> CaseResult:
    """A skip hides no crash, and no speech that was taken for a video."""
    if failure and failure.kind in ("crash", "timeout"):
        crashed = _after_failure(blank, failure, subject.config)
        hint = f"Since {reason}, it should refuse; --lacks keeps such cases from it."
        return replace(crashed, reason=f"{crashed.reason.rstrip('.')}. {hint}")
    heard = subject.facts.modalities if subject.facts else ()
    if "audio" in heard and "video" not in (*heard, *subject.target.lacks):
        for asset in (asset for asset in case.assets if asset.unheard_sound):
            reason = (
                f"the model takes audio but no video, and {case.name_of(asset)} has both. Give "
                'the asset "track": "audio" to test its audio, or "track": "video" to skip it here.'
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
        is_private=result.is_private or any(j.scores.exact_text for j in judged),
        depends_on_media=any(dependence) if dependence else None,
        noise=tuple(
            Noise(
                *(judgement.error, judgement.floor, len(judgement.steps), _source(request)),
                prompt=digest(request.messages)[:_DIGITS],
                tolerance=case.tolerance or 1,
                is_resampled=judgement.scores.second_input,
            )
            for request, judgement in zip(case.requests, judged, strict=False)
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
    return _unless_weak(result, subject.policy)


def _against_itself(
    result: CaseResult, case: Case, answered: Answered, subject: Subject, *, is_whole: bool
) -> CaseResult:
    if is_whole and not len(case.requests) == len(answered.answers) == len(answered.on_raw_media):
        reason = 'it sends no embeddings, so --reference self has nothing to compare. Add "send".'
        return replace(result, reason=reason, bad_input=True)
    for index, flaw in itself.flaws_against_itself(case, answered, subject):
        return _failed(replace(result, request=index), case, flaw)
    if any(answer.top_k < FEWEST_LOGPROBS for answer in answered.answers + answered.on_raw_media):
        result = replace(result, weaknesses=("tokens-only",))
    result = replace(result, depends_on_media=itself.depends_on_media(case, answered, subject))
    return _unless_weak(result, subject.policy)


def _failed(result: CaseResult, case: Case, flaw: Flaw) -> CaseResult:
    place = f"request {result.request + 1} of {len(case.requests)}: " * (len(case.requests) > 1)
    text = (flaw.without_quotes if result.is_private else None) or flaw.text
    return replace(result, status="fail", flaw=flaw, figure=flaw.figure, reason=place + text)


def _unless_weak(result: CaseResult, policy: Policy) -> CaseResult:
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
