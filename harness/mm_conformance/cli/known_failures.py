"""Adapts a config file's known failures to cases that are named on the command line."""

import contextlib
import glob
import os
from collections.abc import Iterator
from dataclasses import replace

from mm_conformance.cases.discovery import CaseFile, discover
from mm_conformance.cases.subset import each_case_file
from mm_conformance.cases.suite import all_ids, patterns_that_match, selects
from mm_conformance.errors import InputError
from mm_conformance.settings.config import Config
from mm_conformance.settings.policy import KnownFailure


def for_named_cases(named: Config, own_cases: tuple[str, ...]) -> tuple[KnownFailure, ...]:
    """Return the known failures that apply to `named.cases`, the cases on the command line.

    The entries come from `named.policy`. They are written for the ids that cases have under
    `own_cases`, the files and folders that the config file lists. A case that is named by a deeper
    path has a shorter id, so its entry is rewritten. An entry for a case that was not named is left
    out. An entry that fits no case at all stays, so that the run reports the mistake, unless it may
    be meant for another model or for files that were not named.
    """
    entries = named.policy.known_failures
    if not entries or named.cases == own_cases:
        return entries
    own = replace(named, cases=own_cases)
    patterns, own_files, own_ids = [entry.case for entry in entries], [], set[str]()
    with contextlib.suppress(InputError):  # The config file's own cases need not be here.
        own_files, own_ids = discover(own.sources, own.allow_paths, own.prompts)[0], {*all_ids(own)}
    try:
        in_suite = dict(_ids_in_the_suite(named, own_files))
    except InputError:  # A run reports that itself, and judging needs no case files.
        return entries
    known_ids = own_ids | {*in_suite.values()}
    # An entry that matches nothing here need not be stale. It may be for another model's cases, or
    # the command may name single files where the config file names no cases.
    may_be_elsewhere = bool(named.name) or (not own_cases and all(map(os.path.isfile, named.cases)))
    elsewhere = set(patterns if may_be_elsewhere else patterns_that_match(patterns, own_ids))
    fitted = []
    for entry in entries:
        hits = {n for n, suite_id in in_suite.items() if selects(entry.case, suite_id, known_ids)}
        if hits != {n for n in in_suite if selects(entry.case, n, in_suite)}:
            fitted += [replace(entry, case=glob.escape(case_id)) for case_id in sorted(hits)]
        elif hits or entry.case not in elsewhere:
            fitted.append(entry)
    return tuple(fitted)


def _ids_in_the_suite(named: Config, own_files: list[CaseFile]) -> Iterator[tuple[str, str]]:
    """Yield, for each case named on the command line, its id there and its id in the config file.

    `named.cases` are the command line's cases, and `own_files` are the config file's. The two ids
    can differ, since an id is a path below the folder that was named. A case that is not among
    `own_files` has the same id twice.
    """
    own_ids = {os.path.realpath(file.path): file.id for file in own_files}
    for file in discover(named.sources, named.allow_paths, named.prompts)[0]:
        start = own_ids.get(os.path.realpath(file.path), file.id)
        yield from (
            (each.id, start + each.id.removeprefix(file.id)) for each in each_case_file([file])
        )
