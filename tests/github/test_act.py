"""Whole workflows, against the stand-in for GitHub."""

import pytest

from mm_conformance.github.rows import from_marker
from tests.github.act import act, make_workspace
from tests.github.samples import SHA, pull_request_event, workflow_run_event, write_results

pytestmark = pytest.mark.real


@pytest.fixture
def workspace(tmp_path):
    return make_workspace(tmp_path / "workspace")


def test_with_no_daemon_the_job_is_red_and_says_why(github, workspace, monkeypatch):
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    write_results(workspace / "mm-conformance-out", "pass", {"left over": "pass"})
    inputs = {"engine": "vllm", "device": "cpu", "image": "ready"}
    ran = act(github, workspace, pull_request_event(), inputs, matrix={"card": ["h100"]})
    assert ran.code != 0
    assert (ran.outputs["verdict"], ran.outputs["exit-code"]) == ("error", "3"), ran.log
    for text in (
        (ran.files / "summary.md").read_text(),
        (ran.files / "junit.xml").read_text(),
        github.comments[0]["body"],
    ):
        assert "cannot reach a Docker daemon" in text
    assert [(check["name"], check["conclusion"]) for check in github.checks] == [
        ("mm-conformance / ci / conformance (vllm, cpu, h100)", "failure")
    ]


def test_a_forks_results_are_posted_from_workflow_run(github, workspace):
    github.head = {"sha": SHA, "repo": {"full_name": "stranger/engine"}, "label": "stranger:topic"}
    write_results(workspace / "downloads/cuda", "fail", {"cat": "fail"})
    event = workflow_run_event(conclusion="failure")
    ran = act(github, workspace, event, {"results": "downloads"}, uses="./action/publish")
    assert ran.code == 0, ran.log
    (row,) = from_marker(github.comments[0]["body"])
    assert (row.name, row.verdict, row.sha) == ("ci / cuda", "fail", SHA)
