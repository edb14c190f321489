"""A whole recording."""

import functools
from collections.abc import Callable, Iterator, Sequence

from mm_conformance.cases.model import Case
from mm_conformance.cases.suite import matches, parse_shard
from mm_conformance.judge.bias import common_bias
from mm_conformance.judge.case import judge_case, weak_evidence
from mm_conformance.judge.excuses import applies, excuses_a_crash
from mm_conformance.judge.loosening import has_own_rule, loosened
from mm_conformance.judge.notes import case_notes, first_answer_notes, run_notes, target_notes
from mm_conformance.judge.privacy import shown_log, told
from mm_conformance.judge.subject import Subject, subjects
from mm_conformance.judge.verdicts import CaseResult, Problem, Results
from mm_conformance.protocol.device_names import same_device
from mm_conformance.protocol.engine import EngineInfo
from mm_conformance.recording.entries import (
    CaseEntry,
    Crash,
    Halt,
    Planned,
    ReferenceLoaded,
    TargetLoaded,
    Time,
)
from mm_conformance.recording.file import Recording
from mm_conformance.settings.config import SELF_REFERENCE, Config
from mm_conformance.settings.policy import Policy
from mm_conformance.settings.target import Target

Diagnosis = Callable[[Case, Sequence[CaseEntry], Subject, CaseResult], CaseResult]

_MOST_SPIKED = 0.2
_MOMENTS = {
    "loading": "while loading",
    "warm-up": "while warming up",
    "diagnosis": "during the diagnosis",
}
_ADAPTER_IS_UNUSED = (
    "--lora: every request names the base model, so the adapter was not tested. Name the adapter "
    "in a request's `model`, or remove that field."
)


def mismatch(target: Target, info: EngineInfo, config: Config) -> str | None:
    """How an engine differs from the one that was asked for."""
    if target.device and info.device != "unknown" and not same_device(target.device, info.device):
        return f"--device: {target.label} runs on {info.device}, not on {target.device}."
    if info.dtype not in (target.dtype, "unknown"):
        return (
            f"--dtype: {target.label} computes in {info.dtype}, not in {target.dtype}. "
            f"If that is meant, pass --dtype {info.dtype}."
        )
    if config.layers != info.layers:
        return f"--layers: {target.label} cannot be cut to fewer layers. Leave that out."
    if config.lora and not info.lora:
        return f"--lora: {target.label} has loaded no adapter. Use the transformers or vllm engine."
    return None


def judge_whole(
    recording: Recording, policy: Policy, diagnosis: Diagnosis = lambda *given: given[-1]
) -> Results:
    """Without a `diagnosis`, no known failure that names a stage or a cause applies."""
    header, everyone = recording.header, subjects(recording, policy)
    by_target: dict[str, list[CaseResult]] = {subject.target.label: [] for subject in everyone}
    notes, with_own_rule = dict.fromkeys(run_notes(recording)), []
    is_adapter_used = False
    for case_id in header.planned:
        entries = recording.entries_of(case_id)
        case = next((entry.content for entry in entries if isinstance(entry, Planned)), None)
        is_adapter_used = is_adapter_used or not (case and case.on_base_model)
        if case and has_own_rule(case, policy):
            with_own_rule.append(case_id)
        for subject in everyone:
            label = subject.target.label
            result = CaseResult(case_id, label, "error", "not run", finished=False)
            if case:
                diagnose = functools.partial(diagnosis, case, entries, subject)
                result = judge_case(case, entries, subject, diagnose)
            if case and result.status != "skip":
                notes |= dict.fromkeys(case_notes(case, entries, subject))
            elif case:
                notes |= dict.fromkeys(first_answer_notes(case, entries, label))
            by_target[label].append(result)
    cases = tuple(result for results in by_target.values() for result in results)
    problems = list(_halts(recording, cases))
    shard = header.config.shard if parse_shard(header.config.shard or "1/1")[1] > 1 else None
    if header.config.lora and not (is_adapter_used or shard or header.config.only):
        problems.append(Problem("error", _ADAPTER_IS_UNUSED, bad_input=True))
    for subject in everyone:
        results = by_target[subject.target.label]
        problems += _crashes(recording, subject, results)
        problems += _target_problems(subject, results, header.suite)
        problems += () if shard else _problems_of_all_cases(subject, results)
        notes |= dict.fromkeys(target_notes(subject, results))
    seconds = dict.fromkeys(("target", "reference", "diagnosis"), 0.0)
    for time in recording.of_type(Time):
        seconds[time.phase] += time.seconds
    return Results(
        cases,
        tuple(dict.fromkeys(problems)),
        tuple(by_target),
        notes=tuple(notes),
        complete=all(case.finished for case in cases),
        seconds=seconds,
        excluded=header.excluded,
        shard=shard,
        loosened=tuple(loosened(policy, with_own_rule)),
    )


