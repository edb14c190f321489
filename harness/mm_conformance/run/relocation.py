"""Finds a recording's cases again, on the machine that scores it."""

from mm_conformance.cases.model import Case
from mm_conformance.cases.suite import load_suite
from mm_conformance.config import Config
from mm_conformance.errors import InputError
from mm_conformance.recording.file import Recording


def cases_on_this_machine(recording: Recording, config: Config) -> list[Case]:
    """Read from the case files, since a recording holds no media and its paths are not trusted."""
    found = {case.id: case for case in load_suite(config)}
    for case_id in recording.header.planned:
        recorded = recording.case(case_id)
        if case_id not in found or (recorded and recorded.digest() != found[case_id].digest()):
            raise InputError(
                f"{recording.path}: the case {case_id} is missing here, or has changed. "
                "Check out the commit that was recorded, or name its cases with --cases."
            )
    return [found[case_id] for case_id in recording.header.planned]
