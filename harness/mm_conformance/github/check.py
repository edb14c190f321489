"""Posts a job's verdict on its commit, as a check run or as a commit status."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from mm_conformance.comparison.changes import Changes
from mm_conformance.github.api import Api
from mm_conformance.github.context import GitHubContext
from mm_conformance.github.markdown import check_output, title
from mm_conformance.github.rows import Row, from_marker, listed_cases
from mm_conformance.reports.escape import one_line, shorten, visible
from mm_conformance.results.run import Results
from mm_conformance.results.statuses import Verdict
from mm_conformance.storage.redaction import find_secrets, redact

_STATES: dict[Verdict, str] = {"pass": "success", "fail": "failure", "error": "error"}
# A commit status has no room for a hidden marker. So its link ends with these fields of its `Row`:
# run, attempt, by_hand, origin and verdict.
_STATUS_URL = re.compile(r"#mm-conformance=(\d+),(\d+),(\d+),([\w~-]*),(\w+)$")
_MOST_ANNOTATIONS = 200
_ANNOTATIONS_A_REQUEST = 50


@dataclass(frozen=True)
class Annotation:
    """An error message about one case, which GitHub shows beside the case's file."""

    path: str
    """The case's file within the repository, or "" if the case is not a file of the repository."""
    title: str
    message: str


def annotations(results: Results, changes: Changes | None) -> Iterator[Annotation]:
    """Yield an annotation for each case that keeps the run from passing.

    With `changes` from the base branch, the newly failing cases come first. Without them, the worst
    status does.
    """
    secrets = find_secrets()
    for what, case in listed_cases(results, changes):
        if case.is_red:
            file, path = case.file or "", PurePosixPath(case.file or "")
            plain = file == one_line(file) and len(file) < 1000
            inside = file and plain and not path.is_absolute() and ".." not in path.parts
            message = case.explanation + (f"\nRepeat it: {case.repeat}" if case.repeat else "")
            yield Annotation(
                path=str(path) if inside else "",
                title=shorten(one_line(redact(f"{what}: {case.id}", secrets)), 200),
                message=shorten(visible(message), 4000),
            )


def check_name(row: Row) -> str:
    """Return the name of a job's check run or commit status.

    The name has a fixed prefix, so that a fork cannot choose the name of another required check.
    """
    # A commit status refuses characters that take four bytes in UTF-8.
    return "mm-conformance / " + re.sub("[\U00010000-\U0010ffff]", "?", row.name)


def conclusion(row: Row) -> str:
    """Return the conclusion of a job's check run: "success" for a pass, and otherwise "failure".

    An error is not "neutral", since branch protection lets that conclusion through.
    """
    return "success" if row.verdict == "pass" else "failure"


def recorded_rows(api: Api, context: GitHubContext, sha: str) -> list[Row]:
    """Return the jobs' results that are stored in the hidden markers of a commit's check runs.

    Each job writes a check run of its own, so no race between jobs can lose a result.
    """
    path = f"/repos/{context.repository}/commits/{sha}/check-runs"
    runs = api.pages(path, "check_runs", filter="all")
    return [row for run in runs for row in from_marker((run.get("output") or {}).get("text") or "")]


def post_check_run(
    api: Api, context: GitHubContext, row: Row, worst: Row, notes: Sequence[Annotation]
) -> None:
    """Create the check run for one job's result, `row`, with `notes` as its annotations.

    GitHub shows only the last check run of each name. So the visible verdict and summary are taken
    from `worst`, the result that stands for all jobs of that name. `row` is stored in a hidden
    marker, for other jobs to read. Notes with no file are left out, and at most 200 are posted.
    """
    in_files = [note for note in notes if note.path]
    output = check_output(worst, context) | {"text": check_output(row, context)["text"]}
    if (cut := len(in_files) - _MOST_ANNOTATIONS) > 0:
        output["summary"] += f"\n{cut} more annotations were cut.\n"
    entries = [
        {
            "path": note.path,
            "start_line": 1,
            "end_line": 1,
            "annotation_level": "failure",
            "title": note.title,
            "message": note.message,
        }
        for note in in_files[:_MOST_ANNOTATIONS]
    ]
    path, step = f"/repos/{context.repository}/check-runs", _ANNOTATIONS_A_REQUEST
    check = {
        "name": check_name(row),
        "head_sha": context.sha,
        "status": "completed",
        "conclusion": conclusion(worst),
        "details_url": row.url(context),
        "output": {**output, "annotations": entries[:step]},
    }
    created = api.call("POST", path, check)
    for start in range(step, len(entries), step):
        more = {"output": {**output, "annotations": entries[start : start + step]}}
        api.call("PATCH", f"{path}/{created['id']}", more, appends=True)


def rows_of_statuses(api: Api, context: GitHubContext, like: Row) -> list[Row]:
    """Rebuild, from the commit's statuses, the earlier results of jobs with the name of `like`.

    A status holds only a result's run, attempt, origin and verdict, and whether it was posted by
    hand. Most other fields are copied from `like`.
    """
    statuses = list(api.pages(f"/repos/{context.repository}/commits/{context.sha}/statuses"))
    rows = []
    for age, status in enumerate(statuses):  # The newest comes first.
        link = _STATUS_URL.search(status.get("target_url") or "")
        if status["context"] != check_name(like) or not link:
            continue
        run, attempt, by_hand, origin, verdict = link.groups()
        rows.append(
            replace(
                like,
                run=int(run),
                attempt=int(attempt),
                by_hand=by_hand == "1",
                origin=origin,
                verdict=next((each for each in _STATES if each == verdict), "error"),
                time=-age,
                tally="see another job of this name",
            )
        )
    return rows


def post_status(api: Api, context: GitHubContext, row: Row, worst: Row) -> None:
    """Post one job's result, `row`, as a commit status, for a token that cannot create check runs.

    The visible state is taken from `worst`, the result that stands for all jobs of that name.
    """
    state = f"{row.run},{row.attempt},{row.by_hand:d},{row.origin},{row.verdict}"
    status = {
        "state": _STATES[worst.verdict],
        "context": check_name(row),
        "description": shorten(title(worst), 140),
        "target_url": f"{row.url(context)}#mm-conformance={state}",
    }
    api.call("POST", f"/repos/{context.repository}/statuses/{context.sha}", status)
