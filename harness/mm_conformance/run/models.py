"""Runs a command for each of several models in turn, and joins the results in one report."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mm_conformance.cases.suite import (
    all_ids,
    all_tags,
    load_selection,
    patterns_that_match,
    with_own_patterns,
)
from mm_conformance.errors import ConformanceError, InputError
from mm_conformance.recording.file import FILE_NAME, Recording
from mm_conformance.recording.several import folder_of, folders_in, model_folders, write_index
from mm_conformance.recording.superseded import MARK, refuse_superseded
from mm_conformance.reports.files import write_reports
from mm_conformance.reports.names import remove_reports
from mm_conformance.reports.progress import Progress
from mm_conformance.results.joining import joined
from mm_conformance.results.run import Results, unjudged
from mm_conformance.run import commands
from mm_conformance.run.out_folder import claimed, mark_superseded, set_aside_last_run
from mm_conformance.run.plan import make_plan
from mm_conformance.run.session import Session, open_session
from mm_conformance.settings.config import Config
from mm_conformance.settings.policy import Policy
from mm_conformance.storage.redaction import find_secrets, redact

Work = Callable[[Path], Results]
"""A function that runs a command for one model, and writes into the folder that it is given."""


def run_all(
    config: Config,
    out: Path,
    progress: Progress,
    signalled: threading.Event,
    notes: Sequence[str] = (),
    *,
    resume: bool = False,
    score: bool = True,
    opening: Callable[[Config, Path, Progress, Sequence[str]], Session] = open_session,
) -> Results:
    """Run each of the config's `models`, or the config itself if it lists none.

    Return the joined results. Once `signalled` is set, no further model is started. With `score`
    off, the answers are only recorded. If the config lists `models`, each writes to a subfolder of
    `out`, and an error in one model becomes a problem in the results instead of raising.
    `opening` makes each model's session.
    """

    def run(model: Config, folder: Path) -> Results:
        session = opening(model, folder, progress, notes)
        try:
            results = commands.run(session, resume=resume, score=score)
        except InputError:
            if resume:
                mark_superseded(folder, by_resuming=True)
            raise
        if resume and any(problem.bad_input for problem in results.problems):
            # The engine has changed, so its answers so far are outdated.
            mark_superseded(folder, by_resuming=True)
        return results

    if not config.models:
        return run(config, out)
    models, left_out = checked_models(config.models)
    if any(model.has_private_requests for model in models):
        models = [replace(model, beside_private_requests=True) for model in models]
    works = {str(model.name): functools.partial(run, model) for model in models}
    return _one_by_one(out, works, progress, signalled, goes_on=resume, notes=left_out)


def from_recordings(
    paths: Sequence[Path],
    out: Path,
    work: Callable[[Sequence[Path], Path], Results],
    progress: Progress,
    signalled: threading.Event,
) -> Results:
    """Call `work` for each model that the recordings hold, and return the joined results.

    `paths` are recordings or their folders, such as the shards of one run. `work` gets one model's
    recording from each path, and the folder to write to. Recordings of a single model go to `work`
    as they are, with `out`. Raise `InputError` if a recording is marked as superseded, or if the
    recordings list different models.
    """
    for path in paths:
        refuse_superseded(path)
    # A pattern such as shards/**/recording.jsonl also finds each model's own recording.
    listed = {(own / FILE_NAME).resolve() for path in paths for own in folders_in(path).values()}
    paths = [path for path in paths if not {path.resolve(), path.resolve() / FILE_NAME} & listed]
    each = list(map(folders_in, paths))
    if not any(each):
        return work(paths, out)
    for path, folders in zip(paths, each, strict=True):
        if folders.keys() != each[0].keys():
            raise InputError(
                f"{paths[0]} and {path} differ in their models. Merge one run's shards."
            )
    works = {name: functools.partial(work, [folders[name] for folders in each]) for name in each[0]}
    is_in_place = any(
        folder.resolve() == folder_of(out, name).resolve()
        for folders in each
        for name, folder in folders.items()
    )
    return _one_by_one(out, works, progress, signalled, goes_on=is_in_place)


def for_its_model(policy: Policy, recording: Recording) -> Policy:
    """Return the policy without the known failures that match only other models' cases.

    In a run of several models, such entries would otherwise look stale in this model's recording.
    If the other models' recordings cannot be read, each entry that matches no case of this model is
    dropped. The policy of a run without `models` is returned as it is.
    """
    header, folder = recording.header, recording.path.parent.resolve()
    if not header.config.name:
        return policy
    patterns = [e.case for e in policy.known_failures]
    siblings = model_folders(folder.parent.parent)
    # Without the other models' recordings, any entry might be for another model.
    others = set(patterns)
    if folder in siblings:
        with contextlib.suppress(InputError):
            suites = [Recording.open(each).header.suite for each in siblings if each != folder]
            others = set(patterns_that_match(patterns, itertools.chain(*suites)))
    others -= set(patterns_that_match(patterns, header.suite))
    known = tuple(entry for entry in policy.known_failures if entry.case not in others)
    return replace(policy, known_failures=known)


def checked_models(models: Sequence[Config]) -> tuple[list[Config], list[str]]:
    """Return the models that have a case to run, and a note on each model that has none.

    Each model's run is planned once, so that `InputError` is raised for wrong settings before any
    model starts. The configs are those of `narrowed_models`.
    """
    narrowed, notes = narrowed_models(models)
    for model in narrowed:
        try:
            make_plan(model)
        except InputError as error:
            raise InputError(f"{model.name}: {error}") from None
    return narrowed, notes


def narrowed_models(models: Sequence[Config]) -> tuple[list[Config], list[str]]:
    """Return each model's config with only the patterns and tags that fit its own cases.

    A pattern or tag that fits no model is kept in all, so that loading the cases reports it. A
    model for which --only or --tag chooses no case is left out, and gets a note in the second list.
    Raise `InputError` if that leaves no model.
    """
    narrowed, notes = [], []
    tags = [_tags_of(model) for model in models]
    for model, own, own_tags in zip(models, with_own_patterns(models), tags, strict=True):
        others = set().union(*tags) - own_tags
        fit = replace(own, tags=tuple(tag for tag in model.tags if tag not in others))
        if (model.only and not fit.only) or (model.tags and not fit.tags):
            notes.append(
                f"{model.name} was not run, since --only or --tag chooses none of its cases."
            )
        else:
            narrowed.append(fit)
    if not narrowed:
        raise InputError("no case matches both --only and --tag. Widen one of them.")
    return narrowed, notes


def _one_by_one(
    out: Path,
    works: Mapping[str, Work],
    progress: Progress,
    signalled: threading.Event,
    *,
    goes_on: bool,
    notes: Sequence[str] = (),
) -> Results:
    """Do each model's work in the model's own subfolder of `out`, and write one joined report.

    `goes_on` says that the work continues from the recordings in `out`. Otherwise those recordings
    are set aside before any model starts. A `ConformanceError` in one model becomes a problem in
    the results, and does not stop the other models. Once `signalled` is set, no further model is
    started.
    """
    folders = {name: folder_of(out, name) for name in works}
    if goes_on and (others := folders_in(out).keys() - works.keys()):
        raise InputError(
            f"--out: {out} also holds {', '.join(sorted(others))}. Go on with all of its models, "
            "or give another folder."
        )
    listed = folders_in(out) if goes_on else {}
    if not listed and (out / FILE_NAME).exists():
        set_aside_last_run(out)
    for name, folder in folders.items():
        # What the index does not list is left over from some run before the last.
        if not goes_on or (name not in listed and (folder / FILE_NAME).exists()):
            set_aside_last_run(folder)
    write_index(out, works)
    (out / MARK).unlink(missing_ok=True)
    parts, recordings = {}, {}
    for name, work in works.items():
        try:
            if signalled.is_set():
                raise KeyboardInterrupt
            progress.say(f"== {name}")
            with claimed(folders[name]):
                parts[name] = work(folders[name])
            recordings[name] = Recording.open(folders[name])
        except (ConformanceError, KeyboardInterrupt) as error:
            text = (
                redact(str(error), find_secrets())
                or "the run was interrupted. Go on with --resume."
            )
            parts[name] = unjudged(text, bad_input=isinstance(error, InputError))
        # One model's reports are removed, so that nothing mistakes them for the whole run's.
        with contextlib.suppress(InputError):
            remove_reports(folders[name])
    results = joined(parts)
    results = replace(results, notes=(*results.notes, *notes))
    write_reports(out, results, recordings)
    return results


def _tags_of(model: Config) -> set[str]:
    """Return the tags of the model's cases, apart from excluded cases.

    `--only` and `--tag` do not narrow the cases here. The set is empty if the config has no `tags`
    to choose cases by.
    """
    if not model.tags:
        return set()
    everything = replace(
        model, only=(), tags=(), exclude=patterns_that_match(model.exclude, all_ids(model))
    )
    return {tag for case in load_selection(everything).cases for tag in all_tags(case)}
