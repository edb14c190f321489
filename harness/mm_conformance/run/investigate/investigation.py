"""Decides which experiments to run on a target's failures, and in what order.

The steps go in the order of what they tell for their cost. In each group of similar failures, the
one that is cheapest to repeat is asked alone, has its modules compared with the reference's, and
gets probes (variations of the request) and trials (known mistakes that the reference imitates).
Then the engine's features are switched off, which takes many restarts. The other failures of each
group get what is left of the time budget.
"""

import functools
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mm_conformance.cases.model import Case
from mm_conformance.diagnose import modules
from mm_conformance.diagnose.budget import BASE_SECONDS, budget_seconds
from mm_conformance.diagnose.evidence import Evidence
from mm_conformance.diagnose.failing import FEW_STEPS, FailingRequest, failing_request, most_biased
from mm_conformance.diagnose.stages import WITH_MEDIA, coarse_stage, fine_stage, is_relieved
from mm_conformance.diagnose.symptoms import group_of, stage_from_answer
from mm_conformance.judge.attempt import judge_attempts
from mm_conformance.judge.excuses import awaited_diagnosis
from mm_conformance.judge.subject import Subject, subjects
from mm_conformance.protocol.engine import TOP_K
from mm_conformance.recording.entries import Diagnosed, Probe
from mm_conformance.recording.file import Recording
from mm_conformance.reports.progress import Progress
from mm_conformance.results.case import CaseResult
from mm_conformance.run.investigate.investigator import Investigator, OutOfTime
from mm_conformance.run.investigate.modules import compare_modules
from mm_conformance.run.investigate.prober import failing_control, prober
from mm_conformance.run.investigate.settings import Repetition, find_setting
from mm_conformance.run.investigate.trials import TrialRunner
from mm_conformance.run.record.target import TargetFactory
from mm_conformance.run.score.cases import pairing_for_diagnosis
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.run.workers import may_work_during_loads
from mm_conformance.settings.config import SELF_REFERENCE, Config
from mm_conformance.storage.cache import Cache
from mm_conformance.worker.client import WorkerError

_LANGUAGE_MODEL = "language-model"
# For the stage at which a failure was located, the stages whose known mistakes could cause it.
_OPEN_AFTER: dict[str, Sequence[str]] = {
    WITH_MEDIA.stage: ("media", "prompt"),
    "media": ("media", "prompt"),
    _LANGUAGE_MODEL: (_LANGUAGE_MODEL, "prompt"),
    "cache": ("cache",),
}
_ALL_STAGES = ("media", "prompt", "cache", _LANGUAGE_MODEL)
# The probe in which a failure of each stage shows again.
_SHOWS_IN = {"batch": "together", "cache": "after"}
_NOT_RESTARTED = (
    "The engine was already loaded, so it was not restarted between requests, and may have kept "
    "state from earlier ones."
)
_MORE_ASKED = 16
"""The most further failures that are asked again once a setting is found to cure one failure.

They come on top of the first failure of each group of similar failures.
"""


