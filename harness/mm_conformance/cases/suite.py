"""Loads every case of a run, and selects among them."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from mm_conformance.cases.assets import AssetFinder
from mm_conformance.cases.discovery import CaseFile, discover
from mm_conformance.cases.model import Case
from mm_conformance.cases.reading import read_case
from mm_conformance.config import Config
from mm_conformance.errors import InputError
from mm_conformance.jsonfile import suggest

_MOST_ERRORS_SHOWN = 20


@dataclass(frozen=True)
class Selection:
    cases: list[Case]
    """Those of all shards together."""
    found: tuple[str, ...]
    """The ids of all cases, selected or not."""
    excluded: tuple[str, ...]
    """The ids that would have been selected, but for --exclude."""
    notes: tuple[str, ...]


def load_selection(config: Config) -> Selection:
    files, unread = discover(config.cases, config.allow_paths)
    found = tuple(file.id for file in files)
    _check_patterns("--exclude", config.exclude, found)
    _check_patterns("--only", config.only, found)
    left_out = [file for file in files if _matches_any(file.id, config.exclude)]
    ids_left_out = {file.id for file in left_out}
    finder = AssetFinder(config.cache_path / "assets", config.allow_hosts)
    cases = _read_all([file for file in files if file.id not in ids_left_out], finder)
    # An excluded case may well be a broken one, so it is read only for its tags.
    wanted = [f for f in left_out if not config.only or _matches_any(f.id, config.only)]
    excluded = tuple(f.id for f in wanted if _may_have_tag(f, finder, config.tags))
    if excluded and not any(_is_chosen(case, config.only, config.tags) for case in cases):
        raise InputError("--exclude: it leaves no case to run. Narrow it.")
    only = [pattern for pattern in config.only if any(matches(c.id, pattern) for c in cases)]
    notes = (
        f"Not read, though among the cases: {', '.join(map(str, unread))}. A case is a .json "
        "file that is not hidden, and not named as a config or a schema is.",
    ) * bool(unread)
    return Selection(select(cases, only or config.only, config.tags), found, excluded, notes)


def load_suite(config: Config, ids: Collection[str] | None = None) -> list[Case]:
    """Every case that `config.cases` names, selected or not; or those of them with these ids."""
    finder = AssetFinder(config.cache_path / "assets", config.allow_hosts)
    files, _ = discover(config.cases, config.allow_paths)
    return _read_all([file for file in files if ids is None or file.id in ids], finder)


def matches(case_id: str, pattern: str) -> bool:
    pattern = unicodedata.normalize("NFC", pattern)  # As ids are.
    return case_id == pattern or fnmatchcase(case_id, pattern)


def select(cases: Sequence[Case], only: Sequence[str], tags: Sequence[str]) -> list[Case]:
    """Cases that match any pattern and have any tag. A case's modalities count as tags."""
    _check_patterns("--only", only, [case.id for case in cases])
    known_tags = {tag for case in cases for tag in all_tags(case)}
    for tag in tags:
        if tag not in known_tags:
            raise InputError(f"--tag: no case has {tag!r}. {suggest(tag, known_tags)}")
    chosen = [case for case in cases if _is_chosen(case, only, tags)]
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
    by_cost = sorted(cases, key=lambda case: (-cost(case), case.id))
    turns = [*range(1, count + 1), *range(count, 0, -1)]
    mine = {case.id for n, case in enumerate(by_cost) if turns[n % len(turns)] == index}
    return [case for case in cases if case.id in mine]


def _read_all(files: Sequence[CaseFile], finder: AssetFinder) -> list[Case]:
    """All broken ones are reported at once."""
    cases, errors = [], []
    for file in files:
        try:
            cases.append(read_case(file, finder))
        except InputError as error:
            errors.append(str(error))
    if len(errors) > _MOST_ERRORS_SHOWN:
        errors[_MOST_ERRORS_SHOWN:] = [f"...and {len(errors) - _MOST_ERRORS_SHOWN} more files."]
    if errors:
        raise InputError("\n".join(errors))
    return cases


def _check_patterns(flag: str, patterns: Sequence[str], ids: Sequence[str]) -> None:
    for pattern in patterns:
        if not any(matches(case_id, pattern) for case_id in ids):
            raise InputError(f"{flag}: {pattern!r} matches no case. `validate` lists their ids.")


def _matches_any(case_id: str, patterns: Sequence[str]) -> bool:
    return any(matches(case_id, pattern) for pattern in patterns)


def _is_chosen(case: Case, only: Sequence[str], tags: Sequence[str]) -> bool:
    has_tag = not tags or not set(tags).isdisjoint(all_tags(case))
    return has_tag and (not only or _matches_any(case.id, only))


def _may_have_tag(file: CaseFile, finder: AssetFinder, tags: Sequence[str]) -> bool:
    try:
        return not tags or _is_chosen(read_case(file, finder), (), tags)
    except InputError:
        return True


def cost(case: Case) -> int:
    pictures = sum(a.num_frames or 1 for request in case.requests for a in request.assets)
    return sum(request.max_tokens for request in case.requests) + 32 * pictures * case.tiles**2
