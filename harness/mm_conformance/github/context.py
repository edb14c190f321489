"""Reads from GitHub's variables which repository, commit, pull request and run a job is for."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mm_conformance.errors import InputError


@dataclass(frozen=True)
class GitHubContext:
    """The repository, commit, pull request and workflow run that a job belongs to."""

    api_url: str
    server_url: str
    repository: str
    sha: str
    """The commit to post to. For a pull request, that is its head and not the merge commit."""
    pull: int | None
    """The number of the pull request, or None if there is none or it is not known yet."""
    run: int
    """The id of the workflow run, or 0 outside GitHub Actions. A later run has a larger id."""
    attempt: int
    """The number of the workflow run's attempt, from 1.

    A re-run keeps its run's id, so the id and the attempt together put a job's results in order.
    """
    from_fork: bool = False

    @property
    def by_hand(self) -> bool:
        """Whether the results are being published from outside GitHub Actions."""
        return not self.run

    def run_url(self, run: int, attempt: int) -> str:
        return f"{self.server_url}/{self.repository}/actions/runs/{run}/attempts/{attempt}"

    def artifacts_url(self, run: int) -> str:
        return f"{self.server_url}/{self.repository}/actions/runs/{run}#artifacts"


def read_event(environ: Mapping[str, str]) -> dict[str, Any]:
    """Return the payload of the event that started the workflow, or {} if there is no event."""
    path = environ.get("GITHUB_EVENT_PATH")
    try:
        return dict(json.loads(Path(path).read_bytes())) if path else {}
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"GITHUB_EVENT_PATH: cannot read the event in {path}: {error}") from None


def read_context(environ: Mapping[str, str]) -> GitHubContext:
    event = read_event(environ)
    repository = _matching(environ.get("GITHUB_REPOSITORY"), r"[\w.-]+/[\w.-]+", "REPOSITORY")
    sha, pull, from_fork = environ.get("GITHUB_SHA"), None, False
    if head := (event.get("pull_request") or {}).get("head"):
        # GITHUB_SHA is a merge commit that the pull request's page does not show.
        sha, pull = head.get("sha"), event["pull_request"].get("number") or event.get("number")
        from_fork = (head.get("repo") or {}).get("full_name", repository) != repository
    elif group := event.get("merge_group"):
        sha = group.get("head_sha")
    elif run := event.get("workflow_run"):
        sha = run.get("head_sha")
    elif "pull_request" in (event.get("issue") or {}):
        pull = event["issue"].get("number")  # Only the API has its commit: see place.py.
    return GitHubContext(
        api_url=(environ.get("GITHUB_API_URL") or "https://api.github.com").rstrip("/"),
        server_url=(environ.get("GITHUB_SERVER_URL") or "https://github.com").rstrip("/"),
        repository=repository,
        sha=_matching(sha, r"[0-9a-f]{7,64}", "SHA"),
        pull=pull,
        run=int(_matching(environ.get("GITHUB_RUN_ID") or "0", r"\d+", "RUN_ID")),
        attempt=int(_matching(environ.get("GITHUB_RUN_ATTEMPT", "1"), r"\d+", "RUN_ATTEMPT")),
        from_fork=from_fork,
    )


def _matching(value: str | None, pattern: str, name: str) -> str:
    if not value or not re.fullmatch(pattern, value, re.ASCII):
        raise InputError(f"GITHUB_{name} is {value or 'not set'}; set it as GitHub Actions does")
    return value
