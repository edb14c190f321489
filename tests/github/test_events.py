"""The samples in one repository, on GitHub's example payloads. `act` evaluates their conditions."""

import json
import re

import pytest
import yaml

from mm_conformance.github.action import publish_step
from mm_conformance.github.workflow import starter_workflow
from testbed.components import ROOT, program
from tests.github.act import make_workspace, run_workflows
from tests.github.description import example_event
from tests.github.samples import (
    SHA,
    job_environment,
    pull_request_event,
    workflow_run_event,
    write_results,
)
from tests.github.stand_in import PULL, REPOSITORY

STRANGERS, MERGE, TIP = "stranger/engine", "e" * 40, "f" * 40
SAMPLES = {
    name: yaml.safe_load(text)
    for name, text in {
        **{path.stem: path.read_text() for path in (ROOT / "docs/workflows").glob("*.yml")},
        "readme": re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "README.md").read_text())[0],
        "init": starter_workflow("cuda", "vllm"),
    }.items()
}
OF_EVERY_COMMIT = {
    *(
        f"{name}/conformance"
        for name in ("one-gpu", "matrix", "vllm-plugin", "vllm-itself", "init")
    ),
    *("shards/shard", "shards/merge", "record-and-score/record", "record-and-score/score"),
}
OF_FORKS = {"fork-run/conformance"}


def on_a_fork():
    event = pull_request_event()
    for repository in (event["repository"], event["pull_request"]["head"]["repo"]):
        repository["fork"] = True
    return event


def comment(text="/test gpu", association="MEMBER", *, on_pull=True):
    event = example_event("issue_comment")
    event["comment"].update(body=text, author_association=association)
    event["issue"].update(number=PULL, **{"pull_request": {"url": "pulls/7"}} if on_pull else {})
    return event


def run_of(name, source=REPOSITORY, **changes):
    event = workflow_run_event(name=name, **changes)
    event["action"], event["workflow_run"]["head_repository"]["full_name"] = "completed", source
    return event


def queued():
    event = example_event("merge_group")
    event["merge_group"]["head_sha"] = SHA
    return event


# The trigger, its payload, the head of the pull request, and the jobs that must run.
EVENTS = {
    "a branch of a fork": (
        *("pull_request", on_a_fork, REPOSITORY),
        OF_EVERY_COMMIT | OF_FORKS | {"readme/conformance"},
    ),
    "from a fork": (
        *("pull_request", lambda: pull_request_event(source=STRANGERS), STRANGERS),
        OF_FORKS,
    ),
    "push": (
        *("push", lambda: example_event("push") | {"ref": "refs/heads/main"}, None),
        OF_EVERY_COMMIT,
    ),
    "merge_group": ("merge_group", queued, None, OF_EVERY_COMMIT | OF_FORKS),
    "a request": (
        *("issue_comment", comment, REPOSITORY),
        {"on-comment/commit", "on-comment/conformance"},
    ),
    "a request for a fork": ("issue_comment", comment, STRANGERS, {"on-comment/commit"}),
    "a stranger's request": ("issue_comment", lambda: comment(association="NONE"), None, set()),
    "another comment": ("issue_comment", lambda: comment("Thanks"), None, set()),
    "on an issue": ("issue_comment", lambda: comment(on_pull=False), None, set()),
    "a build": ("workflow_run", lambda: run_of("build"), REPOSITORY, {"after-build/conformance"}),
    "a fork's build": ("workflow_run", lambda: run_of("build", STRANGERS), STRANGERS, set()),
    "a fork's run": (
        *("workflow_run", lambda: run_of(SAMPLES["fork-run"]["name"], STRANGERS), STRANGERS),
        {"fork-publish/publish"},
    ),
}


def is_triggered(workflow, trigger, event):
    """The filters under `on`, which act leaves out. YAML reads that key as True."""
    triggers = {workflow[True]: None} if isinstance(workflow[True], str) else workflow[True]
    seen = {
        "branches": event.get("ref", "").removeprefix("refs/heads/"),
        "types": event.get("action"),
        "workflows": event.get("workflow_run", {}).get("name"),
    }
    filters = (triggers.get(trigger) or {}).items()
    return trigger in triggers and all(seen[key] in allowed for key, allowed in filters)


def inputs_of(job, action):
    return next((s.get("with", {}) for s in job["steps"] if action in s.get("uses", "")), None)


