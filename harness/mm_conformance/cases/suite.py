"""Loads every case of a run, and selects among them."""

import glob
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from mm_conformance.cases.assets import AssetFinder
from mm_conformance.cases.discovery import CaseFile, discover
from mm_conformance.cases.model import Case
from mm_conformance.cases.named_models import refuse_several_models, with_named_models
from mm_conformance.cases.reading import read_case
from mm_conformance.cases.scheduling import BUNDLED
from mm_conformance.cases.subset import Drawn, draw, each_case_file
from mm_conformance.errors import InputError
from mm_conformance.inputs.schemas import suggest
from mm_conformance.protocol.sampling import FIELDS
from mm_conformance.settings.config import SERVING_SUITE, Config
from mm_conformance.storage.cache import ASSETS

_MOST_ERRORS_SHOWN = 20


@dataclass(frozen=True)
class Selection:
    """The cases that a run's options select, and what the reports need to know about the others."""

    cases: list[Case]
    """The selected cases, before they are divided among shards."""
    found: tuple[str, ...]
    """The ids of the cases that were found, selected or not. Of a JSONL file or a folder of media,
    only the sampled cases and some that a pattern names are listed.
    """
    excluded: tuple[str, ...]
    """The ids of the cases that would have been selected, but for --exclude."""
    notes: tuple[str, ...]
    """Sentences for the user about files that were not read and fields that were ignored."""
    unsampled: int = 0
    """The number of further cases that would have been selected if no sample had been drawn."""
    samples: tuple[str, ...] = ()
    """A sentence for the user about each file or folder of which only a sample was taken."""


def load_selection(config: Config, *, checks_every_line: bool = False) -> Selection:
    """Find and read the cases that the config selects by --only, --exclude, --tag and --sample.

    Raise `InputError` if a case is broken, a pattern or a tag fits no case, or no case is left.
    Every JSON case file that is not excluded is checked, selected or not. With `checks_every_line`,
    so is every JSONL line and media file. The cases are not yet divided among shards.
    """
    finder = AssetFinder(config.cache_path / ASSETS, config.allow_hosts)
    files, unread = _discovered(config)
    known = [entry.case for entry in config.policy.known_failures]
    exact = _exact_ids([*config.only, *config.exclude, *known], files)
    only, exclude = (
        tuple(glob.escape(pattern) if pattern in exact else pattern for pattern in patterns)
        for patterns in (config.only, config.exclude)
    )
    config = replace(config, only=only, exclude=exclude)
    drawn, named = _draw([f for f in files if f.kind != "case"], config, finder, checks_every_line)
    files = [*(file for file in files if file.kind == "case"), *drawn.files]
    found = tuple(dict.fromkeys([*(file.id for file in files), *named, *exact]))
    # A config that also serves `stress` may exclude some of the cases that only `stress` adds.
    _check_patterns("--exclude", [p for p in exclude if not is_only_for_stress(p, config)], found)
    _check_patterns("--only", config.only, found)
    left_out = [file for file in files if _matches_any(file.id, config.exclude)]
    ids_left_out = {file.id for file in left_out}
    cases = _read_all([file for file in files if file.id not in ids_left_out], finder)
    # An excluded case may well be a broken one, so it is read only for its tags.
    wanted = [f for f in left_out if not config.only or _matches_any(f.id, config.only)]
    excluded = tuple(f.id for f in wanted if _may_have_tag(f, finder, config.tags))
    excluded += tuple(case_id for case_id, is_excluded in named.items() if is_excluded)
    if excluded and not any(_is_chosen(case, config.only, config.tags) for case in cases):
        raise InputError("--exclude: it leaves no case to run. Narrow it.")
    only = tuple(pattern for pattern in only if any(matches(c.id, pattern) for c in cases))
    notes: tuple[str, ...] = ()
    if unread:
        notes += (
            f"These files lie among the cases, but were not read: {', '.join(map(str, unread))}. A "
            "case is a .json file that is not hidden, and whose name is not that of a config or "
            "a schema.",
        )
    cases = select(cases, only or config.only, config.tags)
    cases = _without_foreign_media(cases, files, config)
    refuse_several_models(cases, config)
    cases = with_named_models(cases, config)
    notes += tuple(_left_out_notes(cases, config))
    if finder.unreachable:
        notes += (
            "The host of some assets could not be reached, so the copies from `fetch` were used.",
        )
    unsampled = drawn.candidates - len(drawn.files)
    return Selection(cases, found, excluded, notes, unsampled, tuple(drawn.notes))


