"""Judges one case on one target: applies known failures to each attempt, and takes the worst."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mm_conformance.cases.model import Case, Request
from mm_conformance.judge.attempt import judge_attempts
from mm_conformance.judge.conclusion import with_inexcusable
from mm_conformance.judge.excuses import Diagnoses, excused, unless_expected_to_fail
from mm_conformance.judge.subject import Subject
from mm_conformance.protocol.codec import digest
from mm_conformance.recording.entries import Answered, CaseEntry
from mm_conformance.results.case import CaseResult
from mm_conformance.results.checks import least_reassuring
from mm_conformance.results.statuses import rank

_DIGITS, _PROMPT_END = 16, 200


def judge_case(
    case: Case, entries: Sequence[CaseEntry], subject: Subject, diagnoses: Diagnoses | None = None
) -> CaseResult:
    """Return the result of the case's worst attempt, so that no retry can hide a failure.

    Known failures are applied to each attempt first. `diagnoses` is for those that name a stage or
    a cause. A case that passes in spite of a known failure becomes `xpass`.
    """
    attempts = [
        with_inexcusable(excused(each.result, case, subject, diagnoses), each.inexcusable)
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
    result = with_its_origin(replace(result, answers=_digest_of(answered)), case)
    is_free = any(each.is_random and each.seed is None for each in case.samplings)
    if len(answered) > 1 and result.status != "skip" and not is_free:
        same = all(_same_answers(answered[0], other) for other in answered[1:])
        result = replace(result, deterministic=same)
    return with_its_prompt(unless_expected_to_fail(result, subject), case)


def with_its_origin(result: CaseResult, case: Case) -> CaseResult:
    """Add the case's digest to its result, and to a red result's reason any line that it is on."""
    result = replace(result, digest=case.digest()[:_DIGITS])
    if case.line and result.finished and result.status in ("fail", "error"):
        return replace(result, reason=f"{case.file}: line {case.line}: {result.reason}")
    return result


def with_its_prompt(result: CaseResult, case: Case) -> CaseResult:
    """Add the text of the request to a result that neither passes nor is skipped."""
    if result.status in ("pass", "skip") or not case.requests:
        return result
    prompt = _prompt(case.requests[result.request])
    if len(case.requests) > 1 and not result.flaw and not result.request:
        prompt = f"(the first of {len(case.requests)} requests) {prompt}"
    return replace(result, prompt=prompt)


def _worst_of(attempts: Sequence[CaseResult]) -> CaseResult:
    """Return the worst attempt, completed with the checks, timing and crashes of the others.

    If only the engine's first answer after loading fails, the reason says so.
    """
    result = min(attempts, key=lambda each: rank(each.status))
    result = replace(
        result,
        checks=least_reassuring(check for each in attempts for check in each.checks),
        finished=all(each.finished for each in attempts),
        sampler=next((each.sampler for each in attempts if each.sampler), None),
        timing=result.timing or next((each.timing for each in attempts if each.timing), None),
    )
    later = {each.status for each in attempts if not each.is_first}
    # A random answer may miss a sampler's fault by chance, so a later pass shows nothing.
    if result.status == "fail" and result.is_first and later == {"pass"} and not result.mistake:
        reason = f"in the first answer after loading, {result.reason}. Asked again, it conforms"
        return replace(result, reason=reason, trouble="the first answer after loading is wrong")
    for other in attempts:
        if other.target_failed and not result.target_failed:
            when = "Then" if other.attempt == result.attempt else f"In attempt {other.attempt + 1},"
            reason = f"{result.reason.rstrip('.')}. {when} {other.reason}"
            result = replace(result, log_tail=other.log_tail, withheld=other.withheld)
            return replace(result, reason=reason, failed_later=True)
    return result


def _prompt(request: Request) -> str:
    """Spell out a request for a report. A long request keeps only its two ends."""

    def spelt(part: str | int) -> str:
        return part if isinstance(part, str) else f"[{request.assets[part].name}]"

    turns = [(m.role, " ".join(map(spelt, m.parts))) for m in request.messages]
    text = " ".join(f"{role}: {words}" if len(turns) > 1 else words for role, words in turns)
    return text if len(text) <= 2 * _PROMPT_END else f"{text[:_PROMPT_END]} … {text[-_PROMPT_END:]}"


def _digest_of(attempts: Sequence[Answered]) -> str | None:
    """Hash the prompt ids, tokens, logprobs and endings of these attempts' answers.

    Neither the order of the attempts nor a repeat of the same answers changes the hash. Return None
    if there is no attempt.
    """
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
