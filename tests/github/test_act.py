"""Whole workflows, against the stand-in for GitHub."""

import json
import shutil
import sys

import pytest

from mm_conformance.github.rows import from_marker
from testbed.components import ROOT, SMOLVLM, downloaded
from testbed.miniatures import with_fault
from tests.github.act import act, make_workspace
from tests.github.samples import SHA, pull_request_event, workflow_run_event, write_results

pytestmark = pytest.mark.real


@pytest.fixture
def workspace(tmp_path):
    return make_workspace(tmp_path / "workspace")


@pytest.fixture
def one_case(workspace):
    """The inputs for a case of the repository's own, on the real model."""
    (workspace / "cases").mkdir()
    shutil.copy(ROOT / "cases/assets/coffee.jpg", workspace / "cases")
    case = {"prompt": "What is on the table?", "asset": "coffee.jpg", "max_tokens": 8}
    (workspace / "cases/coffee.json").write_text(json.dumps(case))
    inputs = {"engine": "transformers", "device": "cpu", "dtype": "float32", "cases": "cases"}
    return {**inputs, "args": "--diagnosis-seconds 0"}


def test_a_pass_and_then_a_failure_leave_one_comment_and_a_red_check(
    github, workspace, one_case, tmp_path
):
    inputs = {**one_case, "engine-python": sys.executable, "reference-python": sys.executable}
    good = act(github, workspace, pull_request_event(), inputs)
    assert (good.code, good.outputs["verdict"]) == (0, "pass"), good.log

    faulty = with_fault(downloaded(SMOLVLM), tmp_path / "faulty", scale={"connector": 1.1})
    inputs |= {"target-model": str(faulty), "baseline": str(good.files / "results.json")}
    second = github.head["sha"] = "b" * 40
    bad = act(github, workspace, pull_request_event(second), inputs, run=2)
    assert (bad.outputs["verdict"], bad.outputs["exit-code"]) == ("fail", "1"), bad.log
    assert bad.code != 0
    assert "First bad step" in (bad.files / "summary.md").read_text()

    (comment,) = github.comments
    assert [(row.verdict, row.sha) for row in from_marker(comment["body"])] == [("fail", second)]
    assert "1 newly failing" in comment["body"]
    conclusions = [(check["head_sha"], check["conclusion"]) for check in github.checks]
    assert conclusions == [(SHA, "success"), (second, "failure")]
    assert [note["path"] for note in github.checks[1]["annotations"]] == ["cases/coffee.json"]


@pytest.mark.slow
def test_in_place_it_installs_its_own_reference(github, workspace, one_case):
    inputs = {**one_case, "engine-python": sys.executable, "torch-index-url": ""}
    ran = act(github, workspace, pull_request_event(), inputs)
    assert (ran.code, ran.outputs["verdict"]) == (0, "pass"), ran.log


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
