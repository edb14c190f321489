"""Finds a recording's cases again, on the machine that scores it."""

from mm_conformance.cases.filling import as_recorded
from mm_conformance.cases.model import Case
from mm_conformance.cases.suite import load_suite
from mm_conformance.errors import InputError
from mm_conformance.recording.differences import difference
from mm_conformance.recording.file import Recording
from mm_conformance.recording.manifest import of_cases
from mm_conformance.settings.config import Config


def cases_on_this_machine(recording: Recording, config: Config) -> list[Case]:
    """Read from the case files, since a recording holds no media and its paths are not trusted."""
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
