"""Gives each failing case its stage and cause, and groups the cases that fail alike."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from mm_conformance.cases.model import Case
from mm_conformance.diagnose.evidence import Conclusion, Evidence
from mm_conformance.diagnose.failing import FailingRequest, failing_request, most_biased
from mm_conformance.diagnose.hypotheses import HYPOTHESES
from mm_conformance.diagnose.naming import fits_by_chance, having_tried, with_cause
from mm_conformance.diagnose.sampler.failures import (
    VAGUE_SYMPTOMS,
    explained_cases,
    explanation_of_all,
)
from mm_conformance.diagnose.serving.explanations import Explanations
from mm_conformance.diagnose.settings import fails_without
from mm_conformance.diagnose.symptoms import group_of, stage_from_answer
from mm_conformance.judge.attempt import judge_attempts, judgements
from mm_conformance.judge.checks import coarse
from mm_conformance.judge.checks.table import ALL_DRAWS, BIAS, WEIGHTS
from mm_conformance.judge.excuses import awaited_diagnosis, diagnosis_key
from mm_conformance.judge.serving.tally import Tallies, tallies_of
from mm_conformance.judge.subject import Subject, subjects
from mm_conformance.judge.whole import judge_whole
from mm_conformance.recording.attempts import attempt_count
from mm_conformance.recording.entries import CaseEntry, Probe, Switched
from mm_conformance.recording.file import Recording
from mm_conformance.results.case import CaseResult, Finding, Inquiry
from mm_conformance.results.checks import Problem
from mm_conformance.results.headline import counted
from mm_conformance.results.run import Results
from mm_conformance.settings.policy import SAMPLER, SERVING, Policy

_STAGE_SENTENCES = {
    "serving": "the fault shows only under a serving condition",
    "sampler": "the fault is in the sampler",
    "media": "the target prepares media differently",
    "prompt": "the target builds another prompt",
    "encoder": "the fault is in the encoder",
    "language-model": "the fault is in the language model",
    "routing": "the target sends tokens to other experts",
    "decode": "the fault is in decoding, after the prefill",
    "batch": "the fault is in batching",
    "cache": "earlier requests change the answer",
    "output": "the fault is in what the target chooses or reports",
}
_VERBS = {
    "fail": ("fails", "fail"),
    "xpass": ("passes unexpectedly", "pass unexpectedly"),
    "error": ("could not be judged", "could not be judged"),
}
_BY_ANOTHER = (
    "The steps below were taken on another failing case of this kind. To diagnose this case by "
    "itself, run its Repeat command."
)
_STANDS_FOR_A_BIAS = "it passes alone, and was diagnosed for the bias that all cases share"


def assess(recording: Recording, policy: Policy, tallies: Tallies | None = None) -> Results:
    """Judge a recording, and add to the results where each failure lies and what causes it.

    The results also get findings: one for each group of cases that go wrong alike, and one for a
    bias that passing cases share. Only recorded evidence is used. For a run of `stress`, a caller
    that already has the `tallies` under this policy may pass them.
    """
    tallies = tallies or tallies_of(recording, policy)
    under_load = Explanations(recording, tallies)
    everyone = {subject.target.label: subject for subject in subjects(recording, policy)}
    evidence = {label: Evidence(recording, subject) for label, subject in everyone.items()}
    switched = {label: each.of_type(Switched) for label, each in evidence.items()}
    probes = {label: each.of_type(Probe) for label, each in evidence.items()}
    conclusions: dict[tuple[str, str], Conclusion] = {}
    by_chance: set[tuple[str, str | None]] = set()

    def explained(
        result: CaseResult, failing: FailingRequest, entries: Sequence[CaseEntry]
    ) -> CaseResult:
        if (key := (result.target, group_of(failing))) not in conclusions:
            conclusions[key] = evidence[result.target].conclusion(failing)
        trials = [
            trial
            for trial in failing.own_trials(entries, result.target)
            if failing.awaited or (result.target, trial.cause) not in by_chance
        ]
        result = _with_place(result, failing, conclusions[key])
        if _is_diagnosed_by_another(failing, probes[result.target]):
            result = having_tried(result, _BY_ANOTHER)
        if result.setting and fails_without(result.setting, failing, switched[result.target]):
            result = replace(result, setting=None, inquiry=replace(result.inquiry, change=""))
            result = having_tried(
                result, f"Asked it with {conclusions[key].setting} off: it fails."
            )
        return with_cause(result, failing, trials)

    def diagnosis(
        case: Case, entries: Sequence[CaseEntry], subject: Subject, result: CaseResult
    ) -> CaseResult:
        failing = failing_request(result, case, entries, subject)
        if (
            failing
            and failing.awaited
            and _probes_show_another_attempt(failing, result, entries, evidence[result.target])
        ):
            result = _with_place(result, failing, Conclusion(None, None, None, Inquiry()))
            return with_cause(result, failing, failing.own_trials(entries, result.target))
        result = explained(result, failing, entries) if failing else result
        return _with_wrong_layer(result, case, entries, subject)

    # A known failure that names a stage or a cause needs its diagnosis before the verdict.
    awaited = {
        diagnosis_key(request): diagnosis(case, entries, subject, request)
        for case, entries, subject in _with_awaited_diagnosis(recording, everyone.values())
        for attempt in judge_attempts(case, entries, subject)
        for request in (replace(attempt.result, request=n) for n in attempt.result.failing_requests)
    }
    awaited = {**under_load.diagnoses(), **awaited}
    results = judge_whole(recording, policy, awaited, tallies)

    def diagnosed(result: CaseResult) -> CaseResult:
        if result.stage in (SAMPLER, "output"):
            return result  # Its flaw has shown the stage. A sampler's failures are explained below.
        if tallies and (result.served or result.status == "error"):
            return under_load.placed(result)
        if result.status == "fail" and (case := recording.case(result.id)):
            return diagnosis(case, recording.entries_of(result.id), everyone[result.target], result)
        return result

    cases = list(map(diagnosed, results.cases))
    causes = {(case.target, case.cause): case for case in cases}
    by_chance.update(key for key, case in causes.items() if fits_by_chance(case, cases))
    cases = [
        diagnosed(plain) if (case.target, case.cause) in by_chance else case
        for plain, case in zip(results.cases, cases, strict=True)
    ]
    for subject in everyone.values():
        cases = explained_cases(cases, recording, subject)
    findings = list(_findings(cases))
    for problem in (p for p in results.problems if (p.check, p.verdict) == (ALL_DRAWS, "fail")):
        example = _standing_for_all_draws(problem, cases, recording, everyone[str(problem.target)])
        findings.append(_finding("The sampled answers fail together", [example], len(everyone) > 1))
    for problem in (p for p in results.problems if (p.check, p.verdict) == (WEIGHTS, "fail")):
        examples = _standing_for_weights(cases, everyone[str(problem.target)])
        # Wrong weights may be why cases fail too, so this finding leads.
        findings[:0] = [_finding("The quantised weights", [e], len(everyone) > 1) for e in examples]
    for label in (str(problem.target) for problem in results.problems if problem.check == BIAS):
        own = [case for case in cases if case.target == label]
        if not tallies and (biased := most_biased(own, recording, everyone[label])):
            result, failing = biased
            result = replace(result, request=failing.index, reason=_STANDS_FOR_A_BIAS)
            example = explained(result, failing, recording.entries_of(result.id))
            findings.append(_finding("The common bias", [example], len(everyone) > 1))
    serving = under_load.accounts()
    return replace(results, cases=tuple(cases), findings=tuple(findings), serving=serving)


def _standing_for_all_draws(
    problem: Problem, cases: Sequence[CaseResult], recording: Recording, subject: Subject
) -> CaseResult:
    """Return a passing case that carries the diagnosis of a sampler which fails over all cases."""
    own = (case for case in cases if (case.target, case.status) == (problem.target, "pass"))
    drawing = [case for case in own if case.sampler and case.sampler.draws]
    found = explanation_of_all(drawing, recording, subject)
    return replace(
        drawing[0],
        reason=(
            "it passes alone, and is shown here for the random tokens of all cases, which fail "
            "together"
        ),
        stage=SAMPLER,
        evidence=found.sentence if found else problem.text.rstrip("."),
        mistake=found.mistake if found else ALL_DRAWS,
    )


def _standing_for_weights(cases: Sequence[CaseResult], subject: Subject) -> list[CaseResult]:
    """Return a passing case that carries the place of the target's wrong weight, if any passes."""
    tolerance, label = subject.policy.tolerance, subject.target.label
    assert subject.weights is not None
    found = coarse.first_over(subject.weights.deviations, tolerance)
    assert found is not None
    text, reason = (
        coarse.described(found, tolerance),
        "it passes, and is shown here for the target's weights, which fail",
    )
    place: dict[str, Any] = {"stage": found.stage, "module": found.module, "evidence": text}
    passed = [case for case in cases if (case.target, case.status) == (label, "pass")]
    return [
        replace(case, reason=reason, inquiry=Inquiry(modules=text), **place) for case in passed[:1]
    ]


