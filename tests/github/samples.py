"""Results, jobs and events for the tests."""

import json

from markdown_it import MarkdownIt

from mm_conformance.github.api import Api
from mm_conformance.github.context import GitHubContext
from mm_conformance.github.publish import Report, publish
from mm_conformance.github.rows import WorkflowJob
from mm_conformance.results.case import CaseResult
from mm_conformance.results.run import Results
from tests.github.description import example_event
from tests.github.stand_in import PULL, REPOSITORY, TOKEN

SHA = "a" * 40


def outcome(headline, *cases, **more):
    return Results(cases, fixed_headline=headline, **more)


def case(case_id, status, **more):
    return CaseResult(case_id, "", status, **more)


PASSING = outcome("all conform", case("cat", "pass"))
FAILING = outcome("1 does not conform", case("cat", "fail", file="cases/cat.json", reason="far"))


def context(url="", *, sha=SHA, run=1, attempt=1, pull=PULL, **more):
    return GitHubContext(url, "https://github.example", REPOSITORY, sha, pull, run, attempt, **more)


def post(github, results, name="gpu", *, origin="", changes=None, sleep=lambda _: None, **run):
    report = Report(WorkflowJob(name, origin), results, changes)
    return publish(Api(github.url, TOKEN, sleep), context(github.url, **run), [report])


def write_results(folder, verdict, statuses, **more):
    cases = [
        {"id": name, "status": status, "file": f"cases/{name}.json", "reason": f"why {name}"}
        for name, status in statuses.items()
    ]
    folder.mkdir(parents=True, exist_ok=True)
    data = {"format": 1, "verdict": verdict, "headline": "the headline", "cases": cases, **more}
    (folder / "results.json").write_text(json.dumps(data))
    return folder


def pull_request_event(sha=SHA, source=REPOSITORY):
    event = example_event("pull_request")
    event["number"] = event["pull_request"]["number"] = PULL
    event["repository"]["full_name"] = REPOSITORY
    event["pull_request"]["head"]["sha"] = sha
    event["pull_request"]["head"]["repo"]["full_name"] = source
    return event


def job_environment(github, folder, event):
    (folder / "event.json").write_text(json.dumps(event))
    return {
        "GITHUB_API_URL": github.url,
        "GITHUB_SERVER_URL": "https://github.example",
        "GITHUB_EVENT_PATH": str(folder / "event.json"),
        "GITHUB_REPOSITORY": REPOSITORY,
        "GITHUB_RUN_ID": "1",
        "GITHUB_SHA": "f" * 40,
        "GITHUB_TOKEN": TOKEN,
    }


def live_parts(markdown):
    """Everything that a renderer does not show as code: where markup and mentions would act."""
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    leaves = [leaf for token in tokens for leaf in token.children or [token]]
    return [
        (leaf.type, leaf.content, leaf.attrs)
        for leaf in leaves
        if leaf.type not in ("code_inline", "fence")
        and not leaf.content.startswith("<!-- mm-conformance:1 ")
    ]


def workflow_run_event(**changes):
    event = example_event("workflow_run")
    run = event["workflow_run"]
    run.update(id=55, name="ci", event="pull_request", head_sha=SHA, head_branch="topic")
    run.update({"pull_requests": [], "conclusion": "success", **changes})
    run["head_repository"]["full_name"] = "stranger/engine"
    return event
