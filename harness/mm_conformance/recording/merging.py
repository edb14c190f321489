"""Cuts a recording into shards, and joins shards into what an unsharded run would have written."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from mm_conformance.cases.model import Case
from mm_conformance.cases.shards import parse_shard
from mm_conformance.errors import InputError
from mm_conformance.recording import manifest
from mm_conformance.recording.differences import difference
from mm_conformance.recording.entries import (
    CaseEntry,
    Crash,
    Entry,
    EvidenceEntry,
    Halt,
    Header,
    Preview,
    Scheduled,
    Served,
    Time,
    preview_key,
)
from mm_conformance.recording.file import Recording
from mm_conformance.settings.config import Config
from mm_conformance.settings.policy import Policy


def cut_shard(
    header: Header, cases: Sequence[Case], text: str
) -> tuple[Header, Callable[[Entry], bool]]:
    """Return the header of one shard of a recording, and a filter for that shard's entries.

    `text` names the shard, such as `2/4`, and `cases` are the cases in the shard. If the recording
    is itself a shard, the new header numbers the part within the whole run. Only the first shard
    keeps the times and a diagnosis's probes and other evidence on groups of cases.
    """
    (outer, outer_count), (index, count) = map(parse_shard, (header.config.shard or "1/1", text))
    config = replace(header.config, shard=f"{(outer - 1) * count + index}/{outer_count * count}")
    own = manifest.of_cases(cases) | manifest.of_shard(config)
    ids = dict.fromkeys(case.id for case in cases)
    requests = (request for case in cases for request in case.requests)
    previews = {preview_key(a, each.resize_factor) for each in requests for a in each.assets}

    def is_shared(entry: Entry) -> bool:
        # Only the first shard gets these entries, or `merge` would count them several times.
        if isinstance(entry, Time | EvidenceEntry):
            return index == 1
        if isinstance(entry, Preview):
            return entry.key in previews
        return not isinstance(entry, CaseEntry) or entry.case in ids

    return replace(
        header, config=config, planned=tuple(ids), manifest=header.manifest | own
    ), is_shared


def check_shards(shards: Sequence[Recording], policies: Sequence[Policy]) -> None:
    """Raise `InputError` unless these recordings are all the shards of one run, each given once.

    `policies` has the policy by which each shard would be judged, and these must be equal too.
    """
    numbers = [parse_shard(shard.header.config.shard or "1/1") for shard in shards]
    manifests = [shard.manifest for shard in shards]
    # Every pair is compared, since a shard whose engine never started agrees with any engine.
    for one, other in itertools.combinations(range(len(shards)), 2):
        found = difference(manifests[one], manifests[other], "cases", "target", "reference")
        for what, differs in (
            (found, found),
            ("the policy", policies[one] != policies[other]),
            ("the number of shards", numbers[one][1] != numbers[other][1]),
        ):
            if differs:
                raise InputError(
                    f"{shards[one].path} and {shards[other].path} differ in {what}. "
                    "Merge the shards of one run."
                )
    count, seen = numbers[0][1], Counter(index for index, _ in numbers)
    for index in range(1, count + 1):
        if seen[index] != 1:
            problem = "is given more than once" if seen[index] else "is missing"
            raise InputError(f"shard {index}/{count} {problem}. Give each shard's recording once.")
    planned = Counter(case for shard in shards for case in shard.header.planned)
    for case, times in planned.items():
        if times > 1:
            raise InputError(
                f"several shards hold {case}. Merge shards that were all cut in one way."
            )


def merge(shards: Sequence[Recording], config: Config, path: Path) -> None:
    """Write the entries of all shards to `path` as one recording, with `config` in its header.

    A crash, halt or schedule that several shards hold is written once. The caller must have checked
    that the shards belong together.
    """
    header = shards[0].header
    config = replace(config, shard=None)
    whole = replace(
        header,
        config=config,
        planned=header.selected,
        model_identity=next(filter(None, (s.header.model_identity for s in shards)), None),
        notes=tuple(dict.fromkeys(note for shard in shards for note in shard.header.notes)),
        manifest=header.manifest
        | manifest.of_shard(config)
        | manifest.joined_cases(shard.manifest for shard in shards),
    )
    merged = Recording.create(path, whole)
    for shard in shards:
        # Shards that were cut from one recording all hold the same crashes, halts and schedules.
        schedules = {(each.target, each.shard) for each in merged.of_type(Scheduled)}
        for entry in shard.all_entries():
            is_told = isinstance(entry, Crash | Halt) and entry in merged.of_type(type(entry))
            if isinstance(entry, Scheduled | Served):
                is_told = (entry.target, entry.shard) in schedules
            if not isinstance(entry, Header) and not is_told:
                merged.append(entry)
