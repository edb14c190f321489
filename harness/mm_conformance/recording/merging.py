"""Joins the shards of one run into the recording that an unsharded run would have written."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mm_conformance.cases.suite import parse_shard
from mm_conformance.errors import InputError
from mm_conformance.policy import Policy
from mm_conformance.recording import manifest
from mm_conformance.recording.entries import Header
from mm_conformance.recording.file import Recording
from mm_conformance.recording.provenance import manifest_of


def check_shards(shards: Sequence[Recording], policies: Sequence[Policy]) -> None:
    """`policies` are those that each would be judged by."""
    numbers = [parse_shard(shard.header.config.shard or "1/1") for shard in shards]
    manifests = list(map(manifest_of, shards))
    # Every pair, since a shard whose engine never started agrees with any other about it.
    for one, other in itertools.combinations(range(len(shards)), 2):
        is_old = [shards[n].header.manifest is None for n in (one, other)]
        for what, differs in (
            ("the release that wrote them", is_old[0] != is_old[1]),
            (found := _difference(manifests[one], manifests[other]), found),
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


def merge(shards: Sequence[Recording], policy: Policy, path: Path) -> None:
    header = shards[0].header
    config = replace(header.config, shard=None, policy=policy)
    whole = replace(
        header,
        config=config,
        planned=header.selected,
        model_identity=next(filter(None, (s.header.model_identity for s in shards)), None),
        notes=tuple(dict.fromkeys(note for shard in shards for note in shard.header.notes)),
    )
    if header.manifest:
        cases = manifest.joined_cases(map(manifest_of, shards))
        unsharded = manifest.Manifest(
            share={"--shard": manifest.of_settings(config).share["--shard"]}
        )
        whole = replace(whole, manifest=header.manifest | unsharded | cases)
    merged = Recording.create(path, whole)
    for shard in shards:
        for entry in shard.all_entries():
            if not isinstance(entry, Header):
                merged.append(entry)


def _difference(one: manifest.Manifest, other: manifest.Manifest) -> manifest.Difference | None:
    return manifest.difference(one, other, "cases", "target", "reference")
