"""Posts jobs' results. What cannot be posted is returned as a warning, and changes no verdict."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mm_conformance.errors import InputError
from mm_conformance.github import check
from mm_conformance.github.api import Api, ApiError
from mm_conformance.github.comment import update_comment
from mm_conformance.github.context import Context
from mm_conformance.github.results import Changes, Results, compare, load_results
from mm_conformance.github.rows import Job, Row, make_row

WHAT = ("all", "comment", "check")
_FORK_HINT = (
    "a fork's pull request gets a read-only token; post from a workflow_run job "
    "with mm-conformance's publish action"
)


@dataclass(frozen=True)
class Report:
    job: Job
    results: Results
    changes: Changes | None = None


def connect(context: Context, environ: Mapping[str, str]) -> Api:
    token = environ.get("GITHUB_TOKEN", "").strip()
    if not token:
        raise InputError("no token to post with; set GITHUB_TOKEN, or the github-token input")
    return Api(context.api_url, token)


def changes_since(
    baseline: Path | None, results: Results, warn: Callable[[str], None]
) -> Changes | None:
    """A base branch has no results at first, so a missing baseline is no error."""
    if baseline is None or not results.cases:
        return None
    try:
        before = load_results(baseline)
    except InputError as error:
        warn(f"not compared with the base branch: {error}")
        return None
    if not before.cases:
        warn(f"not compared with the base branch: {baseline} has no cases")
        return None
    return compare(results, before)


def publish(api: Api, context: Context, reports: Sequence[Report], what: str = "all") -> list[str]:
    rows = [make_row(r.job, context, r.results, r.changes) for r in reports]
    warnings = []
    if what != "comment":
        try:
            for report, row in zip(reports, rows, strict=True):
                _post_on_commit(api, context, row, report)
        except ApiError as error:
            permission = "`checks: write` (or `statuses: write`)"
            warnings.append(_explain("the check", error, permission, context))
    if what != "check" and context.pull is not None:
        try:
            update_comment(api, context, rows)
        except ApiError as error:
            warnings.append(_explain("the comment", error, "`pull-requests: write`", context))
    return warnings


def _post_on_commit(api: Api, context: Context, row: Row, report: Report) -> None:
    def has_newer_check() -> bool:
        return any(
            other.name == row.name and (other.run, other.attempt) > (row.run, row.attempt)
            for other in check.recorded_rows(api, context, context.sha)
        )

    try:
        if not _unless_refused(has_newer_check):
            notes = list(check.annotations(report.results, report.changes))
            check.post_check_run(api, context, row, notes)
    except ApiError as error:
        if not error.is_refusal:
            raise
        if not _unless_refused(lambda: check.status_is_outdated(api, context, row)):
            check.post_status(api, context, row)


def _unless_refused(question: Callable[[], bool]) -> bool:
    try:
        return question()
    except ApiError as error:
        if error.is_refusal:
            return False
        raise


def _explain(subject: str, error: ApiError, permission: str, context: Context) -> str:
    message = f"could not post {subject}: {error}"
    if error.status == 401:
        return f"{message}; the token is wrong or has expired"
    if not error.is_refusal:
        return message
    message += f"; the job needs the permission {permission}"
    return f"{message}, but {_FORK_HINT}" if context.from_fork else message
