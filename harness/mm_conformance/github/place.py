"""Finds the pull request and the commit to post to, where the event's payload does not say."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mm_conformance.errors import ConformanceError
from mm_conformance.github.api import Api, ApiError
from mm_conformance.github.comment import head_of_pull
from mm_conformance.github.context import GitHubContext, read_event
from mm_conformance.results.run import Results


def settle_destination(
    api: Api, context: GitHubContext, environ: Mapping[str, str], results: Results
) -> tuple[GitHubContext, Results]:
    """Find the pull request and commit to post to, and check that the results are for that commit.

    This matters on workflow_run, issue_comment and pull_request_target, where GITHUB_SHA and a
    plain checkout are those of the default or base branch. On any other event, the context and the
    results are returned unchanged.

    Raise `ConformanceError` if the job tested another commit's code, or if asking GitHub for the
    pull request fails. Return the completed context and the results. The results gain a caution if
    their commit is unknown, or is that of a plain checkout whose code the engine did not use.
    """
    event = read_event(environ)
    try:
        if run := event.get("workflow_run"):
            context = replace(context, pull=context.pull or pull_of_run(api, context, run))
        elif "pull_request" in (event.get("issue") or {}):
            context = replace(context, sha=head_of_pull(api, context))
        elif environ.get("GITHUB_EVENT_NAME") != "pull_request_target":
            return context, results
    except ApiError as error:
        raise ConformanceError(no_pull_message(error)) from None
    tested = results.tested
    if context.sha in tested.shas:
        return context, results
    # A job may well take only its cases from the default branch, and its engine from an image.
    is_plain = tested.shas[:1] == (environ.get("GITHUB_SHA"),) and not tested.involves_checkout
    if tested.shas and not is_plain:
        raise ConformanceError(
            f"the job tested commit {tested.shas[0]}, and not {context.sha}. "
            "Give actions/checkout that commit as `ref`, or run again if the branch has moved"
        )
    commit = [*tested.shas, "an unknown commit"][0]
    caution = f"The job checked out {commit}. Nothing shows that it tested this one's code."
    return context, replace(results, cautions=(caution, *results.cautions))


def no_pull_message(error: ApiError) -> str:
    remedy = "; the job needs the permission `pull-requests: write`" if error.is_refusal else ""
    return f"could not find the pull request: {error}{remedy}"


def pull_of_run(api: Api, context: GitHubContext, run: dict[str, Any]) -> int | None:
    """Return the number of the open pull request whose head is `context.sha`, or else None.

    `run` is GitHub's description of the workflow run for that commit. The result is also None if no
    pull request triggered the run. The API is asked because the event's own list of pull requests
    is empty for a fork.
    """
    source = (run.get("head_repository") or {}).get("full_name")
    if run["event"] != "pull_request" or not source:
        return None
    head = f"{source.partition('/')[0]}:{run['head_branch']}"
    for pull in api.pages(f"/repos/{context.repository}/pulls", state="open", head=head):
        repository = pull["head"].get("repo") or {}
        if pull["head"]["sha"] == context.sha and repository.get("full_name") == source:
            return int(pull["number"])
    return None
