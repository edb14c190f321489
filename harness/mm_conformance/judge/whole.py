"""A whole recording."""

from collections import Counter
from collections.abc import Iterator, Sequence

from mm_conformance.cases.suite import matches
from mm_conformance.config import SELF_REFERENCE, Target
from mm_conformance.engines.device_names import same_device
from mm_conformance.engines.protocol import EngineInfo
from mm_conformance.judge.bias import common_bias
from mm_conformance.judge.case import Subject, judge_case, weak_evidence
from mm_conformance.judge.verdicts import CaseResult, Problem, Results
from mm_conformance.policy import WEAKNESSES, Policy
from mm_conformance.recording.entries import Halt, Planned, ReferenceLoaded, TargetLoaded, Time
from mm_conformance.recording.file import Recording


def subjects(recording: Recording, policy: Policy) -> list[Subject]:
    config = recording.header.config
    infos = {loaded.target: loaded.info for loaded in recording.of_type(TargetLoaded)}
    facts = next((loaded.facts for loaded in recording.of_type(ReferenceLoaded)), None)
    return [Subject(config, policy, t, infos.get(t.label), facts) for t in config.targets]


def mismatch(target: Target, info: EngineInfo, layers: int | None) -> str | None:
    """How an engine differs from the one that was asked for."""
    if target.device and info.device != "unknown" and not same_device(target.device, info.device):
        return f"--device: {target.label} runs on {info.device}, not on {target.device}."
    if info.dtype not in (target.dtype, "unknown"):
        return (
            f"--dtype: {target.label} computes in {info.dtype}, not in {target.dtype}. "
            f"If that is meant, pass --dtype {info.dtype}."
        )
    if layers != info.layers:
        return f"--layers: {target.label} cannot be cut to fewer layers. Leave that out."
    return None


def judge_whole(recording: Recording, policy: Policy) -> Results:
    header, everyone = recording.header, subjects(recording, policy)
    by_target: dict[str, list[CaseResult]] = {subject.target.label: [] for subject in everyone}
    for case_id in header.planned:
        entries = recording.entries_of(case_id)
        case = next((entry.content for entry in entries if isinstance(entry, Planned)), None)
        for subject in everyone:
            label = subject.target.label
            by_target[label].append(
                judge_case(case, entries, subject)
                if case
                else CaseResult(case_id, label, "error", "not run", finished=False)
            )
    cases = tuple(result for results in by_target.values() for result in results)
    problems, notes = list(_halts(recording, cases)), list(_reference_notes(recording))
    for subject in everyone:
        results = by_target[subject.target.label]
        problems += _target_problems(subject, results, header.suite)
        notes += _target_notes(subject, results)
    seconds = dict.fromkeys(("target", "reference", "diagnosis"), 0.0)
    for time in recording.of_type(Time):
        seconds[time.phase] += time.seconds
    return Results(
        cases,
        tuple(dict.fromkeys(problems)),
        tuple(by_target),
        notes=tuple(dict.fromkeys(notes)),
        complete=all(case.finished for case in cases),
        seconds=seconds,
    )


def _halts(recording: Recording, cases: Sequence[CaseResult]) -> Iterator[Problem]:
    """Only those that a resumed run has not made up for."""
    for halt in {halt.target: halt for halt in recording.of_type(Halt)}.values():
        if any(not case.finished and halt.target in (None, case.target) for case in cases):
            yield Problem("error", halt.message, halt.target, halt.bad_input, halt.log_tail)


def _target_problems(
    subject: Subject, results: Sequence[CaseResult], suite: Sequence[str]
) -> Iterator[Problem]:
    label, policy, config = subject.target.label, subject.policy, subject.config
    judged = [result for result in results if result.status not in ("skip", "error")]
    if subject.info and (text := mismatch(subject.target, subject.info, config.layers)):
        yield Problem("error", text, label, bad_input=True)
    unchecked = subject.target.device and subject.info and subject.info.device == "unknown"
    if unchecked and "unknown-device" not in policy.accept:
        yield Problem("error", weak_evidence("unknown-device"), label)
    if judged and not subject.info:
        yield Problem("error", f"the recording does not say what {label} ran on", label)
    for known in filter(subject.applies, policy.known_failures):
        if not any(matches(case_id, known.case) for case_id in suite):
            text = f"the known failure {known.case!r} matches no case. Remove or correct it."
            yield Problem("fail", text, label)
    if config.shard:
        return  # The rest can only be said of all shards together.
    if all(result.status == "skip" for result in results):
        yield Problem("error", f"no case was judged on {label}: every one was skipped", label)
    passing = (noise for result in results if result.status == "pass" for noise in result.noise)
    if not any(r.status == "fail" for r in results) and (
        bias := common_bias(passing, policy.tolerance)
    ):
        scope = "" if bias.kind == "all" else f" {bias.kind}"
        yield Problem(
            "fail",
            f"no case fails alone, but {bias.sources} distinct{scope} inputs share an error of "
            f"{bias.ratio:.2f} times the noise floor (at least {bias.lowest:.2f}). Look for "
            "undeclared quantisation, or a small difference in preprocessing.",
            label,
        )
    multimodal = subject.facts and set(subject.facts.modalities) != {"text"}
    proven = any(result.depends_on_media for result in results)
    all_green = judged and all(result.status in ("pass", "xfail", "skip") for result in results)
    if multimodal and all_green and not proven and "no-media" not in policy.accept:
        yield Problem("error", weak_evidence("no-media"), label)


def _reference_notes(recording: Recording) -> Iterator[str]:
    config = recording.header.config
    for loaded in recording.of_type(ReferenceLoaded):
        yield from loaded.info.notes
    if config.reference == SELF_REFERENCE:
        yield "Embeddings were compared with the same engine on raw media, and with no reference."
    if config.shard:
        yield f"This is shard {config.shard}. Only `merge` gives the run's verdict."
    if config.layers:
        yield f"Both sides were cut to {config.layers} layers."


def _target_notes(subject: Subject, results: Sequence[CaseResult]) -> Iterator[str]:
    label, precision = subject.target.label, subject.precision
    yield from subject.info.notes if subject.info else ()
    if precision.fp8_kv or precision.tf32:
        yield "The twins for fp8-kv and tf32 are unproven: they have only met an emulation."
    if idle := [r.id for r in results if r.depends_on_media is False and r.status == "pass"]:
        yield (
            f"On {label}, these would pass with blank media too, so they prove nothing about "
            f"it: {_some(idle)}."
        )
    if unsteady := [result.id for result in results if result.deterministic is False]:
        yield f"{label} is not deterministic. Its attempts differ on {_some(unsteady)}."
    accepted = Counter(name for r in results if r.status == "pass" for name in r.weaknesses)
    for name, count in accepted.items():
        yield f"Accepted for {count} of {label}'s cases: {WEAKNESSES[name]}."


def _some(ids: Sequence[str]) -> str:
    return ", ".join(ids[:5]) + (f" and {len(ids) - 5} more" if len(ids) > 5 else "")
