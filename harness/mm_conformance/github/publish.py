"""Posts jobs' results. What cannot be posted is returned as a warning, and changes no verdict."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mm_conformance.comparison.changes import Changes, compare
from mm_conformance.errors import InputError
from mm_conformance.github import check
from mm_conformance.github.api import Api, ApiError
from mm_conformance.github.comment import head_of_pull, posted_rows, update_comment
from mm_conformance.github.context import GitHubContext
from mm_conformance.github.markdown import check_output, comment_body
from mm_conformance.github.rows import Row, WorkflowJob, make_row, merge
from mm_conformance.reports.results_file.reading import load_results
from mm_conformance.results.run import Results

POSTING_CHOICES = ("all", "comment", "check")
_FORK_HINT = (
    "a fork's pull request gets a read-only token; post from a workflow_run job "
    "with mm-conformance's publish action"
)


@dataclass(frozen=True)
class Report:
    """One job's results, ready to be posted to GitHub."""

    job: WorkflowJob
    results: Results
    changes: Changes | None = None
    """The differences from the base branch's results, or None if there was no comparison."""


def connect(context: GitHubContext, environ: Mapping[str, str]) -> Api:
    token = environ.get("GITHUB_TOKEN", "").strip()
    if not token:
        raise InputError("no token to post with; set GITHUB_TOKEN, or the github-token input")
    return Api(context.api_url, token)


def changes_since(
    baseline: Path | None, results: Results, warn: Callable[[str], None]
) -> Changes | None:
    """Compare results with the base branch's results.json, whose path or folder is `baseline`.

    Return None if `baseline` is None or the run has no cases. A baseline that is missing, unusable
    or only a shard also gives None, after a call to `warn`. That is no error, since a base branch
    has no results at first.
    """
    if baseline is None or not results.cases:
        return None
    try:
        before = load_results(baseline)
    except InputError as error:
        warn(f"not compared with the base branch: {error}")
        return None
    if all(case.status in ("error", "skip") for case in before.cases):
        warn(f"not compared with the base branch: {baseline} has no cases that were judged")
        return None
    if before.shard:
        warn(f"not compared with the base branch: {baseline} is only one shard")
        return None
    return compare(results, before)


def no_verdict_message(results: Results) -> str:
    """Return the message that says why the results of a passing shard are not posted."""
    return (
        f"nothing was posted for shard {results.shard}, since one shard gives no verdict. Join all "
        "shards with `merge`, and publish its result"
    )


def publish(
    api: Api, context: GitHubContext, reports: Sequence[Report], what: str = "all"
) -> list[str]:
    """Post a check for each report, and update the pull request's comment.

    `what` is "all", "comment" or "check". Shards that pass are never posted, since they are no
    verdict, and there is no comment without a pull request. Return a warning for each such shard,
    one if the comment fails, and one if a check fails, after which no more checks are tried.
    """
    warnings = [no_verdict_message(r.results) for r in reports if r.results.is_no_verdict]
    if not (reports := [report for report in reports if not report.results.is_no_verdict]):
        return warnings
    rows = [make_row(r.job, context, r.results, r.changes) for r in reports]
    if context.by_hand:
        with contextlib.suppress(ApiError):  # Posting meets the error again, and explains it.
            rows = _after_all_others(api, context, rows)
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


def preview(context: GitHubContext, report: Report, what: str) -> Iterator[str]:
    """Yield lines that show the comment and the check for this report, without posting them.

    They are shown as if no other job had posted. `what` is "all", "comment" or "check".
    """
    row = make_row(report.job, context, report.results, report.changes)
    if what != "check":
        place = (
            f"pull request {context.pull}" if context.pull else "the pull request, if there is one"
        )
        yield from (f"--- The comment on {place}", *comment_body([row], context).splitlines()[2:])
    if what != "comment":
        output = check_output(row, context)
        yield f"--- The check `{check.check_name(row)}`: {check.conclusion(row)}"
        yield from (output["title"], "", *output["summary"].splitlines())
        for note in check.annotations(report.results, report.changes):
            if note.path:
                yield f"Annotation on {note.path}: {note.title}"


