"""Blank media is scored on few tokens, and a case's result is what all of them would give."""

import json
import subprocess
import sys

import numpy as np
import pytest

from mm_conformance.recording.entries import Rescored
from mm_conformance.recording.file import Recording
from testbed.fakes.project import Outcome, Project

LENGTH = 48
WITH_WHOLE_PASSES = """
import runpy
from mm_conformance.run.score import cases
cases.with_one_blank_opening = lambda *_: None
runpy.run_module("mm_conformance", run_name="__main__")
"""


def project_with(folder, strength):
    """Make a case with two long answers, for a toy whose logits a picture moves by `strength`."""
    project = Project(folder, cases=())
    project.model(strength=strength)
    requests = [{"prompt": "Describe it."}, {"prompt": "Tell a story."}]
    project.case("apple", requests=requests, asset=project.picture("apple"), max_tokens=LENGTH)
    return project


def steps_on_blank(outcome):
    """Return, for each answer of the last attempt, the number of steps scored on blank media."""
    entries = Recording.open(outcome.out / "recording.jsonl").entries_of("apple")
    last = [entry for entry in entries if isinstance(entry, Rescored)][-1]
    return [
        0 if scores.blank is None else np.any(scores.blank != scores.reference, axis=1).sum()
        for (scores,) in last.readings
    ]


def test_an_opening_that_fails_by_itself_settles_the_case(tmp_path):
    outcome = project_with(tmp_path, 1).run()
    assert (outcome.code, outcome.cases["apple"]["depends_on_media"]) == (0, True)
    assert steps_on_blank(outcome) == [17, 0]


def test_a_faint_picture_is_scored_whole_and_depends_on_the_tolerance(tmp_path):
    project = project_with(tmp_path, 0.03)
    outcome = project.run()
    assert (outcome.code, steps_on_blank(outcome)) == (0, [LENGTH + 1] * 2)
    loose = project.command("judge", outcome.out, "--tolerance", 4, "--out", "loose")
    assert (loose.code, loose.cases["apple"]["depends_on_media"]) == (3, False)


@pytest.mark.parametrize("strength", [0.003, 0.1, 0.2, 0.4])
def test_the_result_is_that_of_whole_passes_at_the_highest_tolerance(tmp_path, strength):
    project = project_with(tmp_path, strength)
    cut = project.run("--tolerance", 4)
    arguments = "-c", WITH_WHOLE_PASSES, "run", "--tolerance=4", "--out=whole"
    done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=project.env, check=False)
    whole = Outcome(done.returncode, "", tmp_path / "whole")
    assert steps_on_blank(whole) == [LENGTH + 1] * 2
    assert (cut.code, cut.statuses) == (whole.code, whole.statuses)
    assert cut.cases["apple"]["depends_on_media"] == whole.cases["apple"]["depends_on_media"]


def test_a_cases_own_tolerance_counts_before_an_opening_settles_it(tmp_path):
    project = project_with(tmp_path, 0.2)
    assert steps_on_blank(project.run()) == [17, 0]
    case = json.loads((tmp_path / "cases/apple.json").read_text())
    project.case("apple", **case, tolerance=4)
    assert steps_on_blank(project.run()) == [LENGTH + 1] * 2


def test_a_case_that_waits_for_whole_passes_still_parts_the_references_crashes(tmp_path):
    project = Project(tmp_path, cases=())
    project.model(strength=0.03, reference={"fault": "crash", "when": "Crash"})
    for name, prompt in {"a": "Crash.", "b": "Go on.", "c": "Crash.", "d": "Go on."}.items():
        project.case(name, prompt=prompt, asset=project.picture(name), max_tokens=LENGTH)
    assert project.run().statuses == {"a": "error", "b": "pass", "c": "error", "d": "pass"}