def _with_awaited_diagnosis(
    recording: Recording, everyone: Collection[Subject]
) -> Iterator[tuple[Case, Sequence[CaseEntry], Subject]]:
    """Yield each case whose known failure names a stage or cause, with its entries and target."""
    for case_id, subject in itertools.product(recording.header.planned, everyone):
        if awaited_diagnosis(case_id, subject) and (case := recording.case(case_id)):
            yield case, recording.entries_of(case_id), subject


def _probes_show_another_attempt(
    failing: FailingRequest, result: CaseResult, entries: Sequence[CaseEntry], evidence: Evidence
) -> bool:
    """Return whether the probes reproduce another attempt's wrong answer, but not `failing`'s."""
    subject = evidence.subject
    count = attempt_count(entries, result.target, subject.config.repeat)
    attempts = (replace(result, attempt=n, is_first=False) for n in range(count))
    others = filter(None, (failing_request(a, failing.case, entries, subject) for a in attempts))
    return not evidence.reproduces(failing) and any(map(evidence.reproduces, others))


def _is_diagnosed_by_another(failing: FailingRequest, probes: Sequence[Probe]) -> bool:
    """Return whether the request's group was probed, and only on other requests."""
    alone = [p for p in probes if p.name == "alone" and p.scores and p.group in failing.groups]
    is_probed = alone and not stage_from_answer(failing)
    return bool(is_probed and not any(map(failing.was_asked_in, alone)))