def investigate(
    recording: Recording,
    results_by_target: Mapping[str, Sequence[CaseResult]],
    cases: Sequence[Case],
    reference: CachedReference,
    *,
    probe_targets: bool,
    make_target: TargetFactory,
    config: Config,
    cache: Cache,
    progress: Progress,
    out: Path,
    source: Path | None,
) -> None:
    """Gather evidence on each target's failures or common bias, and append it to the recording.

    All targets share the time that `budget_seconds` gives. That much is added again for each
    request, beyond a target's first, whose known failure names a stage or a cause. Nothing is done
    if the budget is 0, or under `--reference self`. With `probe_targets` off, as in the `score`
    command, no target is started and only the reference is asked. `source` is the folder that the
    recording was copied from, if any, where the targets' dequantised weights may lie.
    """
    budget = budget_seconds(config, recording)
    if not probe_targets and config.diagnosis_seconds is None:
        budget = BASE_SECONDS
    if not budget or config.reference == SELF_REFERENCE:
        return
    deadline = time.monotonic() + budget
    for subject in subjects(recording, config.policy):
        label, evidence = subject.target.label, Evidence(recording, subject)
        results = results_by_target.get(label, [])
        failed = {result.id for result in results if result.status == "fail"}
        failures = _failures(recording, [case for case in cases if case.id in failed], subject)
        biased = most_biased(results, recording, subject)
        if not failures and not biased:
            continue
        progress.loading(f"the diagnosis of {label}")
        # The verdict hangs on each known failure's own diagnosis, so each has the whole budget.
        known = {failing.cohort for failing in failures if failing.awaited}
        deadline += budget * max(0, len(known) - 1)
        # The recording's copy of the target has its secrets masked.
        as_given = next((each for each in config.targets if each.label == label), subject.target)
        investigator = Investigator(
            evidence,
            reference,
            pairing_for_diagnosis(recording, reference, subject.target, cache, source),
            cases,
            deadline,
            start_target=functools.partial(make_target, as_given, TOP_K),
            progress=progress,
            out=out,
            writes_reproducers=config.reproducer,
            may_rehearse=may_work_during_loads(config),
        )
        investigator.has_target = probe_targets
        if not probe_targets and not evidence.of_type(Probe):
            investigator.gaps.append("The target was not asked, since only `run` does that.")
        elif subject.target.is_loaded:
            investigator.gaps.append(_NOT_RESTARTED)
        try:
            if biased:
                _investigate_bias(investigator, biased[1])
            # The known failures first, since the verdict hangs on their diagnosis.
            for cohort in sorted({failing.cohort for failing in failures}, reverse=True):
                _investigate_cohort(
                    investigator, [each for each in failures if each.cohort == cohort]
                )
        except OutOfTime:
            investigator.is_out_of_time = True
        except WorkerError as error:
            investigator.gaps.append(f"The reference could not go on: {error}")
        finally:
            investigator.stop()
        deadline = investigator.deadline
        late = f"The budget of {budget:g} s ran out before every step was taken."
        gaps = *investigator.gaps, *([late] if investigator.is_out_of_time else [])
        recording.append(Diagnosed(label, config.shard, gaps, investigator.is_out_of_time))


def _failures(
    recording: Recording, cases: Sequence[Case], subject: Subject
) -> list[FailingRequest]:
    """Return the failing requests of the cases, in the order in which to investigate them.

    A case gives only one failing request, from its first failing attempt, unless its known failure
    names a stage or a cause. Single requests come before batches. Then the cheapest to repeat come
    first, then answers that are long enough to tell much, then the largest errors.
    """
    failures: list[FailingRequest] = []
    for case in cases:
        entries = recording.entries_of(case.id)
        attempts = [
            a.result for a in judge_attempts(case, entries, subject) if a.result.status == "fail"
        ]
        if awaited_diagnosis(case.id, subject):
            # The diagnosis that a known failure names must fit every wrong answer.
            attempts = [replace(a, request=n) for a in attempts for n in a.failing_requests]
        else:
            attempts = attempts[:1]
        failures += filter(None, (failing_request(a, case, entries, subject) for a in attempts))

    def order(failing: FailingRequest) -> tuple[bool, int, int, bool, float]:
        cost = sum(a.num_frames or 1 for a in failing.request.assets) * failing.case.tiles**2
        length = len(failing.judgement.scores.prompt_ids) // 1024
        short = len(failing.judgement.steps) < FEW_STEPS
        return failing.case.is_batch, cost, length, short, -failing.judgement.ratio

    return sorted(failures, key=order)


def _investigate_bias(investigator: Investigator, failing: FailingRequest) -> None:
    """Compare modules and try known mistakes on the request that stands for a common bias.

    A common bias is an error that many passing cases share, so `failing` has itself passed. No
    probes or settings are tried, since one answer's error is too near its noise floor for those to
    tell anything.
    """
    trials = TrialRunner(investigator)
    trials.expect([(failing, _ALL_STAGES)])
    compare_modules(investigator, failing)
    investigator.stop()
    trials.try_on(failing, _open_after_modules(investigator, failing, _ALL_STAGES))


def _investigate_cohort(investigator: Investigator, failures: Sequence[FailingRequest]) -> None:
    """Investigate failures that may share evidence, starting with the first of each group.

    A cohort is either all unexpected failures, or one request of a known failure. A group holds
    failures with the same kind of request and symptom. The other failures of a group get only
    trials of known mistakes. For unexpected failures, one search is also made for a setting whose
    switching off cures them.
    """
    trials, groups = TrialRunner(investigator), defaultdict(list)
    for failing in failures:
        groups[group_of(failing)].append(failing)
    open_stages: dict[str, Sequence[str]] = {}
    later: list[tuple[FailingRequest, Sequence[str]]] = []
    located: list[FailingRequest] = []
    for group, (first, *others) in groups.items():
        single = first.groups[0]
        is_explained = single in open_stages and not stage_from_answer(first)
        if is_explained and (trials.has_found or investigator.evidence.place(first)):
            later += [(failing, open_stages[single]) for failing in (first, *others)]
            continue
        open_stages[group] = stages = _locate(investigator, first, trials)
        later += [(failing, stages) for failing in others]
        located.append(first)
    trials.expect(later)
    if not failures[0].awaited:
        _look_for_a_setting(investigator, located, failures)
    investigator.stop()
    for failing, stages in later:
        trials.try_on(failing, stages)


