"""Decides which known failures (failures that the user expects) apply, and what each excuses."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from mm_conformance.cases.model import Case
from mm_conformance.cases.suite import matches, selects
from mm_conformance.judge.conclusion import failed
from mm_conformance.judge.subject import Subject
from mm_conformance.protocol.device_names import same_device
from mm_conformance.results.case import CaseResult
from mm_conformance.results.checks import Flaw
from mm_conformance.settings.policy import SAMPLER, SERVING, KnownFailure

Diagnoses = Mapping[tuple[str, str, int, int], CaseResult]
"""The diagnosis of each failing request, as a result with stage and cause, by `diagnosis_key`."""
_MAY_BE_THE_MODEL = (
    "Without logprobs, the fault could be in the model instead, so a known failure cannot excuse "
    "this stage."
)
_MAY_HIDE_ITS_END = (
    " If a plugin leaves the end token out of its answers, make it report that token."
)


def diagnosis_key(attempt: CaseResult) -> tuple[str, str, int, int]:
    """Return the key of a result in `Diagnoses`: its case id, target, attempt and request."""
    return attempt.id, attempt.target, attempt.attempt, attempt.request


def applies(known: KnownFailure, subject: Subject) -> bool:
    """Return whether the known failure covers this target's engine, model, device and dtype.

    A known failure of the stage `serving` needs load, so it applies only under `stress`.
    """
    target = subject.target
    device = subject.info.device if subject.info else target.device or ""
    engines = target.engine_name, target.label
    models = subject.config.model, target.model or subject.config.model
    return (
        (known.engine is None or any(_same_name(name, known.engine) for name in engines))
        and (known.model is None or any(_same_name(name, known.model) for name in models))
        and (known.device is None or same_device(known.device, device))
        and known.dtype in (None, target.dtype)
        and (known.stage != SERVING or subject.config.stress)
    )


def entries_for(case_id: str, subject: Subject) -> list[KnownFailure]:
    """Return the known failures that match this case and apply to this target."""
    known = subject.policy.known_failures
    return [e for e in known if selects(e.case, case_id, subject.suite) and applies(e, subject)]


def excuses_a_crash(case_id: str, subject: Subject) -> bool:
    return any(entry.status == "error" for entry in entries_for(case_id, subject))


def awaited_diagnosis(case_id: str, subject: Subject) -> str | None:
    """Return, in words, the stage or cause that a known failure of this case asks for.

    A wrong answer is excused only if its diagnosis shows that stage or cause. The text is empty if
    any wrong answer is excused, and the result is None if no known failure excuses a wrong answer.
    """
    wanted = [e.diagnosis for e in entries_for(case_id, subject) if e.status == "fail"]
    return None if not wanted else "" if "" in wanted else " or ".join(sorted(set(wanted)))


def excused(
    attempt: CaseResult, case: Case, subject: Subject, diagnoses: Diagnoses | None
) -> CaseResult:
    """Return the attempt as `xfail` if known failures cover all that is wrong with it.

    A known failure with the status `error` covers only a crash, hang or refusal of the target.
    Those that name a stage or a cause must match `diagnoses` for every failing request, and also
    the stage of every separate flaw. If the attempt is not covered, its status stays, and the
    reason for a wrong answer says why a known failure of the case does not fit. `diagnoses` is None
    if the diagnosis is still to come.
    """
    # A wrong answer has the status `error` if its twin is as far off. It is excused as a failure.
    status = "fail" if attempt.flaw else attempt.status
    entries = [e for e in entries_for(attempt.id, subject) if e.status == status]
    if status == "error":
        return _as_known(attempt, entries[0]) if entries and attempt.target_failed else attempt
    if broad := next((entry for entry in entries if not entry.diagnosis), None):
        return _as_known(attempt, broad)
    if not entries:
        return _with_near_miss(attempt, subject)
    requests = (replace(attempt, request=n) for n in attempt.failing_requests)
    shown = [(diagnoses or {}).get(diagnosis_key(each), each) for each in requests] or [attempt]
    covering = [_covering(entries, request) for request in shown]
    if covering[0] and all(covering):
        return _uncovered(attempt, shown, case, entries) or _as_known(shown[0], covering[0])
    reason = f"{attempt.reason}. Its known failure has {awaited_diagnosis(attempt.id, subject)}"
    if diagnoses is None:
        return replace(attempt, reason=f"{reason}, so the diagnosis will decide.")
    other = shown[covering.index(None)]
    found = KnownFailure("", "", stage=other.stage, cause=other.cause).diagnosis
    which = f" for request {other.request + 1}" if other.request != attempt.request else ""
    because = f", since {other.evidence}" if other.stage == "output" and other.evidence else ""
    remedy = "" if found else " Run it with enough --diagnosis-seconds, or widen the entry."
    reason += f", and the diagnosis shows {found or 'none'}{which}{because}.{remedy}"
    return replace(attempt, reason=reason)


def unless_expected_to_fail(result: CaseResult, subject: Subject) -> CaseResult:
    """Return the result as it is, or as `xpass` if it passes although it is a known failure."""
    if result.status != "pass" or not (entries := entries_for(result.id, subject)):
        return result
    reason = f"it passes, but is a known failure ({entries[0].reason}). Remove that entry."
    return replace(result, status="xpass", reason=reason)


def _covering(entries: Sequence[KnownFailure], result: CaseResult) -> KnownFailure | None:
    return next(
        (e for e in entries if e.stage in (None, result.stage) and e.cause in (None, result.cause)),
        None,
    )


def _uncovered(
    attempt: CaseResult, shown: Sequence[CaseResult], case: Case, entries: Sequence[KnownFailure]
) -> CaseResult | None:
    """Return the attempt as failing on a separate flaw that no entry covers, or else None.

    `shown` are the diagnoses of its failing requests. A cause accounts for a measured flaw, since
    the answer passes once the reference makes that mistake too.
    """
    explained = {each.request for each in shown if each.cause}
    for flaw in attempt.separate_flaws:
        if flaw.figure and flaw.request in explained:
            continue
        found = attempt if attempt.stage == SAMPLER else _failing_on(flaw, attempt, case)
        if found.stage == SAMPLER and "tokens-only" in attempt.weaknesses:
            return replace(found, reason=f"{found.reason}. {_MAY_BE_THE_MODEL}")
        if not _covering(entries, found):
            why = f"Its known failure does not cover that fault, whose stage is {found.stage}."
            hint = _MAY_HIDE_ITS_END if flaw.kind == "stop" and flaw.figure else ""
            return replace(found, reason=f"{found.reason}. {why}{hint}")
    return None


def _failing_on(flaw: Flaw, attempt: CaseResult, case: Case) -> CaseResult:
    """Return the attempt as if this separate flaw were its first, with the stage of that flaw."""
    if flaw.request != attempt.request:
        attempt = replace(attempt, text=None, reference_text=None)
    found = failed(replace(attempt, stage="output", divergence=None), case, flaw)
    return replace(found, evidence="the fault that is already known does not account for this")


def _as_known(attempt: CaseResult, entry: KnownFailure) -> CaseResult:
    return replace(attempt, status="xfail", reason=f"{entry.reason}: {attempt.reason}")


def _with_near_miss(attempt: CaseResult, subject: Subject) -> CaseResult:
    """Add a hint to the reason if the failing case has a known failure that does not apply.

    The known failure may be for another engine, device, model or dtype, or only for a crash.
    """
    near = [e for e in subject.policy.known_failures if selects(e.case, attempt.id, subject.suite)]
    if attempt.status != "fail" or not near:
        return attempt
    scope = {name: getattr(near[0], name) for name in ("engine", "device", "model", "dtype")}
    scope["status"] = "error" if near[0].status == "error" else None
    words = ", ".join(f"{name} {value}" for name, value in scope.items() if value)
    return replace(attempt, reason=f"{attempt.reason}. Its known failure is only for {words}.")


def _same_name(name: str, pattern: str) -> bool:
    """Return whether an engine's or a model's name matches the wildcard pattern, ignoring case.

    The two are compared as they are, and also as absolute paths.
    """
    spellings = ((name, pattern), (os.path.abspath(name), os.path.abspath(pattern)))  # noqa: PTH100
    return any(matches(one.casefold(), other.casefold()) for one, other in spellings)
