"""The functions that `mm_conformance` exports."""

import functools
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from mm_conformance.cases.kept_assets import downloading
from mm_conformance.cases.model import Case
from mm_conformance.cases.shards import cases_of_shard
from mm_conformance.cases.suite import load_selection
from mm_conformance.recording.file import Recording
from mm_conformance.recording.several import folders_in
from mm_conformance.recording.superseded import refuse_superseded
from mm_conformance.reports.outcome import results_of
from mm_conformance.reports.progress import Progress
from mm_conformance.results.joining import joined
from mm_conformance.results.run import Results
from mm_conformance.run.interruption import interruptible
from mm_conformance.run.loaded_engines import without_engines
from mm_conformance.run.models import for_its_model, narrowed_models, run_all
from mm_conformance.run.out_folder import claimed
from mm_conformance.run.session import open_session
from mm_conformance.settings.config import Config
from mm_conformance.settings.loading import checked_settings
from mm_conformance.settings.policy import Policy
from mm_conformance.worker.client import Launch, Worker

_NOT_RESUMED = "Nothing was resumed, since an engine that is already loaded can change unseen."


def load_cases(config: Config) -> list[Case]:
    """Return the cases that a run would take, with their media checked. No model is loaded.

    If the config has several `models`, each case's id begins with its model's name and a slash.
    Raise `InputError` if the config or a case is bad.
    """
    config = checked_settings(Config, without_engines(config)[0])
    if not config.models:
        return cases_of_shard(load_selection(config).cases, config)
    models, _ = narrowed_models(config.models)
    return [replace(c, id=f"{m.name}/{c.id}") for m in models for c in load_cases(m)]


def run_cases(
    config: Config, out: str | os.PathLike[str], *, resume: bool = False, quiet: bool = False
) -> Results:
    """Run the config's cases on its targets and judge them, as `mm-conformance run` does.

    The recording and the reports are written to the folder `out`. `resume` goes on with the
    recording there, unless an engine is already loaded. `quiet` prints no progress.

    It raises `InputError` for bad input that is found before a model loads. Whatever goes wrong
    later is in the results. An interruption is raised after partial reports are written.
    """
    return run_with(config, Path(out), Worker, resume=resume, quiet=quiet)


def run_with(
    config: Config,
    out: Path,
    start_worker: Callable[[Launch], Worker],
    *,
    resume: bool = False,
    quiet: bool = False,
) -> Results:
    """Do what `run_cases` does, with the workers that `start_worker` returns."""
    progress = Progress(None if quiet else sys.stdout)
    with (
        interruptible() as signalled,
        claimed(out, records_afresh=not resume, resumes=resume),
        downloading(progress.say),
    ):
        try:
            config, engines = without_engines(config)
            config = checked_settings(Config, config)
            notes = [_NOT_RESUMED] if resume and engines else []
            opening = functools.partial(open_session, start_worker=start_worker, engines=engines)
            results = run_all(
                config,
                out,
                progress,
                signalled,
                notes,
                resume=resume and not engines,
                opening=opening,
            )
        finally:
            progress.finish()
    if signalled.is_set():
        raise KeyboardInterrupt
    return results


def judge_recording(recording: str | os.PathLike[str], policy: Policy | None = None) -> Results:
    """Judge a recording, given its file or its folder, and write nothing.

    If `policy` is None, the policy that the recording was made with is used. The folder of a run of
    several models gives their joined results. Raise `InputError` if the recording is marked as out
    of date, which happens when a later command was to replace it but stopped first.
    """
    refuse_superseded(Path(recording))
    if folders := folders_in(Path(recording)):
        return joined({name: judge_recording(own, policy) for name, own in folders.items()})
    source = Recording.open(Path(recording))
    return results_of(source, policy and for_its_model(checked_settings(Policy, policy), source))
