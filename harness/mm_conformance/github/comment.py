"""Keeps one comment on a pull request, which many jobs edit at once.

GitHub has no conditional write, so a job may overwrite another job's result, its row. Every job
therefore reads again after it has written, and repairs the comment from the rows that it has seen
and from those in the check runs. Whoever writes last sees every check run, so the comment ends
complete.
"""

import random
from collections.abc import Iterable
from typing import Any

from mm_conformance.github.api import Api, ApiError
from mm_conformance.github.check import recorded_rows
from mm_conformance.github.context import GitHubContext
from mm_conformance.github.markdown import comment_body
from mm_conformance.github.rows import MARKER, Row, from_marker, merge

_ROUNDS = 12
# Without check runs, this pause is what lets a job see that its row was overwritten.
_SETTLE_SECONDS = (2.0, 4.0)


def update_comment(api: Api, context: GitHubContext, own_rows: Iterable[Row]) -> None:
    """Merge this job's results, `own_rows`, with other jobs' in the pull request's one comment.

    The comment is created or edited, and then read again, until it holds the merged results.
    Duplicates of the comment are deleted. Raise `ApiError` if a call fails, or if the comment still
    differs after 12 rounds.
    """
    repository = f"/repos/{context.repository}"
    thread = f"{repository}/issues/{context.pull}/comments"
    login = _own_login(api)
    rows = list(own_rows)
    for _ in range(_ROUNDS):
        from_checks = _rows_of_checks(api, context)
        comments = [comment for comment in api.pages(thread) if _is_ours(comment, login)]
        shown = [from_marker(comment["body"]) for comment in comments]
        rows = merge([*rows, *from_checks, *(row for each in shown for row in each)])
        body = comment_body(rows, context)
        if len(shown) == 1 and _identities(shown[0]) == _identities(from_marker(body)):
            return
        if not comments:
            api.call("POST", thread, {"body": body})
        # Jobs that finish together each create a comment. Only the oldest comment is kept.
        for place, comment in enumerate(comments):
            path = f"{repository}/issues/comments/{comment['id']}"
            try:
                if place == 0:
                    api.call("PATCH", path, {"body": body})
                else:
                    api.call("DELETE", path)
            except ApiError as error:
                if error.status != 404:
                    raise
        api.sleep(random.uniform(*_SETTLE_SECONDS))
    raise ApiError("the comment kept changing, or this token cannot edit it")


def posted_rows(api: Api, context: GitHubContext) -> list[Row]:
    """Return the jobs' results that are stored in mm-conformance's comments on the pull request."""
    thread, login = f"/repos/{context.repository}/issues/{context.pull}/comments", _own_login(api)
    bodies = (comment["body"] for comment in api.pages(thread) if _is_ours(comment, login))
    return [row for body in bodies for row in from_marker(body)]


def head_of_pull(api: Api, context: GitHubContext) -> str:
    """Ask GitHub for the hash of the pull request's newest commit."""
    return str(api.call("GET", f"/repos/{context.repository}/pulls/{context.pull}")["head"]["sha"])


def _identities(rows: Iterable[Row]) -> set[object]:
    return {row.identity for row in rows}


def _own_login(api: Api) -> str | None:
    """Return the login of the token's user, or None for a workflow's or an app's token."""
    try:
        return str(api.call("GET", "/user")["login"])
    except ApiError as error:
        if error.is_refusal:
            return None
        raise


def _is_ours(comment: dict[str, Any], login: str | None) -> bool:
    # Anyone can paste the marker into a comment.
    user = comment.get("user") or {}
    trusted = user.get("type") == "Bot" or (login is not None and user.get("login") == login)
    return trusted and (comment.get("body") or "").startswith(MARKER)


def _rows_of_checks(api: Api, context: GitHubContext) -> list[Row]:
    """Return the jobs' results for this pull request from the check runs of its newest commit.

    Return an empty list if the token may not read them.
    """
    try:
        head = head_of_pull(api, context)
        return [row for row in recorded_rows(api, context, head) if row.pull == context.pull]
    except ApiError as error:
        if error.is_refusal:
            return []
        raise