def _look_for_a_setting(
    investigator: Investigator,
    located: Sequence[FailingRequest],
    failures: Sequence[FailingRequest],
) -> None:
    """Search for a setting that cures the first of the `located` failures that can be repeated.

    A setting that is found is also tried on more of the `failures`, on one of each group first.
    """
    leaders = {group_of(failing): failing for failing in reversed(failures)}
    asked = sorted(failures, key=lambda each: each is not leaders[group_of(each)])
    for first in located:
        if probe := _probe_that_repeats(investigator, first):
            rest = [
                Repetition(each, "together" if each.case.is_batch and probe == "alone" else probe)
                for each in asked[: len(leaders) + _MORE_ASKED]
                if each is not first
            ]
            find_setting(investigator, Repetition(first, probe), rest)
            return


def _locate(
    investigator: Investigator, failing: FailingRequest, trials: TrialRunner
) -> Sequence[str]:
    """Find the stage, such as `media` or `cache`, at which a request fails, and try known mistakes.

    Return the stages whose known mistakes are worth trying on similar failures.
    """
    if symptom := stage_from_answer(failing):
        if symptom.is_tentative:
            compare_modules(investigator, failing)
        stages: Sequence[str] = ("prompt",) if failing.judgement.has("prompt") else ()
        trials.try_on(failing, stages)
        return stages
    observe = prober(investigator, failing)
    trials.expect([(failing, _ALL_STAGES)])
    if _fails_alone(investigator, failing):
        if any(switch.hides_modules for switch in investigator.pairing.target.switches):
            # Tracing takes a restart, and these probes would take another after it.
            coarse_stage(failing, observe)
        compare_modules(investigator, failing)
    certain = modules.certain_stage(failing, investigator.evidence.modules(failing))
    place = certain or coarse_stage(failing, observe)
    stages = _open_after_modules(
        investigator, failing, _OPEN_AFTER.get(place.stage, ()) if place else _ALL_STAGES
    )
    if stages and "cache" not in stages and investigator.pairing.target.outlives_worker:
        stages = (*stages, "cache")  # No probe has met this engine without its earlier requests.
    has_text = "text" in failing.standard.facts.modalities
    if place is WITH_MEDIA and not has_text and not investigator.evidence.modules(failing):
        stages = (*stages, _LANGUAGE_MODEL)  # No request without media has cleared it.
    if (
        _LANGUAGE_MODEL in stages
        and has_text
        and (control := failing_control(investigator, failing))
    ):
        trials.screen(*control, _LANGUAGE_MODEL)
    trials.expect([])
    if not trials.try_on(failing, stages) and place is WITH_MEDIA:
        fine_stage(failing, observe)
    return stages


def _open_after_modules(
    investigator: Investigator, failing: FailingRequest, stages: Sequence[str]
) -> Sequence[str]:
    """Return the stages whose known mistakes are still worth trying after modules were compared.

    If no module was found wrong, these are `stages`. Otherwise only the language model stays open,
    and only if the fault may be in all of its layers, also outside decoding.
    """
    found = investigator.evidence.modules(failing)
    if not found or not (wrong := modules.wrong_module(found)):
        return stages
    is_open = modules.may_be_in_all_layers(found) and not wrong.only_decoding
    return (_LANGUAGE_MODEL,) if is_open else ()


def _fails_alone(investigator: Investigator, failing: FailingRequest) -> bool:
    """Return whether the request's numbers are still off when it is sent alone to a fresh target.

    They count as off unless they pass and their error has fallen far. This runs and records the
    probe `alone` if the recording lacks it. The result is false if the target cannot be asked.
    """
    alone = prober(investigator, failing)("alone")
    return bool(alone and not is_relieved(failing.judgement, alone[0]))


def _probe_that_repeats(investigator: Investigator, failing: FailingRequest) -> str | None:
    """Return the name of the probe that should make the request fail again, or None if unknown.

    The name is `alone`, `together` (in its case's batch) or `after` (after earlier requests). To
    decide, this may ask the target the request alone.
    """
    if stage_from_answer(failing):
        return "together" if failing.case.is_batch else "alone"
    place = investigator.evidence.place(failing)
    return (
        "alone"
        if _fails_alone(investigator, failing)
        else _SHOWS_IN.get(place.stage if place else "")
    )
