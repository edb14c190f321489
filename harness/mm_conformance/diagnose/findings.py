"""Gives failing cases their stage and cause, and gathers those that share one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mm_conformance.cases.model import Case
from mm_conformance.diagnose.causes import fits, sole_cause
from mm_conformance.diagnose.failing import Failing, failing_request
from mm_conformance.diagnose.hypotheses import HYPOTHESES
from mm_conformance.diagnose.stages import (
    SHARED_PROBES,
    WITH_MEDIA,
    Observe,
    coarse_stage,
    fine_stage,
)
from mm_conformance.diagnose.symptoms import Located, stage_from_answer
from mm_conformance.judge.request import Judgement
from mm_conformance.judge.subject import Subject, subjects
from mm_conformance.judge.verdicts import CaseResult, Finding, Results
from mm_conformance.judge.whole import judge_whole
from mm_conformance.policy import Policy
from mm_conformance.recording.entries import CaseEntry, Probe, Trial
from mm_conformance.recording.file import Recording

_STAGE_SENTENCES = {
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


def assess(recording: Recording, policy: Policy) -> Results:
    """Judges a recording, and says where each failure lies."""
    everyone = {subject.target.label: subject for subject in subjects(recording, policy)}
    probes = recording.of_type(Probe)
    located: dict[tuple[str, str], Located | None] = {}

    def diagnosis(
        case: Case, entries: Sequence[CaseEntry], subject: Subject, result: CaseResult
    ) -> CaseResult:
        if not (failing := failing_request(result, case, entries, subject)):
            return result
        place = stage_from_answer(failing)
        if place is None:
            key = result.target, failing.group
            if key not in located:
                own = [probe for probe in probes if probe.target == result.target]
                # A known failure may be newer than the run.
                is_probed = any(probe.group in failing.groups for probe in own)
                probed = failing if is_probed else replace(failing, awaited="")
                located[key] = stage_from_probes(probed, own)
            place = located[key]
        return _explained(result, failing, place, failing.own_trials(entries, result.target))

    results, cases = judge_whole(recording, policy, diagnosis), []
    for result in results.cases:
        if result.status == "fail" and (case := recording.case(result.id)):
            entries = recording.entries_of(result.id)
            result = diagnosis(case, entries, everyone[result.target], result)
        cases.append(result)
    return replace(results, cases=tuple(cases), findings=tuple(_findings(cases)))


def recorded(failing: Failing, probes: Sequence[Probe], group: str) -> Observe:
    def observe(name: str) -> list[Judgement] | None:
        wanted = "" if name in SHARED_PROBES else group, name
        probe = next((each for each in probes if (each.group, each.name) == wanted), None)
        return failing.judge_probe(probe) if probe else None

    return observe


def stage_from_probes(failing: Failing, probes: Sequence[Probe]) -> Located | None:
    """A fault that shows in single requests accounts for the batches of their kind too."""
    for group in failing.groups:
        observe = recorded(failing, probes, group)
        place = coarse_stage(failing, observe)
        if place := fine_stage(failing, observe) if place is WITH_MEDIA else place:
            return place
    return None


def _explained(
    result: CaseResult, failing: Failing, place: Located | None, trials: Sequence[Trial]
) -> CaseResult:
    trial = sole_cause(failing, trials)
    if trial and trial.cause in HYPOTHESES:
        before, after = failing.judgement, failing.against(trial.scores)
        how = f" ({trial.variant})" if trial.variant else ""
        evidence = (
            f"when the reference makes that mistake{how}, the error falls from {before.error:.3g} "
            f"to {after.error:.3g}, at a noise floor of {after.floor:.3g}"
        )
        stage = HYPOTHESES[trial.cause].stage
        return replace(result, stage=stage, cause=trial.cause, evidence=evidence)
    possible = {trial.cause for trial in trials if fits(failing, trial.scores)}
    result = replace(result, ruled_out=tuple(sorted({t.cause for t in trials} - possible)))
    return replace(result, stage=place.stage, evidence=place.evidence) if place else result


def _findings(cases: Sequence[CaseResult]) -> Iterator[Finding]:
    groups = defaultdict(list)
    for case in cases:
        if case.status == "fail":
            groups[case.target, case.stage, case.cause].append(case)
    several = len({case.target for case in cases}) > 1
    for (target, stage, cause), members in sorted(groups.items(), key=lambda item: -len(item[1])):
        count = "1 case fails" if len(members) == 1 else f"{len(members)} cases fail"
        text = f"{count} on {target}" if several else count
        if cause:
            text += f": {HYPOTHESES[cause].sentence}"
        else:
            text += f": {_STAGE_SENTENCES[stage]}" if stage else ", at no stage that could be shown"
            layers = [c.flaw.layer for c in members if c.flaw and c.flaw.layer is not None]
            text += f", first in layer {min(layers)}" if layers and stage == "routing" else ""
            if ruled_out := sorted({name for case in members for name in case.ruled_out}):
                text += f". Ruled out: {', '.join(ruled_out)}"
        yield Finding(text, target, stage, cause, tuple(case.id for case in members))