def _with_place(result: CaseResult, failing: FailingRequest, conclusion: Conclusion) -> CaseResult:
    """Return the result with its stage, module and setting filled in from its group's conclusion.

    If the answer shows a stage by itself, that stage wins, unless a wrong module was found.
    """
    symptom = stage_from_answer(failing)
    place = symptom if symptom and not conclusion.module else conclusion.place
    result = replace(
        result, module=conclusion.module, setting=conclusion.setting, inquiry=conclusion.inquiry
    )
    return replace(result, stage=place.stage, evidence=place.evidence) if place else result


def _with_wrong_layer(
    result: CaseResult, case: Case, entries: Sequence[CaseEntry], subject: Subject
) -> CaseResult:
    """Return the result with the module that the verdict's comparison of layers has found wrong.

    That comparison is sharper than the diagnosis's at 4 bits. A cause that was found stays.
    """
    if result.cause or not subject.precision.has_coarse_activations:
        return result
    judged = (judgements(case, entries, subject, result.attempt) or [])[result.request :][:1]
    flaw = next((flaw for each in judged for flaw in each.flaws if flaw.module), None)
    if not flaw or (result.stage and not flaw.stage):
        return result
    inquiry = replace(result.inquiry, modules=flaw.text, traced=case.id)
    return replace(
        result, stage=flaw.stage, module=flaw.module, evidence=flaw.text, inquiry=inquiry
    )


def _findings(cases: Sequence[CaseResult]) -> Iterator[Finding]:
    groups = defaultdict(list)
    for case in cases:
        if case.is_red and case.finished:
            groups[case.failure].append(case)
    targets = list(dict.fromkeys(case.target for case in cases))

    def urgency(members: Sequence[CaseResult]) -> tuple[bool, int, bool, bool, int]:
        first = members[0]
        is_wrong = first.status == "fail" and not first.trouble
        return (
            first.status == "error",
            targets.index(first.target),
            not is_wrong,
            first.mistake in VAGUE_SYMPTOMS,
            -len(members),
        )

    for members in sorted(groups.values(), key=urgency):
        verb = _VERBS[members[0].status][len(members) > 1]
        yield _finding(f"{counted(len(members))} {verb}", members, len(targets) > 1)


def _finding(subject: str, members: Sequence[CaseResult], names_target: bool) -> Finding:
    first = members[0]
    text = f"{subject} on {first.target}" if names_target else subject
    sentences = [f"{text}: {_where(members)}"]
    if first.module and first.cause:
        sentences.append(first.inquiry.modules)
    if first.module and len(members) > 1:
        sentences[-1] += f" (traced in {first.inquiry.traced})"
    if first.inquiry.change:
        sentences.append(f"It conforms {first.inquiry.change}")
    ruled_out = sorted({name for case in members for name in case.ruled_out})
    if ruled_out and first.stage in (None, "media", "prompt"):
        sentences.append(f"Ruled out: {', '.join(ruled_out)}")
    is_pinned_down = first.cause or first.module or first.setting or first.stage == "routing"
    if first.inquiry.is_out_of_time and not is_pinned_down:
        sentences.append("More --diagnosis-seconds may tell more")
    ids = tuple(case.id for case in members)
    return Finding(". ".join(sentences), ids, first)


def _is_explained(case: CaseResult) -> bool:
    """Return whether a known mistake of samplers has taken the place of the case's symptom."""
    return bool(case.mistake) and (not case.flaw or case.mistake != case.flaw.symptom)


def _where(members: Sequence[CaseResult]) -> str:
    first = members[0]
    if _is_explained(first):
        return first.evidence
    if first.stage == SERVING:
        return f"{first.trouble}, {first.evidence}" if first.trouble else first.evidence
    if first.status in ("xpass", "error") or first.trouble:
        return f"in {first.id}, {first.reason.splitlines()[0].rstrip('.'):.400}"
    if first.cause:
        known = HYPOTHESES[first.cause]
        return f"{known.sentence}; {first.evidence}" if known.is_in_model else known.sentence
    if first.module:
        return first.inquiry.modules
    if not first.stage:
        reason = first.reason.removesuffix(".")
        return first.inquiry.modules or f"no stage could be shown. In {first.id}, {reason}"
    layers = [c.flaw.layer for c in members if c.flaw and c.flaw.layer is not None]
    if layers and first.stage == "routing":
        return f"{_STAGE_SENTENCES[first.stage]}, first in layer {min(layers)}"
    return "; ".join(filter(None, (_STAGE_SENTENCES[first.stage], first.inquiry.modules)))