def _after_all_others(api: Api, context: GitHubContext, rows: list[Row]) -> list[Row]:
    """Return results that are published by hand, dated so as to sort after those already posted.

    Outside GitHub Actions there is no run id, so the rows take the id and the attempt of the last
    workflow run that has posted for their commit. GitHub is asked for what is posted.
    """
    others = _unless_refused(lambda: check.recorded_rows(api, context, context.sha))
    others += _unless_refused(lambda: check.rows_of_statuses(api, context, rows[0]))
    others += _unless_refused(lambda: posted_rows(api, context)) if context.pull else []
    runs = [(other.run, other.attempt) for other in others if other.sha == context.sha]
    if others and not runs and head_of_pull(api, context) == context.sha:
        runs = [(other.run, other.attempt + 1) for other in others]
    run, attempt = max(runs, default=(0, 1))
    # This machine's clock may be behind the runners'.
    time = max([rows[0].time, *(other.time + 0.001 for other in others)])
    return [replace(row, run=run, attempt=attempt, time=time, by_hand=True) for row in rows]


def _post_on_commit(api: Api, context: GitHubContext, row: Row, report: Report) -> None:
    """Post a job's result as a check run, or as a commit status if the token may not do that."""
    notes = list(check.annotations(report.results, report.changes))
    try:
        _post_worst(
            row,
            lambda: check.recorded_rows(api, context, context.sha),
            lambda worst: check.post_check_run(api, context, row, worst, notes),
        )
    except ApiError as error:
        if not error.is_refusal:
            raise
        _post_worst(
            row,
            lambda: check.rows_of_statuses(api, context, row),
            lambda worst: check.post_status(api, context, row, worst),
        )


def _post_worst(row: Row, others: Callable[[], list[Row]], post: Callable[[Row], None]) -> None:
    """Call `post` with the result to show in the check that jobs with the name of `row` share.

    That result is `row`, this job's own, unless `row` passes and another job of the same name does
    not. `others` fetches the results that are already posted. After posting a pass, fetch them
    again, and post once more if a job of the same name has failed meanwhile. Post nothing if a
    newer run or attempt has posted under that name.
    """
    if not (worst := _worst_standing(row, _unless_refused(others))):
        return
    post(worst)
    if worst.verdict == "pass":
        worst = _worst_standing(row, _unless_refused(others))
        if worst and worst.verdict != "pass":
            post(worst)


def _worst_standing(row: Row, others: Sequence[Row]) -> Row | None:
    """Return the result to show in the check that jobs with the name of `row` share.

    That is `row`, this job's own, unless `row` passes and another current job of the same name does
    not. `others` holds the results that are already posted. Return None if a newer run or attempt
    has posted under that name.
    """
    namesakes = [other for other in others if check.check_name(other) == check.check_name(row)]
    if any((other.run, other.attempt) > (row.run, row.attempt) for other in namesakes):
        return None
    standing = merge([*namesakes, row])
    return next((each for each in (row, *standing) if each.verdict != "pass"), row)


def _unless_refused(question: Callable[[], list[Row]]) -> list[Row]:
    """Return the rows that `question` fetches, or no rows if the token may not read them."""
    try:
        return question()
    except ApiError as error:
        if error.is_refusal:
            return []
        raise


def _explain(subject: str, error: ApiError, permission: str, context: GitHubContext) -> str:
    message = f"could not post {subject}: {error}"
    if error.status == 401:
        return f"{message}; the token is wrong or has expired"
    if not error.is_refusal:
        return message
    message += f"; the job needs the permission {permission}"
    return f"{message}, but {_FORK_HINT}" if context.from_fork else message
