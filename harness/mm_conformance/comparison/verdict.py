"""Decides whether a new run is worse than an old run, and words the output of `compare`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mm_conformance.comparison.changes import Changes, compare, replaced_model
from mm_conformance.comparison.narrowing import Narrowing, narrowed, part_of
from mm_conformance.errors import InputError
from mm_conformance.recording import FILE_NAME
from mm_conformance.recording.file import Recording
from mm_conformance.recording.several import folders_in
from mm_conformance.recording.superseded import refuse_superseded
from mm_conformance.reports.outcome import results_of
from mm_conformance.reports.results_file.reading import load_results, outdating_mistake
from mm_conformance.results.case import CaseResult
from mm_conformance.results.checks import Problem
from mm_conformance.results.joining import joined
from mm_conformance.results.run import Results, unjudged
from mm_conformance.results.statuses import rank
from mm_conformance.storage.own_files import is_run_output

_MOST_LINES = 30
_JUDGED = {"pass", "fail", "xfail", "xpass"}


@dataclass(frozen=True)
class Comparison:
    """The outcome of comparing two runs, as the `compare` command prints it."""

    is_worse: bool
    """Whether the new run is worse, or with `--exact` differs at all. `compare` then exits 1."""
    headline: str
    lines: tuple[str, ...]
    """The titled lists of differences, which are printed above the headline."""


def compare_runs(
    old: Path, new: Path, flags: Narrowing, *, exact: bool = False, show_requests: bool = False
) -> Comparison:
    """Compare two runs, each given as a recording, a run's folder or a results.json.

    The new run is worse if it has a worse verdict or a new problem, or if a case newly fails, fails
    in another way, is judged less strictly or has a grown error. With `exact`, what counts instead
    is any difference in tokens, logprobs, statuses or cases. Raise `InputError` if the runs cannot
    be compared, as when a run is unfinished or their models differ.
    """
    before, now = narrowed([_read(old, show_requests), _read(new, show_requests)], flags)
    _refuse_outdated(new, flags)
    changes = compare(now, before)
    for path, run in ((old, before), (new, now)):
        for case in run.cases:
            if case.awaits and not (exact and case.answers):
                raise InputError(f"{path}: {case.id} is {case.reason}. Finish that run first.")
        if not run.complete and not exact:
            why = [*(p.text for p in run.problems), "it is incomplete"][0].rstrip(".")
            raise InputError(f"{path}: {why:.300}. Finish that run first.")
    if model := replaced_model(now, before):
        raise InputError(
            f"{old} is of {model}, and {new} is of another model. Give two runs of the same model."
        )
    if exact:
        return _compare_exactly(changes, old, new)
    _refuse_missing_cases(changes, before, now, new)
    # A verdict is about a whole run, so verdicts are compared only if no flag narrows the runs.
    is_whole = flags == Narrowing()
    has_worse_verdict = is_whole and rank(now.verdict) < rank(before.verdict)
    sections = {
        "Newly failing": [f"{_name(c)}: {c.explanation}" for c in changes.newly_failing],
        "Failing in another way": [
            f"{_name(b)}: from {a.status} to {b.status}: {b.explanation}"
            for a, b in changes.otherwise_failing
        ],
        "The run as a whole": [p.text for p in now.problems if _is_new(p, before, now)],
        "No longer judged": [
            f"{_name(case)}: {case.reason or 'accepted as ' + ', '.join(case.weaknesses)}"
            for case in changes.unjudged
        ],
        "The error has grown": changes.growth,
    }
    is_worse = has_worse_verdict or any(sections.values())
    if not is_worse and not any({a.status, b.status} <= _JUDGED for a, b in changes.alike):
        raise InputError(f"{old} and {new} have judged no case in common. Run the same cases.")
    sections |= {
        "Fixed": list(map(_name, changes.fixed)),
        "Still failing": list(map(_name, changes.still_failing)),
        "Slower, which does not count as worse": changes.slower,
        "Cautions of the new run": now.cautions,
    }
    headline = f"{'Worse' if is_worse else 'No worse'} ({len(changes.alike)} compared)"
    return Comparison(is_worse, headline, tuple(_lines(sections | _circumstances(changes))))


def _refuse_missing_cases(changes: Changes, before: Results, now: Results, new: Path) -> None:
    """Raise `InputError` if the new run lacks cases of the old run.

    A case that was not run may be the very case that has broken. The error is also raised if the
    new run is a shard, and the old run is not the same shard.
    """
    if now.shard not in (None, before.shard):
        raise InputError(f"{new} is only shard {now.shard}. Join all shards with `merge` first.")
    if missing := changes.removed:
        more = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise InputError(
            f"{new} lacks {_name(missing[0])}{more}, which the old run has. Run the same cases, or "
            "narrow both with --only, --exclude, --tag, --only-model or --target."
        )


def _refuse_outdated(path: Path, flags: Narrowing) -> None:
    """Raise `InputError` if the last command for the run's folder did not start or did not finish.

    What lies at `path` may then be an earlier run, or only a part of the new run.
    """
    refuse_superseded(path)
    if not path.is_dir() and path.name not in (FILE_NAME, "results.json"):
        return
    if (why := outdating_mistake(path)) is not None:
        raise InputError(f"{path}: it is older than a command that did not start: {why}")
    report = (path if path.is_dir() else path.parent) / "results.json"
    # Only the reports tell of an interruption. The recording may look finished.
    if is_run_output(report) and not (last := part_of(load_results(report), flags)).complete:
        for problem in last.problems:
            raise InputError(f"{path}: {problem.text.rstrip('.'):.300}. Finish that run first.")


def _compare_exactly(changes: Changes, old: Path, new: Path) -> Comparison:
    """Compare for `--exact`, where any other token, logprob, status or case is a difference.

    Raise `InputError` if either run has no answers for the cases that the runs share.
    """
    for side, path in enumerate((old, new)):
        if not any(pair[side].answers for pair in changes.alike):
            raise InputError(
                f"{path} has no answers to compare. Give recordings of the same cases, and none of "
                "`stress`, whose batches differ from run to run."
            )
    other = [
        _name(b)
        for a, b in changes.alike
        if a.answers != b.answers or (not a.awaits and not b.awaits and a.status != b.status)
    ]
    differs = bool(other or changes.added or changes.removed or changes.edited)
    headline = f"{'Different' if differs else 'The same'} ({len(changes.alike)} compared)"
    sections = {"Other tokens, logprobs or status": other, **_circumstances(changes)}
    return Comparison(differs, headline, tuple(_lines(sections)))


def _circumstances(changes: Changes) -> dict[str, Sequence[str]]:
    """Return the titled lists that say how the two runs' cases, versions and settings differ."""
    return {
        "Only in the new run": list(map(_name, changes.added)),
        "Only in the old run": list(map(_name, changes.removed)),
        "Edited, so only their status is compared": list(map(_name, changes.edited)),
        "Versions and settings that differ": changes.settings,
    }


