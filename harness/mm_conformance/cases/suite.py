"""Loads every case of a run, and selects among them."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from mm_conformance.cases.assets import AssetFinder
from mm_conformance.cases.discovery import discover
from mm_conformance.cases.model import Case
from mm_conformance.cases.reading import read_case
from mm_conformance.config import Config
from mm_conformance.errors import InputError
from mm_conformance.jsonfile import suggest

_MOST_ERRORS_SHOWN = 20


def load_suite(config: Config) -> list[Case]:
    """Every case that `config.cases` names. All broken ones are reported at once."""
    finder = AssetFinder(config.cache_path / "assets", config.allow_hosts)
    cases, errors = [], []
    for file in discover(config.cases, config.allow_paths):
        try:
            cases.append(read_case(file, finder))
        except InputError as error:
            errors.append(str(error))
    if len(errors) > _MOST_ERRORS_SHOWN:
        errors[_MOST_ERRORS_SHOWN:] = [f"...and {len(errors) - _MOST_ERRORS_SHOWN} more files."]
    if errors:
        raise InputError("\n".join(errors))
    return cases


def matches(case_id: str, pattern: str) -> bool:
    return case_id == pattern or fnmatchcase(case_id, pattern)


def select(cases: Sequence[Case], only: Sequence[str], tags: Sequence[str]) -> list[Case]:
    """Cases that match any pattern and have any tag. A case's modalities count as tags."""
    for pattern in only:
        if not any(matches(case.id, pattern) for case in cases):
            raise InputError(f"--only: {pattern!r} matches no case. `validate` lists their ids.")
    known_tags = {tag for case in cases for tag in all_tags(case)}
    for tag in tags:
        if tag not in known_tags:
            raise InputError(f"--tag: no case has {tag!r}. {suggest(tag, known_tags)}")
    chosen = [
        case
        for case in cases
        if (not only or any(matches(case.id, pattern) for pattern in only))
        and (not tags or set(all_tags(case)) & set(tags))
    ]
    if not chosen:
        raise InputError("no case matches both --only and --tag. Widen one of them.")
    return chosen


def all_tags(case: Case) -> list[str]:
    return sorted({*case.tags, *(case.modalities or ["text"])})


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard: {text!r} is not I/N with I from 1 to N. Write it as 2/4.")
    return int(match[1]), int(match[2])


def shard(cases: Sequence[Case], text: str | None) -> list[Case]:
    """Deal the cases out, costliest first, so that both counts and work are even."""
    if text is None:
        return list(cases)
    index, count = parse_shard(text)
    if count > len(cases):
        raise InputError(f"--shard: {count} shards for {len(cases)} cases. Use fewer.")
    by_cost = sorted(cases, key=lambda case: (-_cost(case), case.id))
    turns = [*range(1, count + 1), *range(count, 0, -1)]
    mine = {case.id for n, case in enumerate(by_cost) if turns[n % len(turns)] == index}
    return [case for case in cases if case.id in mine]


def _cost(case: Case) -> int:
    pictures = sum(a.num_frames or 1 for request in case.requests for a in request.assets)
    return sum(request.max_tokens for request in case.requests) + 32 * pictures * case.tiles**2