def _discovered(config: Config) -> tuple[list[CaseFile], list[Path]]:
    """Return the case files in the config's sources, and the files there that are not read."""
    files, unread = discover(config.sources, config.allow_paths, config.prompts)
    return [replace(file, as_sent=config.as_sent) for file in files], unread


def _without_foreign_media(
    cases: Sequence[Case], files: Sequence[CaseFile], config: Config
) -> list[Case]:
    """Leave out the cases that `stress` has added for a kind of media that no other case has.

    A user whose cases have no video may well have an engine that takes none. Nothing is left out if
    the user has asked for the added cases, by naming their suite or by choosing only them.
    """
    added = {file.id for file in files if file.source == SERVING_SUITE}
    own = [case for case in cases if case.id not in added]
    if SERVING_SUITE in config.cases or not own:
        return list(cases)
    modalities = {modality for case in own for modality in case.modalities}
    return [case for case in cases if case.id not in added or case.modalities <= modalities]


def is_only_for_stress(pattern: str, config: Config) -> bool:
    """Return whether a pattern is for the cases that `stress` adds, in a run that is not one."""
    is_for_them = pattern.startswith("serving/") and any(matches(each, pattern) for each in BUNDLED)
    return is_for_them and not config.stress


def all_ids(config: Config) -> Iterator[str]:
    """Return the id of every case in the config's sources, selected or not."""
    files, _ = _discovered(config)
    return (file.id for file in each_case_file(files))


def patterns_that_match(patterns: Sequence[str], ids: Iterable[str]) -> tuple[str, ...]:
    """Return the shell-style patterns that equal or match at least one of the case ids."""
    found = {pattern for case_id in ids for pattern in patterns if matches(case_id, pattern)}
    return tuple(pattern for pattern in patterns if pattern in found)


def load_suite(config: Config, ids: Collection[str] | None = None) -> list[Case]:
    """Read every case in the config's sources, selected or not, or only those with these `ids`."""
    finder = AssetFinder(config.cache_path / ASSETS, config.allow_hosts)
    files, _ = _discovered(config)
    wanted = [file for file in each_case_file(files) if ids is None or file.id in ids]
    return _read_all(wanted, finder)


def matches(case_id: str, pattern: str) -> bool:
    """Return whether a case's id equals the pattern, or matches it as a shell-style wildcard."""
    pattern = unicodedata.normalize("NFC", pattern)  # Ids are in this form too.
    return case_id == pattern or fnmatchcase(case_id, pattern)


def selects(pattern: str, case_id: str, ids: Collection[str]) -> bool:
    """Return whether `pattern` equals `case_id`, or matches it as a shell-style wildcard.

    `ids` holds the ids of all cases. A pattern that is itself among them, such as `c[1]`, is no
    wildcard and selects only that case.
    """
    pattern = unicodedata.normalize("NFC", pattern)
    return case_id == pattern or (fnmatchcase(case_id, pattern) and pattern not in ids)


def _exact_ids(patterns: Sequence[str], files: Sequence[CaseFile]) -> list[str]:
    """Return the patterns that look like wildcards but are the id of a case, such as `c[1]`."""
    wild = {pattern for pattern in patterns if glob.escape(pattern) != pattern}
    return [file.id for file in each_case_file(files) if file.id in wild] if wild else []


def select(cases: Sequence[Case], only: Sequence[str], tags: Sequence[str]) -> list[Case]:
    """Return the cases that match any pattern of `only` and have any of the `tags`.

    An empty list sets no condition, and a case's modalities count as tags. Raise `InputError` if a
    pattern or a tag fits no case, or if no case is left.
    """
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
    """Return the case's tags together with its modalities, or with `text` if it has no media."""
    return sorted({*case.tags, *(case.modalities or ["text"])})


def _read_all(files: Sequence[CaseFile], finder: AssetFinder) -> list[Case]:
    """Read the files as cases, or raise a single `InputError` if any of them are broken.

    The error shows the first 20 broken files, and counts the rest.
    """
    cases, errors = [], []
    for file in files:
        try:
            cases.append(read_case(file, finder))
        except InputError as error:
            errors.append(str(error))
    _raise_all(errors, len(errors), "files")
    return cases


