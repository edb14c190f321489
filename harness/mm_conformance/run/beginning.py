"""Puts in --out the recording that a command goes on with, holding only what is still true."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mm_conformance.errors import InputError
from mm_conformance.policy import Policy
from mm_conformance.recording import manifest
from mm_conformance.recording.entries import Header, Planned, ReferenceLoaded, TargetLoaded
from mm_conformance.recording.file import FILE_NAME, Recording
from mm_conformance.recording.manifest import Manifest
from mm_conformance.recording.merging import check_shards, merge
from mm_conformance.recording.provenance import manifest_of
from mm_conformance.run.out_folder import replacing_recording, set_aside_last_run
from mm_conformance.run.own_weights import carry_weights, find_weights, missing_weights
from mm_conformance.run.plan import Plan
from mm_conformance.run.session import Session


def begin(session: Session, plan: Plan, reference: Manifest | None, resume: bool) -> Recording:
    """For `run` and `record`. `reference` is None where nothing will be scored."""
    header, path = plan.header, session.out / FILE_NAME
    if resume and path.exists() and _has_a_header(path):
        earlier = Recording.open(path, session.secrets)
        assert header.manifest is not None
        found = manifest.difference(
            manifest_of(earlier), header.manifest, "share", "cases", "target"
        )
        if found:
            raise InputError(
                f"--resume: {path} was begun with a difference in {found}. "
                "Undo that change, or run again without --resume."
            )
        first = earlier.header
        header = replace(
            header,
            date=first.date or header.date,
            model_identity=header.model_identity or first.model_identity,
            manifest=(first.manifest or Manifest()) | header.manifest,
        )
        recording = _continued(
            session, earlier, header, _has_other_scores(session, earlier, reference)
        )
    else:
        set_aside_last_run(session.out)
        recording = Recording.create(path, header, session.secrets)
    for case in plan.cases:
        if recording.case(case.id) is None:
            recording.append(Planned(case.id, case))
    return recording


def for_scoring(session: Session, source: Recording, reference: Manifest | None) -> Recording:
    config, header = session.config, source.header
    is_stale = _has_other_scores(session, source, reference)
    for name in (loaded.weights for loaded in source.of_type(TargetLoaded) if is_stale):
        if name and not find_weights(name, [source.path.parent], session.cache):
            raise InputError(f"{source.path}: {missing_weights(name)}")
    recorded = replace(header.config, policy=config.policy, reference=config.reference)
    named = Manifest(reference=manifest.of_settings(config).reference)
    header = replace(header, config=recorded, manifest=header.manifest and header.manifest | named)
    return _continued(session, source, header, is_stale)


def for_judging(source: Recording, policy: Policy, out: Path) -> Recording:
    """So that `out` holds the recording that its reports are about, with their policy."""
    carry_weights(source, out)
    with replacing_recording(out) as draft:
        config = replace(source.header.config, policy=policy)
        source.write_copy(draft, replace(source.header, config=config))
    return Recording.open(out)


def merged(shards: Sequence[Recording], policies: Sequence[Policy], out: Path) -> Recording:
    check_shards(shards, policies)
    if any(shard.path.resolve() == (out / FILE_NAME).resolve() for shard in shards):
        raise InputError(f"--out: {out} holds one of the shards. Give another folder.")
    for shard in shards:
        carry_weights(shard, out)
    with replacing_recording(out) as draft:
        merge(shards, policies[0], draft)
    return Recording.open(out)


def _has_other_scores(session: Session, recording: Recording, reference: Manifest | None) -> bool:
    """Whether it was scored by a reference that is not known to be this one."""
    for loaded in recording.of_type(ReferenceLoaded):
        if reference is None:
            return True
        found = loaded.manifest and manifest.difference(loaded.manifest, reference, "reference")
        if found or not loaded.manifest:
            what = found.field if found else "the release"
            session.progress.say(f"Scoring again, with another reference. What differs is {what}.")
            return True
    return False


def _continued(session: Session, source: Recording, header: Header, is_stale: bool) -> Recording:
    with replacing_recording(session.out) as draft:
        source.write_copy(draft, header, with_scores=not is_stale)
    return Recording.open(session.out, session.secrets)


def _has_a_header(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline().endswith(b"\n")
