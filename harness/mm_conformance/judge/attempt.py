"""Judges one attempt at a case on one target, before any known failure excuses it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mm_conformance.cases.model import Case
from mm_conformance.cases.suite import all_tags
from mm_conformance.judge.checks import itself, needs
from mm_conformance.judge.checks.budgets import timing_of
from mm_conformance.judge.checks.check import Checked, Found, not_run, run_checks
from mm_conformance.judge.checks.observed import AnsweredCase
from mm_conformance.judge.checks.table import CASE_CHECKS, REQUEST_CHECKS, SAMPLE_CHECKS
from mm_conformance.judge.conclusion import concluded, failed
from mm_conformance.judge.gathering import gathered
from mm_conformance.judge.privacy import is_private, shown_log, shown_message
from mm_conformance.judge.request import Judgement, judge_request
from mm_conformance.judge.sampling.sample import Sample
from mm_conformance.judge.subject import Subject
from mm_conformance.protocol.engine import EngineInfo
from mm_conformance.protocol.reference import ModelFacts
from mm_conformance.recording.attempts import answered_in, attempt_count, failure_of, latest
from mm_conformance.recording.entries import Answered, CaseEntry, Failure, Rescored
from mm_conformance.results.case import CaseResult
from mm_conformance.results.checks import CheckResult, Flaw
from mm_conformance.settings.config import Config
from mm_conformance.settings.target import Target

# For each kind of failure, two phrases for what the target or the reference did: the first for the
# case's reason, and the second for the run's headline.
_FAILURES = {
    "refusal": ("refused it", "refused a request"),
    "input": ("cannot take it", "cannot take a request"),
    "timeout": ("hung", "hung"),
    "failed": ("answered with an error", "answered with an error"),
    "lost": ("lost it", "lost a request"),
}


@dataclass(frozen=True)
class JudgedAttempt:
    """An attempt's result, with the checks that no known failure can excuse kept separate."""

    result: CaseResult
    inexcusable: tuple[Checked, ...] = ()
    """The checks, such as the budgets, whose findings are added after any excuse."""


def skip_reason(
    case: Case, target: Target, facts: ModelFacts | None, info: EngineInfo | None = None
) -> str | None:
    """Return why the case is skipped on this target, or None if it is not skipped.

    A case is skipped if the target or the model lacks one of its modalities, or if the case is
    marked as unfit. With `skip_if_unsupported`, it is also skipped if the target's sampler lacks
    one of its parameters. `facts` is None while the reference has not yet described the model, and
    `info` while the target has not described itself.
    """
    for modality in sorted(case.modalities) or ["text"]:
        if modality in target.lacks:
            return f"the target is declared to lack {modality}"
        if facts and modality not in facts.modalities:
            return (
                f"the model takes no {'request without media' if modality == 'text' else modality}"
            )
    lacking = lacking_parameter(case, info) if info and case.skip_if_unsupported else None
    return case.unfit or lacking


def lacking_parameter(case: Case, info: EngineInfo) -> str | None:
    """Return why the engine's sampler cannot take one of the case's parameters, or else None."""
    lacks = info.sampler.lacks if info.sampler else {}
    names = (name for sampling in case.samplings for name in sampling.asked if name in lacks)
    return next((f"the target takes no {name}: {lacks[name]}" for name in names), None)


def judgements(
    case: Case, entries: Sequence[CaseEntry], subject: Subject, attempt: int
) -> list[Judgement] | None:
    """Judge each answer of an attempt, or return None if some answers or scores are missing.

    If the target failed partway, the answers that it gave until then are judged.
    """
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


def blank_result(case: Case, subject: Subject) -> CaseResult:
    """Return a result that only identifies the case and the target. Its status is `error`."""
    return CaseResult(
        case.id,
        subject.target.label,
        "error",
        file=case.file,
        tags=tuple(all_tags(case)),
        line=case.line,
        left_out=case.left_out,
        is_private=is_private(case, subject.config),
    )


