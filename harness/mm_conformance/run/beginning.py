"""Creates in the output folder the recording that a command will work on.

The recording is new, or is a copy of earlier recordings without the entries that are outdated.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from mm_conformance.cases.model import Case
from mm_conformance.errors import InputError
from mm_conformance.judge.whole import judge_whole
from mm_conformance.recording import manifest
from mm_conformance.recording.differences import difference
from mm_conformance.recording.entries import (
    Crash,
    Entry,
    Failure,
    Halt,
    Header,
    Planned,
    Preview,
    ReferenceLoaded,
    TargetLoaded,
    depends_on_reference,
)
from mm_conformance.recording.file import FILE_NAME, Recording
from mm_conformance.recording.manifest import Manifest
from mm_conformance.recording.merging import check_shards, cut_shard, merge
from mm_conformance.recording.superseded import was_to_be_replaced
from mm_conformance.reports.progress import Progress
from mm_conformance.run.earlier_recordings import PREVIOUS
from mm_conformance.run.out_folder import replacing_recording, set_aside_last_run
from mm_conformance.run.own_weights import carry_weights, find_weights, missing_weights
from mm_conformance.run.plan import Plan
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.settings.config import Config
from mm_conformance.storage.cache import Cache
from mm_conformance.storage.own_files import is_run_output
from mm_conformance.storage.redaction import masked


def begin(
    plan: Plan,
    reference: CachedReference | None,
    out: Path,
    secrets: tuple[str, ...],
    progress: Progress,
    *,
    resume: bool,
) -> Recording:
    """Return the recording for `run` or `record`: a new one, or with `resume` the earlier one.

    `reference` is None if no reference will score the answers. A resumed recording loses its scores
    unless they are known to come from this same reference. With `resume`, a new recording is begun
    if there is none to resume, and `InputError` is raised if the recording was begun with other
    settings. Before a new recording is begun, any old one is set aside. Each case that the
    recording lacks gets its `Planned` entry.
    """
    header, path = plan.header, out / FILE_NAME
    if earlier := _to_resume(out, header, secrets, progress) if resume else None:
        first = earlier.header
        header = replace(
            header,
            date=first.date or header.date,
            model_identity=header.model_identity or first.model_identity,
            manifest=first.manifest | header.manifest,
        )
        is_stale = _has_other_scores(earlier, reference, progress)

        def keeps(entry: Entry) -> bool:
            return not isinstance(entry, Halt) and not (is_stale and depends_on_reference(entry))

        recording = _continued(earlier, header, keeps, out, secrets)
        progress.say(f"--resume: the answers that {path} holds are not asked for again.")
    else:
        set_aside_last_run(out)
        recording = Recording.create(path, header, secrets)
    for case in plan.cases:
        if recording.case(case.id) is None:
            recording.append(Planned(case.id, case))
    return recording


def for_scoring(
    source: Recording,
    cases: Sequence[Case],
    reference: CachedReference | None,
    *,
    config: Config,
    out: Path,
    secrets: tuple[str, ...],
    cache: Cache,
    progress: Progress,
) -> Recording:
    """Copy the recording `source` to `out` for the `score` command, and return the copy.

    Scores from another reference are left out. With --shard, the copy keeps only `cases`.
    `reference` is None under `--reference self`. Raise `InputError` if a shard would replace the
    whole recording, or if scoring again needs a target's dequantised weights and those are missing.
    """
    header = source.header
    if config.shard and source.path.resolve() == (out / FILE_NAME).resolve():
        raise InputError(f"--out: {out} holds the whole recording. Give another folder.")
    is_stale = _has_other_scores(source, reference, progress)
    for name in (loaded.weights for loaded in source.of_type(TargetLoaded) if is_stale):
        if name and not find_weights(name, [source.path.parent], cache):
            raise InputError(f"{source.path}: {missing_weights(name)}")
    recorded = replace(
        header.config,
        policy=config.policy,
        reference=config.reference,
        reference_options=masked(config.reference_options),
        reference_device=config.reference_device,
        embed_media=config.embed_media,
        show_requests=config.show_requests,
    )
    named = Manifest(reference=manifest.of_settings(config).reference)
    header = replace(header, config=recorded, manifest=header.manifest | named)
    header, is_shared = cut_shard(header, cases, config.shard) if config.shard else (header, None)

    def keeps(entry: Entry) -> bool:
        is_outdated = depends_on_reference(entry) and (is_stale or isinstance(entry, Halt))
        if isinstance(entry, Preview) and not config.embed_media:
            return False
        return not is_outdated and (is_shared is None or is_shared(entry))

    return _continued(source, header, keeps, out, secrets)


def for_judging(source: Recording, config: Config, out: Path) -> Recording:
    """Copy the recording to `out` with `config` in its header, and return the copy to be judged.

    Files of dequantised weights that lie beside the recording are linked or copied too.
    """
    carry_weights(source, out)
    with replacing_recording(out, [source.path]) as draft:
        source.write_copy(draft, replace(source.header, config=config))
    return Recording.open(out)


def merged(shards: Sequence[Recording], configs: Sequence[Config], out: Path) -> Recording:
    """Join the shards' recordings into one recording in `out`, and return that recording.

    `configs` has, for each shard, the config by which that shard would be judged. Raise
    `InputError` if the shards are not all those of one run, or if `out` holds one of them.
    """
    check_shards(shards, [config.policy for config in configs])
    if any(shard.path.resolve() == (out / FILE_NAME).resolve() for shard in shards):
        raise InputError(f"--out: {out} holds one of the shards. Give another folder.")
    for shard in shards:
        carry_weights(shard, out)
    with replacing_recording(out, [shard.path for shard in shards]) as draft:
        merge(shards, configs[0], draft)
    return Recording.open(out)


def _to_resume(
    out: Path, now: Header, secrets: tuple[str, ...], progress: Progress
) -> Recording | None:
    """Return the recording in `out` that --resume continues, or None to start afresh.

    `now` is the header of the present run. Raise `InputError` if the folder's recording was begun
    with other settings. A run normally cannot be resumed once a command without --resume has
    followed it. But if that command was refused, as for a mistyped flag, the earlier run is still
    resumed if it has cases left to ask or a crash to keep.
    """
    path, was_refused = out / FILE_NAME, was_to_be_replaced(out)
    source = out / PREVIOUS if was_refused and not path.exists() else path
    if source.exists() and is_run_output(source) and _has_a_header(source):
        earlier = Recording.open(source, secrets)
        found = _difference(earlier, now)
        if not found and (not was_refused or _is_worth_keeping(earlier, now)):
            return earlier
        if found and source == path:
            raise InputError(
                f"--resume: {path} was begun with a difference in {found}. Undo that change, or "
                "run again without --resume."
            )
    progress.say(
        f"--resume: {out} has no recording of this run, so the run starts from the beginning."
    )
    return None


def _is_worth_keeping(earlier: Recording, now: Header) -> bool:
    """Return whether the earlier recording has cases left to ask, or a target's failure to keep.

    A failure here is no wrong answer. It is a crash while loading, or a crash, hang or refusal that
    leaves a case in error under the policy in `now`.
    """
    cases = judge_whole(earlier, now.config.policy).cases
    in_error = (e for case in cases if case.status == "error" for e in earlier.entries_of(case.id))
    has_crashed = any(isinstance(entry, Failure) and entry.side == "target" for entry in in_error)
    is_unasked = any(not case.finished and not case.trouble for case in cases)
    return has_crashed or is_unasked or any(c.during == "loading" for c in earlier.of_type(Crash))


def _difference(earlier: Recording, now: Header) -> object:
    """Return what keeps a run with the header `now` from resuming `earlier`, or None.

    That is another release, a shorter case timeout, or a difference in the manifest outside the
    reference's part. The result is meant to be printed in a message.
    """
    if earlier.header.version != now.version:
        return f"the version of mm-conformance, which was {earlier.header.version}"
    if now.config.case_timeout < earlier.header.config.case_timeout:
        return "--case-timeout, which was longer"
    parts: tuple[manifest.Part, ...] = "share", "cases", "target"
    return difference(earlier.manifest, now.manifest, *parts)


def _has_other_scores(
    recording: Recording, reference: CachedReference | None, progress: Progress
) -> bool:
    """Return whether the recording was scored by a reference not known to equal `reference`.

    If `reference` is None, any earlier reference counts. To compare the two, this may load the
    reference, and releases it again. If they differ, the user is told how.
    """
    earlier = [loaded.manifest for loaded in recording.of_type(ReferenceLoaded)]
    if not earlier or reference is None:
        return bool(earlier)
    now = reference.manifest
    reference.release()  # Reading the manifest may have loaded it, and a target needs the memory.
    for then in earlier:
        found = difference(then, now, "reference")
        if then != now:
            what = found.what if found else "the release, or the files that it reads"
            progress.say(f"Scoring again, with another reference. What differs is {what}.")
            return True
    return False


def _continued(
    source: Recording,
    header: Header,
    keeps: Callable[[Entry], bool],
    out: Path,
    secrets: tuple[str, ...],
) -> Recording:
    """Copy `source` to `out` with `header` and the entries that `keeps` accepts, and open it."""
    with replacing_recording(out, [source.path]) as draft:
        source.write_copy(draft, header, keeps)
    return Recording.open(out, secrets)


def _has_a_header(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline().endswith(b"\n")
