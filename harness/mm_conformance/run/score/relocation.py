"""Matches a recording with the cases, model and options on the machine that scores it."""

from collections.abc import Iterator

from mm_conformance.cases.filling import as_recorded
from mm_conformance.cases.model import Case
from mm_conformance.cases.suite import load_suite
from mm_conformance.errors import InputError
from mm_conformance.recording.differences import difference
from mm_conformance.recording.entries import TargetLoaded
from mm_conformance.recording.file import Recording
from mm_conformance.recording.manifest import of_cases
from mm_conformance.settings.config import Config


def cases_on_this_machine(recording: Recording, config: Config) -> list[Case]:
    """Load the recording's cases from the case files on this machine.

    Raise `InputError` if a case is missing or has changed. The case files are needed because a
    recording holds no media, and its paths are not trusted.
    """
    planned = recording.header.planned
    found = {case.id: case for case in load_suite(config, set(planned))}
    changed = difference(recording.manifest, of_cases(found.values()), "share")
    missing = [f"the case {case_id}" for case_id in planned if case_id not in found]
    if changed or missing:
        raise InputError(
            f"{recording.path}: {changed.what if changed else missing[0]} is missing here, or "
            "has changed. Check out the commit that was recorded, or name its cases with --cases."
        )
    return [as_recorded(found[case_id], recording.case(case_id)) for case_id in planned]


def notes_on_ignored_options(source: Recording, config: Config) -> Iterator[str]:
    """Yield a note if the recording has reference options that `config` lacks.

    An option can name code to run, so options are never taken from a recording.
    """
    if names := sorted({*source.header.config.reference_options} - {*config.reference_options}):
        yield (
            f"Recorded with --reference-option {', '.join(names)}, and scored without. "
            "`score` takes options only from its own flags and config file."
        )


def recorded_identity(recording: Recording) -> str | None:
    """Return the hash or hub commit of the model that was recorded, or None if it is unknown.

    The `record` command may learn a hub model's commit only from a target that runs that model.
    """
    header = recording.header
    same = {t.label for t in header.config.targets if t.model in (None, header.config.model)}
    known = (t.identity for t in recording.of_type(TargetLoaded) if t.target in same)
    return header.model_identity or next(known, None)