def judge_attempts(
    case: Case, entries: Sequence[CaseEntry], subject: Subject
) -> list[JudgedAttempt]:
    """Judge each attempt that the case needs, including attempts that have not been made yet.

    If the target gave some answers and then failed, the attempt has two results: one for the
    answers, and one for the failure. The sampled answers of all attempts are also checked together,
    which counts as a part of the last attempt.
    """
    blank = blank_result(case, subject)
    count = attempt_count(entries, subject.target.label, subject.config.repeat)
    sample = Sample(case, subject.chance_for_a_case) if case.samplings else None
    return [
        judged
        for attempt in range(count)
        for judged in _judge_attempt(
            replace(blank, attempt=attempt), case, entries, subject, sample, attempt == count - 1
        )
    ]


def _judge_attempt(
    blank: CaseResult,
    case: Case,
    entries: Sequence[CaseEntry],
    subject: Subject,
    sample: Sample | None,
    is_last: bool,
) -> list[JudgedAttempt]:
    failure = failure_of("target", entries, blank.target, blank.attempt)
    answered = answered_in(entries, blank.target, blank.attempt)
    if reason := skip_reason(case, subject.target, subject.facts, subject.info):
        return [JudgedAttempt(_skipped(blank, reason, case, answered, failure, subject))]
    judged = answered and _judge_answers(blank, case, answered, entries, subject, sample, is_last)
    if judged and not failure:
        return [judged]
    lacks = needs.SCORES if answered and not failure else needs.ANSWER
    blank = replace(blank, checks=_none_run(case, subject, lacks))
    after = [after_failure(blank, failure, subject.config)] if failure else []
    if judged:
        return [judged, *map(JudgedAttempt, after)]
    if references := failure_of("reference", entries, blank.target, blank.attempt):
        result = after_failure(blank, references, subject.config)
        if failure and failure.kind in ("crash", "timeout"):
            reason = f"{result.reason.rstrip('.')}. Before that, {after[0].reason}"
            withheld = "\n".join(filter(None, (result.withheld, after[0].withheld)))
            result = replace(result, reason=reason, log_tail=after[0].log_tail, withheld=withheld)
        return [JudgedAttempt(result)]
    unfinished = replace(blank, finished=False)
    if answered:
        trouble = "the recorded answer is not scored yet"
        after.append(replace(unfinished, reason="not scored", trouble=trouble, awaits="reference"))
    elif not failure:
        after.append(replace(unfinished, reason="not run", awaits="target"))
    return list(map(JudgedAttempt, after))


def _judge_answers(
    blank: CaseResult,
    case: Case,
    answered: Answered,
    entries: Sequence[CaseEntry],
    subject: Subject,
    sample: Sample | None,
    is_last: bool,
) -> JudgedAttempt | None:
    """Run the checks of each request and of the case, and fill the outcome into `blank`.

    `blank` is a result that only identifies the attempt. Sampled answers are added to `sample`,
    which is checked if the attempt `is_last`. Return None if the reference's scores are needed and
    missing.
    """
    is_whole = not failure_of("target", entries, blank.target, blank.attempt)
    timing = timing_of(answered) if is_whole and not answered.is_first else None
    result = _as_answered(replace(blank, timing=timing), case, answered)
    found: list[Found] = []
    if not subject.is_own_reference:
        if not (judged := judgements(case, entries, subject, blank.attempt)):
            return None
        result, found = gathered(result, case, judged, subject.standard(case))
        if sample:
            for index, each in enumerate(judged):
                sample.enter(
                    index, each.answer, each.scores, each.sampled, answered.start, each.reported
                )
            if is_last:
                result, more = with_sample(result, sample, subject)
                found += more

    seen = AnsweredCase(case, answered, subject, is_whole, timing)
    checked = run_checks(CASE_CHECKS, subject, seen)
    if answered.is_first:  # A first answer is never timed, and an extra attempt makes up for that.
        checked = [each for each in checked if each.result.lacks != needs.TIME.id]
    found += (each for check in checked if not check.inexcusable for each in check.found)
    result = replace(result, checks=(*result.checks, *(each.result for each in checked)))
    result = concluded(result, case, found, subject.policy)
    if subject.is_own_reference and result.status != "fail":
        result = replace(result, depends_on_media=itself.depends_on_media(seen))
    return JudgedAttempt(result, tuple(each for each in checked if each.inexcusable))


