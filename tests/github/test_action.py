"""The action's first step around the real command, with a toy model."""

import re
import sys

import pytest

from tests.fakes.project import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def step(project, **inputs):
    """Its outcome, its outputs and its job summary."""
    outputs, summary = project.folder / "outputs", project.folder / "job-summary"
    for file in (outputs, summary):
        file.write_text("")
    if inputs.get("command", "run") in ("run", "record"):
        inputs = {"device": "cpu", **inputs}
    project.env = {
        **{name: value for name, value in project.env.items() if not name.startswith("INPUT_")},
        **{f"INPUT_{name.upper()}": value for name, value in inputs.items()},
        "GITHUB_OUTPUT": str(outputs),
        "GITHUB_STEP_SUMMARY": str(summary),
        "MM_CONFORMANCE_ENGINE_PYTHON": sys.executable,
        "MM_CONFORMANCE_REFERENCE_PYTHON": sys.executable,
    }
    outcome = project.command("action-step", "run")
    pairs = re.findall(r"^([\w-]+)<<\w+\n(.*)$", outputs.read_text(), re.MULTILINE)
    return outcome, dict(pairs), summary.read_text()


@pytest.mark.parametrize(
    ("option", "code", "verdict"), [("", 0, "pass"), ("fault=channels-swapped", 1, "fail")]
)
def test_recording_succeeds_without_passing_and_scoring_decides(project, option, code, verdict):
    outcome, outputs, summary = step(project, command="record", out="half", engine_option=option)
    assert (outcome.code, outputs["exit-code"]) == (0, "0"), outcome.output
    assert (outputs["verdict"], outputs["publish"]) == ("error", "none")
    assert "recorded" in summary
    assert "::error" not in outcome.output

    outcome, outputs, _ = step(project, command="score", recordings=outputs["recording"])
    assert (outcome.code, outputs["verdict"], outputs["publish"]) == (code, verdict, "all")
    assert ("::error file=cases/apple.json" in outcome.output) == (verdict == "fail")


def test_a_recording_whose_target_never_started_fails_the_step(project):
    options = "fault=crash\nwhen=load"
    outcome, outputs, summary = step(project, command="record", engine_option=options)
    assert (outcome.code, outputs["verdict"]) == (3, "error"), outcome.output
    assert "could not be judged" in summary


def test_shards_are_merged_and_a_missing_one_is_not_green(project):
    for number in (1, 2):
        outcome, outputs, _ = step(project, shard=f"{number}/2", out=f"shards/{number}")
        assert (outcome.code, outputs["publish"]) == (0, "none"), outcome.output
    outcome, outputs, _ = step(project, command="merge", recordings="shards/**/recording.jsonl")
    assert (outcome.code, outputs["verdict"], len(outcome.statuses)) == (0, "pass", 3)

    outcome, outputs, _ = step(project, command="merge", recordings="shards/1/recording.jsonl")
    assert outcome.code in (2, 3)
    assert outputs["verdict"] == outcome.results["verdict"] == "error"


def test_a_flag_that_the_command_refuses_still_leaves_every_report(project):
    outcome, outputs, summary = step(project, args="--no-such-flag")
    assert (outcome.code, outputs["verdict"]) == (2, "error")
    assert "--no-such-flag" in summary
    for name in ("results", "junit", "summary", "report"):
        assert "--no-such-flag" in (project.folder / outputs[name]).read_text()