def traced(name, workflow, trigger, traces):
    """Its jobs leave a file with the `ref` that they check out, and use no action."""
    jobs = {}
    for key, job in workflow["jobs"].items():
        ref = (inputs_of(job, "actions/checkout") or {}).get("ref", "")
        trace = {"run": f'printf %s "$REF" >"{traces}/{name} {key}"', "env": {"REF": ref}}
        steps = [*(job["steps"] if "outputs" in job else ()), trace]
        jobs[key] = job | {"runs-on": "self-hosted", "steps": steps}
    return {"name": workflow["name"], "on": trigger, "jobs": jobs}


@pytest.mark.real
@pytest.mark.parametrize("situation", EVENTS)
def test_each_job_runs_when_it_should_and_posts_to_the_right_commit(github, tmp_path, situation):
    program("jq")
    trigger, payload, source, expected = EVENTS[situation]
    event, workspace = payload(), make_workspace(tmp_path / "workspace")
    label = f"{(source or REPOSITORY).partition('/')[0]}:topic"
    github.head = {"sha": SHA, "repo": {"full_name": source or REPOSITORY}, "label": label}
    (traces := tmp_path / "traces").mkdir()
    workflows = {
        name: traced(name, workflow, trigger, traces)
        for name, workflow in SAMPLES.items()
        if is_triggered(workflow, trigger, event)
    }
    done = run_workflows(github, workspace, trigger, event, workflows)
    refs = {path.name.replace(" ", "/"): path.read_text() for path in traces.iterdir()}
    assert (done.returncode, set(refs)) == (0, expected), done.stdout

    # What GitHub documents as GITHUB_SHA, and so checks out by default.
    default = {"pull_request": MERGE, "push": SHA, "merge_group": SHA}.get(trigger, TIP)
    posting = 0
    for job, ref in refs.items():
        name, key = job.split("/")
        inputs = inputs_of(SAMPLES[name]["jobs"][key], "org/mm-conformance@")
        if inputs is None or "checks" not in SAMPLES[name]["jobs"][key]["permissions"]:
            continue
        commits = [{"sha": ref or default, "merges": [SHA] * (default == MERGE)}]
        imported = [{"name": "engine", "path": "here", "relation": "itself"}]
        write_results(tmp_path, "pass", {"cat": "pass"}, commits=commits, imported=imported)
        variables = {"GITHUB_SHA": default, "GITHUB_EVENT_NAME": trigger, "INPUT_NAME": job}
        variables |= {"INPUT_OUT": str(tmp_path), "INPUT_VERDICT": "pass"}
        publish_step(job_environment(github, tmp_path, event) | variables)
        posting += 1
    assert [check["head_sha"] for check in github.checks] == [SHA] * posting
    assert len(github.comments) == bool(posting and source)


def test_nothing_is_posted_for_a_commit_that_was_not_tested(github, tmp_path, capsys):
    imported = [{"name": "engine", "path": "here", "relation": "itself"}]
    write_results(tmp_path, "pass", {"cat": "pass"}, commits=[{"sha": TIP}], imported=imported)
    variables = {"INPUT_OUT": str(tmp_path), "INPUT_VERDICT": "pass"}
    publish_step(job_environment(github, tmp_path, comment()) | variables)
    assert (github.checks, github.comments) == ([], [])
    assert f"tested commit {TIP}, and not {SHA}" in capsys.readouterr().out


def test_the_samples_can_be_installed_together():
    names = [workflow["name"] for workflow in SAMPLES.values()]
    assert len({name.lower() for name in names}) == len(SAMPLES)
    jobs = [job for workflow in SAMPLES.values() for job in workflow["jobs"].values()]
    groups = [
        each["concurrency"]["group"] for each in (*SAMPLES.values(), *jobs) if "concurrency" in each
    ]
    assert all("github.workflow" in group for group in groups)
    checks = [json.dumps(n) for job in jobs if (n := (inputs_of(job, "org/") or {}).get("name"))]
    assert len(set(checks)) == len(checks)
    assert SAMPLES["fork-publish"][True]["workflow_run"]["workflows"] == [
        SAMPLES["fork-run"]["name"]
    ]


@pytest.mark.parametrize(("setup", "posted"), [(False, 1), (True, 0)])
def test_a_plain_checkout_is_said_and_is_no_verdict_after_setup(github, tmp_path, setup, posted):
    write_results(tmp_path, "pass", {"cat": "pass"}, commits=[{"sha": TIP}], setup=setup)
    variables = {"INPUT_OUT": str(tmp_path), "INPUT_VERDICT": "pass"}
    publish_step(job_environment(github, tmp_path, comment()) | variables)
    assert [f"checked out {TIP}" in each["body"] for each in github.comments] == [True] * posted
