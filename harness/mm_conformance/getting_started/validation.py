"""Implements `validate`, which checks a config and its cases without loading a model."""

from collections.abc import Iterator
from dataclasses import replace

from mm_conformance.cases.shards import cases_of_shard
from mm_conformance.cases.suite import all_tags, load_selection, matches
from mm_conformance.errors import InputError
from mm_conformance.judge.notes import asset_notes, excluded_note
from mm_conformance.run.models import checked_models
from mm_conformance.run.plan import check_targets
from mm_conformance.settings.config import Config

# The number of cases that are listed from a JSONL file or a folder of media. All of its cases are
# checked, but only this many are held in memory.
_MOST_LISTED = 1000


def validation(config: Config, *, names_cases: bool) -> Iterator[str]:
    """Check the targets and the cases, and yield the lines that `validate` prints.

    The lines list the cases and any notes, for each model in turn. Raise `InputError` for a
    mistake. `names_cases` says that the command line names the cases. The known failures are then
    not checked, since they are written for the config file's cases.
    """
    if config.models:
        models, notes = checked_models(config.models)
        for model in models:
            yield f"== {model.name}"
            yield from validation(model, names_cases=names_cases)
        yield from (f"Note: {note}" for note in notes)
        return
    check_targets(config)
    is_capped = not config.sample and not config.shard
    listed = replace(config, sample=_MOST_LISTED) if is_capped else config
    selection = load_selection(listed, checks_every_line=True)
    cases = cases_of_shard(selection.cases, config)
    more = selection.unsampled if is_capped else 0
    width = max((len(case.id) for case in cases), default=0)
    for case in cases:
        requests = _counted(len(case.requests), "request")
        yield f"{case.id:<{width}}  {requests:<12}  {', '.join(all_tags(case))}"
    if more:
        yield f"...and {more} more."
    of_assets = (note for case in cases for note in asset_notes(case))
    notes = [*selection.notes, *(() if is_capped else selection.samples)]
    for note in dict.fromkeys((*notes, *excluded_note(selection.excluded), *of_assets)):
        yield f"Note: {note}"
    for known in () if names_cases else config.policy.known_failures:
        if not any(matches(case_id, known.case) for case_id in selection.found):
            raise InputError(
                f"{config.file}: known_failures: {known.case!r} matches no case. "
                "Remove or correct it."
            )
    yield f"{_counted(len(cases) + more, 'case')}, no mistakes."


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
