"""What an answer says about itself is checked, whatever the --check."""

from dataclasses import replace

import pytest

from mm_conformance import Policy, judge_recording
from testbed.fakes.project import Project
from tests.judge.making import exchange, judged

CHECKS = ["noise", "tokens", "text", "top-k"]


@pytest.mark.parametrize(("fault", "k", "code"), [("101st", 10, 1), ("8th", 7, 1), ("8th", 8, 0)])
def test_a_rank_is_counted_among_all_tokens(tmp_path, fault, k, code):
    assert Project(tmp_path).run("--check=top-k", f"--top-k={k}", fault=fault, noise=0).code == code


@pytest.mark.parametrize("fault", ["empty", "false-stop"])
def test_a_false_ending_passes_no_check(tmp_path, fault):
    project = Project(tmp_path)
    project.run("--declare=int4", "--check=text", "--dtype=float32", fault=fault, noise=0)
    for check in CHECKS:
        results = judge_recording(project.out, Policy(check, accept=("coarse-floor",)))
        assert {case.status for case in results.cases} == {"fail"}, check


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(("ends", "status"), [(True, "pass"), (False, "fail")])
def test_an_empty_answer_is_right_only_where_the_reference_ends_too(tmp_path, check, ends, status):
    empty = replace(exchange(steps=0, ends=ends).answering(stop="stop"), max_tokens=8)
    assert judged(tmp_path, empty, policy=Policy(check)).cases[0].status == status


def test_stopping_early_is_a_choice_that_a_coarse_floor_does_not_excuse(tmp_path):
    early = replace(exchange(steps=6, noise=0, twin=2).answering(stop="stop"), max_tokens=8)
    for check in CHECKS[1:]:
        assert judged(tmp_path, early, policy=Policy(check), declare=("int4",)).verdict == "fail"


@pytest.mark.parametrize("fault", ["nan-time", "negative-time"])
def test_an_impossible_time_meets_no_budget(tmp_path, fault):
    project = Project(tmp_path)
    outcome = project.run(fault=fault)
    assert (outcome.code, "impossible times" in outcome.output) == (0, True)
    assert judge_recording(project.out, Policy(max_first_token=60)).exit_code == 3