def _raise_all(errors: Sequence[str], count: int, what: str) -> None:
    """Raise one `InputError` that lists the first 20 `errors`, unless there are none.

    `count` is the total number of errors, and `what` is the plural noun for the broken things.
    """
    unshown = count - _MOST_ERRORS_SHOWN
    more = [f"...and {unshown} more {what}."] if unshown > 0 else []
    if errors:
        raise InputError("\n".join([*errors[:_MOST_ERRORS_SHOWN], *more]))


def _draw(
    files: Sequence[CaseFile], config: Config, finder: AssetFinder, checks_all: bool
) -> tuple[Drawn, dict[str, bool]]:
    """Select and sample the cases of JSONL files and media files in a single pass.

    Return the sample, and a dict of some ids. Each case that only --exclude kept out maps to True.
    The dict also has the first id that each pattern of --only, --exclude or a known failure
    matches, so that the pattern is not reported as matching nothing. Such an id otherwise maps to
    False.

    A case is read only if `checks_all` is set, its tags are needed, or its line is known to be
    broken. If any case that is read is broken and not excluded, a single `InputError` is raised at
    the end.
    """
    unmatched = {*config.only, *config.exclude, *(k.case for k in config.policy.known_failures)}
    named, errors, broken = dict[str, bool](), list[str](), 0

    def is_wanted(file: CaseFile) -> bool:
        nonlocal broken
        if hits := {pattern for pattern in unmatched if matches(file.id, pattern)}:
            unmatched.difference_update(hits)
            named[file.id] = False
        is_chosen = not config.only or _matches_any(file.id, config.only)
        if _matches_any(file.id, config.exclude):
            if is_chosen and _may_have_tag(file, finder, config.tags):
                named[file.id] = True
            return False
        # A broken line has no true id to be sampled by, so it is always read and reported.
        if checks_all or (is_chosen and config.tags) or (file.line and file.line.problem):
            try:
                return _is_chosen(read_case(file, finder), config.only, config.tags)
            except InputError as error:
                if broken < _MOST_ERRORS_SHOWN:
                    errors.append(str(error))
                broken += 1
                return False
        return is_chosen

    drawn = draw(files, is_wanted, config.sample)
    _raise_all(errors, broken, "cases")
    return drawn, named


def _left_out_notes(cases: Sequence[Case], config: Config) -> Iterator[str]:
    """Yield notes for the user about the fields and model names in requests that were ignored."""
    if fields := sorted({name for case in cases for name in case.left_out}):
        why = "Decoding is greedy and unconstrained, and only what makes the prompt is sent."
        if config.as_sent:
            why = "Only what makes the prompt, and the parameters of `sampling`, are sent."
        remedy = "" if set(fields).isdisjoint(FIELDS) else " --as-sent tests the sampling fields."
        yield f"{why} So these fields of the requests were left out: {', '.join(fields)}.{remedy}"
    for name in {case.model for case in cases if "model" in case.left_out}:
        adapter = f" with {config.lora}" if config.lora else ""
        yield (
            f"The requests name the model {name!r:.100}, and were run on {config.model}{adapter}. "
            "If that name is a LoRA adapter's, give the adapter as --lora."
        )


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
    """Read the case in `file`, and return whether it has any of the `tags` as a tag or modality.

    The answer is also True if `tags` is empty, or if the case cannot be read.
    """
    try:
        return not tags or _is_chosen(read_case(file, finder), (), tags)
    except InputError:
        return True


def with_own_patterns(models: Sequence[Config]) -> list[Config]:
    """Return each model's config without the patterns that match only other models' cases.

    The patterns are those of --only, --exclude and the known failures. A pattern that matches no
    model's cases stays in every config.
    """

    def patterns_of(model: Config) -> list[str]:
        return [*model.only, *model.exclude, *(known.case for known in model.policy.known_failures)]

    owns = [
        set(patterns_that_match(patterns_of(m), all_ids(m)) if patterns_of(m) else ())
        for m in models
    ]
    # A pattern that is one model's id is no wildcard for another.
    wild = {p for own in owns for p in own if glob.escape(p) != p}
    exacts = [wild.intersection(all_ids(model)) if wild else wild for model in models]
    narrowed = []
    for model, own, exact in zip(models, owns, exacts, strict=True):
        others = (set().union(*owns) - own) | (set().union(*exacts) - exact)
        known = tuple(entry for entry in model.policy.known_failures if entry.case not in others)
        only, exclude = (
            tuple(p for p in ps if p not in others) for ps in (model.only, model.exclude)
        )
        policy = replace(model.policy, known_failures=known)
        narrowed.append(replace(model, only=only, exclude=exclude, policy=policy))
    return narrowed
