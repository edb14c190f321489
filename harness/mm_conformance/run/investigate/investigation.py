"""Gathers the evidence for a diagnosis, after a failure and within the time budget."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from mm_conformance.cases.model import Case
from mm_conformance.config import SELF_REFERENCE
from mm_conformance.diagnose.failing import Failing, failing_request
from mm_conformance.diagnose.findings import stage_from_probes
from mm_conformance.diagnose.stages import WITH_MEDIA, coarse_stage, fine_stage
from mm_conformance.diagnose.symptoms import stage_from_answer
from mm_conformance.judge.case import judge_attempts
from mm_conformance.judge.excuses import awaited_diagnosis
from mm_conformance.judge.subject import Subject, subjects
from mm_conformance.recording.entries import Probe
from mm_conformance.recording.file import Recording
from mm_conformance.run.investigate.prober import Prober
from mm_conformance.run.investigate.trials import OutOfTime, TrialRunner
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.run.scoreboard import Scoreboard
from mm_conformance.worker.client import WorkerError

# The stages of the hypotheses that are still open once the probes have shown a stage.
_OPEN_AFTER: dict[str, Sequence[str]] = {
    WITH_MEDIA.stage: ("media", "prompt"),
    "language-model": ("language-model", "prompt"),
    "cache": ("cache",),
    "batch": (),
    "decode": (),
}
_ANY = ("media", "prompt", "cache", "language-model")


def investigate(
    board: Scoreboard,
    cases: Sequence[Case],
    reference: CachedReference,
    *,
    probe_targets: bool,
) -> None:
    session, recording, config = board.session, board.recording, board.session.config
    if not config.diagnosis_seconds or config.reference == SELF_REFERENCE:
        return
    deadline = time.monotonic() + config.diagnosis_seconds
    for subject in subjects(recording, config.policy):
        suspects = [case for case in cases if (subject.target.label, case.id) in board.failed]
        failures = _failures(recording, suspects, subject)
        if not failures:
            continue
        session.progress.loading(f"the diagnosis of {subject.target.label}")
        cohorts = defaultdict(list)
        for failing in failures:
            cohorts[failing.cohort].append(failing)
        target = subject.target
        # The known failures first, since the verdict hangs on their diagnosis.
        for _, cohort in sorted(cohorts.items(), reverse=True):
            trials = TrialRunner(session, recording, target, reference, cases, deadline)
            prober = Prober(session, recording, target, reference, cases, deadline, probe_targets)
            with suppress(OutOfTime, WorkerError):
                try:
                    _investigate_target(cohort, prober, trials, recording, target.label)
                finally:
                    prober.close()


def _failures(recording: Recording, cases: Sequence[Case], subject: Subject) -> list[Failing]:
    """Single requests first, then the cheapest to repeat, then the starkest."""
    failures: list[Failing] = []
    for case in cases:
        entries = recording.entries_of(case.id)
        attempts = [a for a in judge_attempts(case, entries, subject) if a.status == "fail"]
        if awaited_diagnosis(case.id, subject):  # It must hold of every wrong answer.
            attempts = [replace(a, request=n) for a in attempts for n in a.failing_requests]
        else:
            attempts = attempts[:1]
        failures += filter(None, (failing_request(a, case, entries, subject) for a in attempts))

    def order(failing: Failing) -> tuple[bool, int, bool, float]:
        cost = sum(a.num_frames or 1 for a in failing.request.assets) * failing.case.tiles**2
        short = len(failing.judgement.steps) < 8
        return failing.case.is_batch, cost, short, -failing.judgement.ratio

    return sorted(failures, key=order)


def _investigate_target(
    failures: Sequence[Failing],
    prober: Prober,
    trials: TrialRunner,
    recording: Recording,
    label: str,
) -> None:
    groups, later = defaultdict(list), list[tuple[Failing, Sequence[str]]]()
    for failing in failures:
        if stage_from_answer(failing) is None:
            groups[failing.group].append(failing)
        elif failing.judgement.has("prompt"):
            later.append((failing, ("prompt",)))
    open_stages: dict[str, Sequence[str]] = {}
    for first, *others in groups.values():
        probes = [probe for probe in recording.of_type(Probe) if probe.target == label]
        single = first.groups[0]
        if single in open_stages and (trials.has_found or stage_from_probes(first, probes)):
            later += [(failing, open_stages[single]) for failing in (first, *others)]
            continue
        observe = prober.observer(first)
        place = coarse_stage(first, observe)
        open_stages[first.group] = stages = _OPEN_AFTER[place.stage] if place else _ANY
        if place and place.stage == "language-model" and (control := prober.control(first)):
            trials.screen(*control, "language-model")
        if not trials.try_on(first, stages) and place is WITH_MEDIA:
            fine_stage(first, observe)
        later += [(failing, stages) for failing in others]
    prober.close()
    for failing, stages in later:
        trials.try_on(failing, stages)
