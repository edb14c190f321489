"""The commands `run` and `score`, which wire a run's steps together and write its reports."""

import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from mm_conformance.cases.filling import as_recorded
from mm_conformance.cases.model import Case
from mm_conformance.cases.shards import cases_of_shard
from mm_conformance.errors import InputError
from mm_conformance.judge.serving.tally import Tallies
from mm_conformance.recording.differences import difference
from mm_conformance.recording.file import Recording
from mm_conformance.recording.manifest import Manifest, of_embeddings, of_lora, of_model
from mm_conformance.reports.files import write_reports, write_schedules
from mm_conformance.reports.outcome import results_of
from mm_conformance.results.checks import Problem
from mm_conformance.results.run import Results
from mm_conformance.run import beginning, steps, under_load
from mm_conformance.run.early_verdict import report_before_diagnosis
from mm_conformance.run.endings import keeping_partial_results, starting_the_reference, tidying_up
from mm_conformance.run.head_start import head_start
from mm_conformance.run.identity import hub_commit
from mm_conformance.run.own_weights import discard_weights
from mm_conformance.run.plan import Plan, make_plan
from mm_conformance.run.record.queries import prepare_embeddings
from mm_conformance.run.score.cases import ScoringQueue
from mm_conformance.run.score.forecast import foresee
from mm_conformance.run.score.layers import needs_layers
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.run.score.relocation import (
    cases_on_this_machine,
    notes_on_ignored_options,
    recorded_identity,
)
from mm_conformance.run.score.self_check import check_itself
from mm_conformance.run.scoreboard import Scoreboard
from mm_conformance.run.session import Session
from mm_conformance.run.sizing import model_modalities, sized
from mm_conformance.run.stopwatch import Stopwatch
from mm_conformance.run.workers import may_overlap
from mm_conformance.settings.config import SELF_REFERENCE, Config
from mm_conformance.settings.target import Target


def run(session: Session, *, resume: bool = False, score: bool = True) -> Results:
    """Put the cases to every target, score and diagnose the answers, and write the reports.

    If the config has `stress` on, the cases are put under load, as under_load.py says.
    With `score` off, the answers are only recorded, as for the `record` command. With `resume`, the
    answers that the output folder's recording already holds are not asked for again. An
    interruption or a `ConformanceError` after the recording has begun does not raise, but becomes a
    problem in the returned results. After a scored run that is complete and passes or fails, the
    files of the targets' dequantised weights are deleted.
    """
    config, cache, progress = session.config, session.cache, session.progress
    plan, reference = make_plan(config), session.open_reference()
    problems, stopwatch, tallies = list[Problem](), Stopwatch(), Tallies()
    with (
        tidying_up(reference, session.out, cache, progress),
        head_start(session) as (session, start_early),
    ):
        # A resumed run may yet set its logs aside, and a worker must not be writing to them then.
        reference.worker.on_import = None if resume else start_early
        is_needed = score and config.reference != SELF_REFERENCE
        with starting_the_reference(config):
            with stopwatch.timing("reference"):
                plan = _with_the_model(session, plan, reference, is_needed)
                engines = [target.engine_name for target in config.targets]
                cases = sized(plan.cases, engines, reference, cache, plan.header.date)
                plan = replace(plan, cases=cases)
                modalities = model_modalities(reference, cache) if config.stress else ()
                if not is_needed:
                    reference.release()
                if is_needed:
                    foresee(reference, plan.cases, config, cache, progress)
                    if check_itself(reference, plan.cases, config, cache):
                        reference.release()
            scorer = reference if is_needed else None
            recording = beginning.begin(
                plan, scorer, session.out, session.secrets, progress, resume=resume
            )
            reference.worker.on_import = None  # From here on, the targets start in their turn.
            plan = replace(plan, cases=[as_recorded(c, recording.case(c.id)) for c in plan.cases])
        with keeping_partial_results(recording, problems, stopwatch, reference, session.secrets):
            with stopwatch.timing("reference"):
                prepare_embeddings(config, plan.cases, reference)
            board = Scoreboard(recording, config, progress)
            if config.stress:
                under_load.serve(session, recording, plan, reference, modalities)
                if score:
                    tallies = under_load.score(session, board, plan.cases, reference, stopwatch)
                    report_before_diagnosis(board, session.out, stopwatch, tallies)
                    with stopwatch.timing("diagnosis"):
                        under_load.diagnose(session, board, tallies, plan.cases, reference)
            elif score:
                _record_and_score(session, board, plan.cases, reference, stopwatch)
                report_before_diagnosis(board, session.out, stopwatch)
                with stopwatch.timing("diagnosis"):
                    steps.diagnose(session, board, plan.cases, reference, probe_targets=True)
            else:
                for target in config.targets:
                    steps.record(session, recording, target, plan.cases, reference, lambda _: None)
    results = report(recording, session.out, problems, tallies=tallies)
    if score and results.verdict != "error" and results.complete:
        discard_weights(recording)
    return results


