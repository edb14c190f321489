"""A recording's manifest, put together from its entries."""

from mm_conformance.recording import manifest
from mm_conformance.recording.entries import ReferenceLoaded, TargetLoaded
from mm_conformance.recording.file import Recording
from mm_conformance.recording.manifest import Manifest


def manifest_of(recording: Recording) -> Manifest:
    """For a recording of the first release, as much as can be told from what it holds."""
    whole = recording.header.manifest or _from_the_header(recording)
    for target in recording.of_type(TargetLoaded):
        whole |= target.manifest or manifest.of_engine(target.target, target.identity, target.info)
    for reference in recording.of_type(ReferenceLoaded):
        whole |= manifest.of_reference_versions(reference.info) | (reference.manifest or Manifest())
    return whole


def _from_the_header(recording: Recording) -> Manifest:
    header = recording.header
    cases = [recording.case(case_id) for case_id in header.planned]
    return (
        manifest.of_settings(header.config)
        # A case's digest has more fields now, so the header's own compares only among its like.
        | manifest.of_selection(header.selected, None)
        | Manifest(cases={"the cases' content": {"": header.cases_digest}})
        | (manifest.of_cases(filter(None, cases)) if all(cases) else Manifest())
        | manifest.of_model(header.model_identity)
        | manifest.of_adapters(header.adapters_digest)
    )