def with_sample(
    result: CaseResult, sample: Sample, subject: Subject
) -> tuple[CaseResult, list[Found]]:
    """Check a case's sampled answers together. Return the result with that noted, and the flaws."""
    checked = run_checks(SAMPLE_CHECKS, subject.standard(sample.case), sample)
    checks = *result.checks, *(each.result for each in checked)
    found = [each for check in checked for each in check.found]
    flaws = *result.separate_flaws, *(each for each in found if isinstance(each, Flaw))
    return replace(result, checks=checks, sampler=sample.sums, separate_flaws=flaws), found


def _as_answered(result: CaseResult, case: Case, answered: Answered) -> CaseResult:
    """Return the result with what the engine has said about its answers, such as their batching.

    That is reported and never judged. The result also becomes private if an answer holds a secret.
    """
    batched = [a.batched for a in answered.answers if a.batched is not None and case.is_batch]
    preempted = [a.preempted for a in answered.answers if a.preempted is not None]
    return replace(
        result,
        is_first=answered.is_first,
        batched=any(batched) if batched else None,
        preempted=any(preempted) if preempted else None,
        # An answer that holds a secret must be shown no more than a private one.
        is_private=result.is_private or any(answer.exact_text for answer in answered.answers),
    )


def _none_run(case: Case, subject: Subject, lacks: str) -> tuple[CheckResult, ...]:
    of_requests = () if subject.is_own_reference else REQUEST_CHECKS
    return (
        *not_run(of_requests, subject.standard(case), lacks),
        *not_run(SAMPLE_CHECKS, subject.standard(case), lacks),
        *not_run(CASE_CHECKS, subject, lacks),
    )


def after_failure(blank: CaseResult, failure: Failure, config: Config) -> CaseResult:
    """Return the result `blank` with the reason and the log of a crash, hang or refusal added.

    The failure is the target's or the reference's. `blank` already has the status `error`.
    """
    did, in_general = _FAILURES.get(failure.kind, ("crashed", "crashed"))
    message = shown_message(failure.message, config, may_quote=failure.may_quote)
    return replace(
        blank,
        reason=f"the {failure.side} {did}: {message}",
        trouble=f"the {failure.side} {in_general}",
        log_tail=shown_log(failure.log_tail, config),
        withheld=f"{failure.message}\n{failure.log_tail}".strip() if config.is_private else "",
        bad_input=failure.kind == "input",
        target_failed=failure.side == "target",
    )


def _skipped(
    blank: CaseResult,
    reason: str,
    case: Case,
    answered: Answered | None,
    failure: Failure | None,
    subject: Subject,
) -> CaseResult:
    """Return the empty result `blank` as skipped for `reason`, unless a skip would hide something.

    An answer with malformed tokens or logprobs makes the case fail. A crash or a hang of the target
    makes it an error. So does a video with sound, if the model takes audio but no video and the
    asset names no track.
    """
    # No reference can score these answers, but each must still make sense by itself.
    for flaw in itself.shape_flaws(case, answered) if answered else ():
        if flaw.kind != "stop":
            return failed(replace(blank, checks=(CheckResult("shape", "fail"),)), case, flaw)
    if failure and failure.kind in ("crash", "timeout"):
        crashed = after_failure(blank, failure, subject.config)
        hint = f"Since {reason}, it should refuse; --lacks keeps such cases from it."
        return replace(crashed, reason=f"{crashed.reason.rstrip('.')}. {hint}")
    heard = subject.facts.modalities if subject.facts else ()
    takes_only_sound = "audio" in heard and "video" not in (*heard, *subject.target.lacks)
    for asset in case.assets:
        if takes_only_sound and asset.unheard_sound:
            reason = (
                f"the model takes audio but no video, and {case.name_of(asset)} has both. Give "
                'the asset "track": "audio" to test its audio, or "track": "video" to skip it here.'
            )
            return replace(blank, reason=reason, bad_input=True)
    return replace(blank, status="skip", reason=reason)
