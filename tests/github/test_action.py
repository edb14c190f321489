"""The action's first step around the real command, with a toy model."""

import re

import pytest

from mm_conformance.reports.results_file.reading import results_or_error
from testbed.fakes.project import TOY, Project
from tests.github.samples import post
from tests.github.step import step


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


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


def test_in_a_job_junit_names_each_cases_file(project):
    project.env["GITHUB_ACTIONS"] = "true"
    step(project)
    assert 'file="cases/apple.json"' in (project.out / "junit.xml").read_text()


def test_only_the_engine_gets_the_libraries_of_another_torch(project, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/libc10.so").touch()
    project.env["LD_LIBRARY_PATH"] = both = f"{tmp_path}/torch:/driver"
    check = "import os\nassert os.environ['LD_LIBRARY_PATH'] == {!r}\n"
    for name, path in (("engine", both), ("reference", "/driver")):
        (tmp_path / f"{name}.py").write_text(check.format(path) + TOY.read_text())
    outcome, _, _ = step(project, engine="engine.py:Target", reference="reference.py:Reference")
    assert outcome.code == 0, outcome.output


@pytest.mark.lengthy
def test_a_run_that_outlasts_timeout_minutes_leaves_an_error_to_post(project):
    outcome, outputs, summary = step(project, engine_option="fault=hang", timeout_minutes="0.08")
    assert (outcome.code, outputs["verdict"], outputs["publish"]) == (3, "error", "all")
    assert "the input timeout-minutes has run out" in outcome.output
    assert "could not be judged" in summary


@pytest.mark.parametrize("minutes", ["0", "1h", "-5"])
def test_timeout_minutes_must_be_a_number_above_0(project, minutes):
    outcome, _, summary = step(project, timeout_minutes=minutes)
    assert (outcome.code, "timeout-minutes" in summary) == (2, True)


def test_the_comment_has_the_parity_figures_of_the_stored_results(project, github):
    outcome, _, _ = step(project)
    post(github, results_or_error(project.out))
    (figures,) = re.findall(r"Parity: .*", outcome.output)
    assert figures in github.comments[0]["body"]