def _halts(recording: Recording, cases: Sequence[CaseResult]) -> Iterator[Problem]:
    for halt in {halt.target: halt for halt in recording.of_type(Halt)}.values():
        text, log_tail, config = halt.message, halt.log_tail, recording.header.config
        if config.is_private and _has_seen_requests(recording, halt.target):
            why, log_tail = told(text, config, may_quote=halt.may_quote), ""
            if why != text:
                text = f"{halt.target or 'the reference'} could not go on: {why}"
        yield Problem("error", text, halt.target, halt.bad_input, log_tail)


def _has_seen_requests(recording: Recording, target: str | None) -> bool:
    """Whether a target, or with None the reference, may have been sent a request yet.

    Targets and models can share a server, so a request to any of them counts for all.
    """
    if target is None:
        return bool(recording.of_type(ReferenceLoaded))
    return bool(recording.of_type(TargetLoaded)) or recording.header.config.beside_private_requests


def _crashes(
    recording: Recording, subject: Subject, results: Sequence[CaseResult]
) -> Iterator[Problem]:
    """Those outside any case. Warming up on a request that is known to crash is the same crash."""
    label = subject.target.label
    known = {r.id for r in results if r.status == "xfail" and excuses_a_crash(r.id, subject)}
    for crash in recording.of_type(Crash):
        if crash.target == label and crash.during != "shutdown" and crash.case not in known:
            message, log_tail = crash.message, crash.log_tail
            if _has_seen_requests(recording, label):
                message = told(message, subject.config, may_quote=crash.may_quote)
                log_tail = shown_log(log_tail, subject.config)
            text = f"{label} failed {_MOMENTS[crash.during]}: {message}"
            yield Problem("error", text, label, log_tail=log_tail)


def _target_problems(
    subject: Subject, results: Sequence[CaseResult], suite: Sequence[str]
) -> Iterator[Problem]:
    label, policy, config = subject.target.label, subject.policy, subject.config
    judged = [result for result in results if result.status not in ("skip", "error")]
    if subject.info and (text := mismatch(subject.target, subject.info, config)):
        yield Problem("error", text, label, bad_input=True)
    unchecked = subject.target.device and subject.info and subject.info.device == "unknown"
    if unchecked and "unknown-device" not in policy.accept:
        yield Problem("error", weak_evidence("unknown-device"), label)
    if judged and not subject.info:
        yield Problem("error", f"the recording does not say what {label} ran on", label)
    for known in policy.known_failures:
        if applies(known, subject) and not any(matches(case_id, known.case) for case_id in suite):
            text = f"the known failure {known.case!r} matches no case. Remove or correct it."
            yield Problem("fail", text, label)


def _problems_of_all_cases(subject: Subject, results: Sequence[CaseResult]) -> Iterator[Problem]:
    """What no shard can tell. Only passing cases are evidence here, and never excused ones."""
    label, policy = subject.target.label, subject.policy
    statuses = {result.status for result in results}
    if statuses <= {"skip"}:
        yield Problem("error", f"no case was judged on {label}: every one was skipped", label)
    elif statuses <= {"skip", "xfail"}:
        yield Problem("error", f"no case passed on {label}: every one is a known failure", label)
    passed = [result for result in results if result.status == "pass"]
    # A cache can make an engine noisier on the requests that it has seen before.
    firsts, repeats = (
        (n for r in passed for n in r.noise),
        (n for r in passed for n in r.last_noise),
    )
    if not any(r.status == "fail" for r in results) and (
        bias := common_bias(firsts, policy.tolerance) or common_bias(repeats, policy.tolerance)
    ):
        scope = "" if bias.kind == "all" else f" {bias.kind}"
        yield Problem(
            "fail",
            f"no case fails alone, but {bias.requests} distinct{scope} inputs share an error of "
            f"at least {bias.lowest:.2f} times the noise floor (limit {bias.limit:.2f}). Look for "
            "undeclared quantisation, or a small difference in preprocessing.",
            label,
            is_bias=True,
            summary="the cases pass one by one, but share a bias",
        )
    requests = sum(max(len(result.noise), 1) for result in passed)
    is_spiky = sum(result.spiked_requests for result in passed) > _MOST_SPIKED * requests
    if is_spiky and "all-spikes" not in policy.accept:
        yield Problem("error", weak_evidence("all-spikes"), label)
    multimodal = subject.facts and set(subject.facts.modalities) != {"text"}
    if subject.config.reference == SELF_REFERENCE:
        multimodal = any(result.depends_on_media is not None for result in results)
    proven = any(result.depends_on_media for result in results if result.status == "pass")
    all_green = "pass" in statuses and statuses <= {"pass", "xfail", "skip"}
    if multimodal and all_green and not proven and "no-media" not in policy.accept:
        yield Problem("error", weak_evidence("no-media"), label)