def score(session: Session, source: Recording) -> Results:
    """Score the answers in the recording `source` with the reference, and write the reports.

    The scores go into a copy of the recording in the session's output folder. Failures are
    diagnosed as far as the reference alone can, and no target is started. Raise `InputError` if the
    model, the LoRA adapter or the cases are not the ones that were recorded.
    """
    config, cache, progress = session.config, session.cache, session.progress
    problems, stopwatch, tallies = list[Problem](), Stopwatch(), Tallies()
    cases = cases_of_shard(cases_on_this_machine(source, config), config)
    recorded = recorded_identity(source)
    reference = session.open_reference(hub_commit(recorded))
    with tidying_up(reference, session.out, cache, progress):
        is_needed = config.reference != SELF_REFERENCE
        with starting_the_reference(config):
            with stopwatch.timing("reference"):
                now = of_model(reference.worker.identity if is_needed else None)
            if difference(of_model(recorded), now, "target"):
                raise InputError(
                    f"--model: {config.model} is not the model that {source.path} was recorded "
                    "for. Give the same files."
                )
            if difference(source.manifest, of_lora(reference.worker.lora_identity), "target"):
                raise InputError(
                    f"--lora: {source.path} was recorded with another adapter, or none. "
                    "Give the same files."
                )
            if is_needed:
                with stopwatch.timing("reference"):
                    foresee(reference, cases, config, cache, progress)
                    check_itself(reference, cases, config, cache)
            recording = beginning.for_scoring(
                source,
                cases,
                reference if is_needed else None,
                config=config,
                out=session.out,
                secrets=session.secrets,
                cache=cache,
                progress=progress,
            )
        board = Scoreboard(recording, config, progress)
        folder = source.path.parent
        with keeping_partial_results(recording, problems, stopwatch, reference, session.secrets):
            if config.stress:
                tallies = under_load.score(session, board, cases, reference, stopwatch, folder)
            else:
                _score_and_diagnose(session, board, cases, reference, stopwatch, folder)
    notes = *session.notes, *session.hub.notes, *notes_on_ignored_options(source, config)
    return report(recording, session.out, problems, notes, tallies)


def report(
    recording: Recording,
    out: Path,
    problems: Sequence[Problem] = (),
    notes: Sequence[str] = (),
    tallies: Tallies | None = None,
) -> Results:
    """Judge a recording by the policy stored in it, write the reports, and return the results.

    `problems` are the errors that stopped the run early, and `notes` are further remarks to show.
    `tallies` spares judging a long schedule's answers again.
    """
    results = results_of(recording, stopped_by=problems, tallies=tallies)
    results = replace(results, notes=(*results.notes, *notes))
    write_schedules(results)
    write_reports(out, results, {"": recording})
    return results


def _with_the_model(
    session: Session, plan: Plan, reference: CachedReference, is_needed: bool
) -> Plan:
    """Return the plan with the model's identity, and the session's notes and commit, in its header.

    `is_needed` says whether the reference will score this run. If the reference neither scores nor
    makes embeddings, a model on the hub has no identity until a target loads that model.
    """
    header = plan.header
    identity: str | None
    embeds = any(case.sends("embeddings") for case in plan.cases)
    if is_needed or embeds:
        # Note the reference's code now, since it could change while the targets run.
        identity, _ = reference.worker.identity, reference.worker.code
        whole = header.manifest | of_lora(reference.worker.lora_identity)
        whole |= of_embeddings(reference.manifest) if embeds else Manifest()
    else:
        files = session.model_files.of_model(session.config.model)
        whole, identity = header.manifest, files.identity if files else None
    header = replace(
        header,
        model_identity=identity,
        manifest=whole | of_model(identity),
        notes=(*session.notes, *session.hub.notes, *header.notes),
        commit=session.commit,
    )
    return replace(plan, header=header)


def _score_and_diagnose(
    session: Session,
    board: Scoreboard,
    cases: Sequence[Case],
    reference: CachedReference,
    stopwatch: Stopwatch,
    source: Path,
) -> None:
    """Score the answers of a recording that was copied from `source`, and diagnose any failures."""
    config = session.config
    queue = ScoringQueue(board.recording, reference, config, session.cache, board.enter, source)
    for target, case in itertools.product(config.targets, cases):
        queue.add(case, target)
    session.progress.begin("the reference", len(queue))
    with stopwatch.timing("reference"):
        queue.work()
    report_before_diagnosis(board, session.out, stopwatch)
    with stopwatch.timing("diagnosis"):
        steps.diagnose(session, board, cases, reference, probe_targets=False, source=source)


def _record_and_score(
    session: Session,
    board: Scoreboard,
    cases: Sequence[Case],
    reference: CachedReference,
    stopwatch: Stopwatch,
) -> None:
    """Record each target's answers, score them with the reference, and enter them on `board`.

    If the two sides may overlap, a second thread scores each case as soon as it is answered.
    Otherwise scoring starts when the last target has ended. A target with 4-bit activations is then
    started again, and its cases are entered as their layers are compared.
    """
    recording, config = board.recording, session.config
    to_trace = defaultdict[str, list[Case]](list)

    def on_scored(case: Case, target: Target) -> None:
        if needs_layers(recording, config, case, target):
            to_trace[target.label].append(case)
        else:
            board.enter(case, target)

    queue = ScoringQueue(recording, reference, config, session.cache, on_scored)
    is_overlapped, futures = overlaps(config, cases), list[Future[None]]()

    def work() -> None:
        with stopwatch.timing("reference"):
            queue.work()

    def on_case(target: Target, case: Case) -> None:
        queue.add(case, target)
        if is_overlapped:
            futures.append(pool.submit(work))

    with ThreadPoolExecutor(1, f"{threading.current_thread().name}/") as pool:
        try:
            for target in config.targets:
                done = functools.partial(on_case, target)
                steps.record(session, recording, target, cases, reference, done)
            session.progress.begin("the reference", len(config.targets) * len(cases) - board.count)
            for future in futures:
                future.result()
        except BaseException:
            reference.worker.cancel()
            pool.shutdown(cancel_futures=True)
            raise
    work()
    for target in (each for each in config.targets if each.label in to_trace):
        with stopwatch.timing("reference"):
            steps.compare_layers(session, board, target, to_trace[target.label], reference)


def overlaps(config: Config, cases: Sequence[Case]) -> bool:
    """Return whether the reference will score these cases while the targets are still answering."""
    # Recording a case with embeddings needs the reference too, which serves one thread at a time.
    return may_overlap(config) and not any(case.sends("embeddings") for case in cases)
