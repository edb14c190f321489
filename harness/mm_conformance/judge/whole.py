"""Judges a whole recording: each case on each target, and then each target's run as a whole."""

from collections.abc import Iterator
from dataclasses import replace

from mm_conformance.cases.shards import parse_shard
from mm_conformance.judge.case import judge_case
from mm_conformance.judge.checks.check import Checked, run_checks
from mm_conformance.judge.checks.observed import TargetRun
from mm_conformance.judge.checks.table import RUN_CHECKS, SAMPLED_RUN_CHECKS
from mm_conformance.judge.conclusion import weak_evidence
from mm_conformance.judge.excuses import Diagnoses
from mm_conformance.judge.loosening import has_own_rule, loosened
from mm_conformance.judge.notes import case_notes, first_answer_notes, run_notes, target_notes
from mm_conformance.judge.sampling.account import Speculation, account_of, sampler_notes
from mm_conformance.judge.serving.case import judge_served_case
from mm_conformance.judge.serving.notes import serving_notes
from mm_conformance.judge.serving.tally import Tallies, tallies_of
from mm_conformance.judge.stoppages import crash_problems, halt_problems
from mm_conformance.judge.subject import Subject, subjects
from mm_conformance.recording.entries import Planned, Time
from mm_conformance.recording.file import Recording
from mm_conformance.results.case import CaseResult
from mm_conformance.results.checks import Problem, Weakness
from mm_conformance.results.run import Results
from mm_conformance.settings.policy import Policy


def judge_whole(
    recording: Recording,
    policy: Policy,
    diagnoses: Diagnoses | None = None,
    tallies: Tallies | None = None,
) -> Results:
    """Judge each case on each target, run the checks of each whole run, and return the results.

    A known failure that names a stage or a cause excuses a request only if `diagnoses` shows that
    stage or cause for the request. For a run of `stress`, a caller that already has the `tallies`
    under this policy may pass them, since they take long to make.
    """
    tallies = tallies or tallies_of(recording, policy)
    header, everyone = recording.header, subjects(recording, policy)
    by_target: dict[str, list[CaseResult]] = {subject.target.label: [] for subject in everyone}
    notes, with_own_rule, without_adapter = dict.fromkeys(run_notes(recording)), [], set()
    speculations = {label: Speculation() for label in by_target}
    for case_id in header.planned:
        entries = recording.entries_of(case_id)
        case = next((entry.content for entry in entries if isinstance(entry, Planned)), None)
        if case and not any(map(case.takes_adapter, case.requests)):
            without_adapter.add(case_id)
        if case and has_own_rule(case, policy):
            with_own_rule.append(case_id)
        for subject in everyone:
            label = subject.target.label
            result = CaseResult(case_id, label, "error", "not run", finished=False, awaits="target")
            if case and tallies:
                result = judge_served_case(case, entries, subject, tallies[label], diagnoses or {})
            elif case:
                result = judge_case(case, entries, subject, diagnoses)
                speculations[label].enter(case, entries, label)
            if case and result.status != "skip":
                notes |= dict.fromkeys(case_notes(case, entries, subject))
            elif case:
                notes |= dict.fromkeys(first_answer_notes(case, entries, label))
            by_target[label].append(result)

    shard = header.config.shard if parse_shard(header.config.shard or "1/1")[1] > 1 else None
    problems, checks = list(halt_problems(recording)), {}
    samplers = []
    for subject in everyone:
        own = by_target[subject.target.label]
        with_adapter = [case for case in own if case.id not in without_adapter]
        run = TargetRun(subject, own, header, shard is not None, with_adapter)
        further = SAMPLED_RUN_CHECKS if any(case.sampler for case in own) else ()
        checked = run_checks((*RUN_CHECKS, *further), subject, run)
        checks[run.label] = tuple(each.result for each in checked)
        problems += crash_problems(recording, subject, own)
        problems += (problem for each in checked for problem in _problems(each, subject))
        notes |= dict.fromkeys(target_notes(subject, own))
        notes |= dict.fromkeys(sampler_notes(run, speculations[run.label]))
        samplers.append(account_of(run, speculations[run.label]))
        if tallies:
            notes |= dict.fromkeys(serving_notes(tallies[run.label].serving, header.config))
    cases = tuple(result for results in by_target.values() for result in results)
    return Results(
        cases,
        tuple(dict.fromkeys(problems)),
        tuple(by_target),
        notes=tuple(notes),
        cautions=tuple(loosened(policy, with_own_rule)),
        complete=all(case.finished for case in cases),
        seconds=_seconds(recording),
        excluded=header.excluded,
        shard=shard,
        checks=checks,
        serving=tuple(tally.serving for tally in tallies.values()),
        samplers=tuple(filter(None, samplers)),
    )


def _problems(checked: Checked, subject: Subject) -> Iterator[Problem]:
    """Turn what a check of the whole run has found into problems, except accepted weaknesses.

    A weakness becomes an error, and a flaw a failure.
    """
    label, check = subject.target.label, checked.result.id
    for found in checked.found:
        if isinstance(found, Problem):
            yield replace(found, check=check)
        elif not isinstance(found, Weakness):
            yield Problem("fail", found.text, label, check=check)
        elif found.id not in subject.policy.accept:
            yield Problem("error", weak_evidence(found.id), label, check=check)


def _seconds(recording: Recording) -> dict[str, float]:
    seconds = dict.fromkeys(("target", "reference", "diagnosis"), 0.0)
    for time in recording.of_type(Time):
        seconds[time.phase] += time.seconds
    return seconds
