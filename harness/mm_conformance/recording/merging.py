"""Joins the shards of one run into the recording that an unsharded run would have written."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mm_conformance.cases.suite import parse_shard
from mm_conformance.config import Config
from mm_conformance.errors import InputError
from mm_conformance.recording.entries import Header, ReferenceLoaded, TargetLoaded
from mm_conformance.recording.file import Recording


def essentials(header: Header) -> dict[str, Any]:
    """What must be equal for two recordings to be parts of one run."""
    config: Config = header.config
    return {
        "the cases": (header.cases_digest, header.selected),
        "the model": (config.model, header.model_identity, config.layers),
        # Variables and interpreters say where a target runs, which differs between runners.
        "the target": [replace(target, python=None, env={}) for target in config.targets],
        "the reference": config.reference,
        "--repeat": config.repeat,
    }


def check_shards(shards: Sequence[Recording]) -> None:
    first = shards[0]
    numbers = [parse_shard(shard.header.config.shard or "1/1") for shard in shards]
    for shard, (_, count) in zip(shards, numbers, strict=True):
        ours = {**_traits(first), "the number of shards": numbers[0][1]}
        theirs = {**_traits(shard), "the number of shards": count}
        for name in ours:
            if ours[name] != theirs.get(name, ours[name]):
                raise InputError(
                    f"{first.path} and {shard.path} differ in {name}. Merge the shards of one run."
                )
    count, seen = numbers[0][1], Counter(index for index, _ in numbers)
    for index in range(1, count + 1):
        if seen[index] != 1:
            problem = "is given more than once" if seen[index] else "is missing"
            raise InputError(f"shard {index}/{count} {problem}. Give each shard's recording once.")


def merge(shards: Sequence[Recording], path: Path) -> Recording:
    header = shards[0].header
    whole = replace(header, config=replace(header.config, shard=None), planned=header.selected)
    merged = Recording.create(path, whole)
    for shard in shards:
        for entry in shard.all_entries():
            if not isinstance(entry, Header):
                merged.append(entry)
    return merged


def target_traits(loaded: TargetLoaded) -> object:
    info = loaded.info
    return loaded.identity, info.device.partition(":")[0], info.dtype, info.versions


def _traits(shard: Recording) -> dict[str, Any]:
    return {
        **essentials(shard.header),
        "the policy": shard.header.config.policy,
        **{f"the engine of {t.target}": target_traits(t) for t in shard.of_type(TargetLoaded)},
        **{f"the versions of {r.engine}": r.info.versions for r in shard.of_type(ReferenceLoaded)},
    }
