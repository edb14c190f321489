"""results.json says how each check has fared, and which could not run."""

import json

import pytest

from mm_conformance.judge.checks.table import CASE_CHECKS, REQUEST_CHECKS, RUN_CHECKS
from mm_conformance.reports.results_file.writing import results_json
from mm_conformance.settings.policy import KnownFailure, Policy
from testbed.fakes.project import Project
from tests.judge.making import exchange, judged


def written(*arguments, **options):
    return json.loads(results_json(judged(*arguments, **options)))


def flatten(logits):
    logits *= 0.5


@pytest.mark.parametrize("checks", [REQUEST_CHECKS, CASE_CHECKS, RUN_CHECKS])
def test_each_check_has_an_id_of_its_own(checks):
    assert len({check.id for check in checks}) == len(checks)


def test_a_pass_names_the_checks_that_it_did_without(tmp_path):
    results = written(tmp_path, exchange())
    (case,) = results["cases"]
    assert (case["status"], case["not_run"]) == ("pass", {"spelling": "text"})
    assert (case["checks"]["logprobs"], case["checks"]["spelling"]) == ("pass", "not-run")
    assert results["run_checks"]["t"]["not_run"] == {"bias": "enough-requests"}


def test_a_check_that_nobody_asked_for_is_not_listed(tmp_path):
    (case,) = written(tmp_path, exchange(), policy=Policy(check="tokens"))["cases"]
    assert "tokens" in case["checks"]
    assert not {"logprobs", "latency", "routing", "own-weights"} & set(case["checks"])


def test_accepted_weak_evidence_still_shows_what_was_not_checked(tmp_path):
    bare = exchange(top_k=1).answering(prompt_ids=None)
    policy = Policy(accept=("tokens-only", "no-prompt-ids"))
    (case,) = written(tmp_path, bare, policy=policy)["cases"]
    assert case["status"] == "pass"
    assert case["not_run"] == {"prompt": "prompt", "logprobs": "logprobs", "spelling": "text"}
    assert case["checks"]["choice"] == "pass"


def test_weights_that_were_not_handed_over_leave_their_check_unrun(tmp_path):
    (case,) = written(tmp_path, exchange(), declare=("int8",))["cases"]
    assert case["not_run"]["own-weights"] == "own-weights"


def test_the_least_reassuring_attempt_counts_and_an_excuse_hides_no_check(tmp_path):
    policy = Policy(known_failures=(KnownFailure("case-0", "It is known."),))
    (case,) = written(tmp_path, [exchange(), exchange(fault=flatten)], policy=policy)["cases"]
    assert (case["status"], case["checks"]["logprobs"]) == ("xfail", "fail")


def test_a_problem_names_its_check(tmp_path):
    results = written(tmp_path, exchange(blind=True))
    assert [scope["check"] for scope in results["problem_scopes"]] == ["media"]
    assert results["run_checks"]["t"]["checks"]["media"] == "weak"


def test_nothing_passes_without_an_answer_and_a_shard_leaves_the_run_unchecked(tmp_path):
    project = Project(tmp_path, ["apple", "birch"])
    crashed = project.run("--shard=1/2", "--max-latency=100", fault="refuse")
    (case,) = crashed.cases.values()
    assert set(case["checks"].values()) == {"not-run"}
    assert (case["not_run"]["logprobs"], case["not_run"]["latency"]) == ("answer", "answer")
    assert crashed.results["run_checks"]["toy"]["not_run"]["media"] == "all-shards"


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("words", "options"),
    [(["run"], {"fault": "crash", "when": "load"}), (["run", "--device=cuda"], {})],
)
def test_no_check_passes_on_a_target_that_has_not_started(tmp_path, words, options):
    checks = Project(tmp_path, ["apple"]).command(*words, **options).results["run_checks"]["toy"]
    assert set(checks["checks"].values()) == {"not-run"}
    assert (checks["not_run"]["loaded"], checks["not_run"]["media"]) == ("started", "green-cases")


@pytest.mark.lengthy
def test_a_recording_without_scores_lists_the_checks_that_await_them(tmp_path):
    checks = Project(tmp_path, ["apple"]).command("record").results["run_checks"]["toy"]
    assert {"any-passed", "few-spikes", "media"} <= set(checks["not_run"])


def test_checks_of_the_passing_cases_do_not_pass_without_one(tmp_path):
    checks = written(tmp_path, exchange(fault=flatten))["run_checks"]["t"]
    assert {"any-passed", "few-spikes"} <= set(checks["not_run"])


def test_what_no_flag_can_accept_is_an_error_and_not_weak(tmp_path):
    policy = Policy(known_failures=(KnownFailure("case-0", "It is known."),))
    results = written(tmp_path, exchange(fault=flatten), policy=policy)
    assert results["run_checks"]["t"]["checks"]["any-passed"] == "error"