def _lines(sections: dict[str, Sequence[str]]) -> Iterator[str]:
    for title, lines in sections.items():
        if lines:
            yield f"{title}:"
            yield from (f"  {line}" for line in lines[:_MOST_LINES])
            if len(lines) > _MOST_LINES:
                yield f"  and {len(lines) - _MOST_LINES} more"


def _is_new(problem: Problem, before: Results, now: Results) -> bool:
    """Return whether the old run, `before`, lacks a problem like this problem of the new run.

    Two problems are alike if they concern the same model and target, and their texts begin the same
    apart from numbers.
    """

    def kind_of(text: str) -> str:
        """Return the start of a problem's text without its numbers, which vary between runs."""
        return re.sub(r"(?<![\w'])[\d.]+", "", text.removeprefix(f"{problem.model}: "))[:80]

    has_targets = any(len({case.target for case in run.cases}) > 1 for run in (before, now))
    return not any(
        kind_of(old.text) == kind_of(problem.text)
        and (problem.model is None or old.text.startswith(f"{problem.model}: "))
        and (not has_targets or old.target in (None, problem.target))
        for old in before.problems
    )


def _name(case: CaseResult) -> str:
    return f"{case.id} on {case.target}"


def _read(path: Path, show_requests: bool) -> Results:
    if path.suffix == ".json" or (path.is_dir() and not (path / FILE_NAME).exists()):
        return load_results(path)

    def judged(folder: Path) -> Results:
        recording = Recording.open(folder)
        recording.show_requests(show_requests)
        return results_of(recording)

    if not (folders := folders_in(path)):
        return judged(path)
    return joined(
        {
            name: judged(own) if (own / FILE_NAME).exists() else unjudged("it has no recording")
            for name, own in folders.items()
        }
    )
