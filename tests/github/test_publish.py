import socket
import time

import pytest
from click.testing import CliRunner

from mm_conformance.cli.main import main
from mm_conformance.comparison.changes import compare
from mm_conformance.github.api import Api, ApiError
from mm_conformance.reports.results_file.reading import no_results
from tests.github.description import example_event
from tests.github.samples import (
    FAILING,
    PASSING,
    SHA,
    case,
    job_environment,
    outcome,
    post,
    pull_request_event,
    write_results,
)
from tests.github.stand_in import TOKEN, Refusal


def command(github, folder, event, *arguments, **variables):
    environment = {**job_environment(github, folder, event), **variables}
    return CliRunner().invoke(main, ["publish", *map(str, arguments)], env=environment)


def refuse(github, operation, *refusals):
    pending = list(refusals)

    def before(asked):
        if asked == operation and pending:
            raise pending.pop(0)

    github.before = before


def test_the_stand_in_rejects_what_the_description_forbids(github):
    with pytest.raises(ApiError):
        Api(github.url, TOKEN).call("POST", f"/repos/octo/engine/statuses/{SHA}", {"state": "red"})
    assert "'red' is not one of" in github.violations.pop()


@pytest.mark.parametrize("event", ["pull_request", "push", "merge_group"])
def test_the_check_is_on_the_commit_that_people_see(github, tmp_path, event):
    payload = pull_request_event() if event == "pull_request" else example_event(event)
    expected = {"pull_request": SHA, "push": "f" * 40}.get(event)
    result = command(github, tmp_path, payload, write_results(tmp_path, "fail", {"cat": "fail"}))
    assert result.exit_code == 1
    (check,) = github.checks
    assert check["head_sha"] == (expected or payload["merge_group"]["head_sha"])
    assert [(n["path"], n["message"]) for n in check["annotations"]] == [
        ("cases/cat.json", "why cat")
    ]
    assert len(github.comments) == (event == "pull_request")


@pytest.mark.parametrize(
    ("results", "conclusion", "state"),
    [
        (PASSING, "success", "success"),
        (FAILING, "failure", "failure"),
        (no_results("crashed"), "failure", "error"),
    ],
)
def test_only_a_pass_is_green_as_a_check_or_a_status(github, results, conclusion, state):
    post(github, results)
    assert ([check["conclusion"] for check in github.checks], github.statuses) == ([conclusion], [])
    github.writable.remove("checks")
    assert post(github, results) == []
    assert [(s["state"], s["context"]) for s in github.statuses] == [
        (state, "mm-conformance / gpu")
    ]


@pytest.mark.parametrize("scope", ["checks", "statuses"])
def test_an_older_run_does_not_turn_a_commit_green(github, scope):
    github.writable = {scope, "issues"}
    post(github, FAILING, run=2)
    post(github, PASSING, run=1)
    assert len(github.checks + github.statuses) == 1
    post(github, PASSING, run=2, attempt=2)
    assert len(github.checks + github.statuses) == 2


def test_it_leads_with_what_changed_against_the_base_branch(github, tmp_path):
    before = {"broken": "pass", "mended": "fail", "old": "error", "dodged": "fail"}
    now = {"old": "fail", "mended": "pass", "broken": "fail", "added": "fail", "dodged": "skip"}
    base = write_results(tmp_path / "base", "fail", before)
    results = write_results(tmp_path / "now", "fail", now)
    command(github, tmp_path, pull_request_event(), results, "--baseline", base)
    lines = list(filter(None, github.comments[0]["body"].split("\n")))
    assert lines[1:3] == [
        "## ❌ mm-conformance: failed",
        "**Against the base branch:** 2 newly failing, 1 fixed, 1 still failing.",
    ]
    assert [line.partition(":")[0] for line in lines if line.startswith("- ")] == [
        "- **newly failing** ` broken `",
        "- **newly failing** ` added `",
        "- **fixed** ` mended `",
        "- **still failing** ` old `",
    ]


def test_a_missing_baseline_is_a_warning(github, tmp_path):
    results = write_results(tmp_path, "pass", {"cat": "pass"})
    result = command(github, tmp_path, pull_request_event(), results, "--baseline", "absent")
    assert result.exit_code == 0
    assert "not compared with the base branch" in result.output
    assert "base branch" not in github.comments[0]["body"]


@pytest.mark.parametrize(("verdict", "code"), [("pass", 0), ("fail", 1), ("error", 3)])
def test_a_refusal_names_the_permission_and_leaves_the_verdict(github, tmp_path, verdict, code):
    github.writable = set()
    results = write_results(tmp_path, verdict, {"cat": verdict})
    result = command(github, tmp_path, pull_request_event(source="stranger/engine"), results)
    assert result.exit_code == code
    for words in (f"Verdict: {verdict}", "checks: write", "pull-requests: write", "workflow_run"):
        assert words in result.output


def test_a_wrong_token_is_named_and_not_shown(github, tmp_path):
    results = write_results(tmp_path, "pass", {"cat": "pass"})
    result = command(github, tmp_path, pull_request_event(), results, GITHUB_TOKEN="wrong-secret")
    assert "wrong or has expired" in result.output
    assert "wrong-secret" not in result.output


def test_secrets_in_results_are_not_posted(github, tmp_path):
    results = write_results(tmp_path, "error", {}, problems=["401 for hf_abcdefghij"])
    command(github, tmp_path, pull_request_event(), results, HF_TOKEN="hf_abcdefghij")
    assert "401 for ***" in github.comments[0]["body"]
    assert "401 for ***" in github.checks[0]["output"]["summary"]


@pytest.mark.parametrize("name", ["GITHUB_TOKEN", "GITHUB_REPOSITORY", "GITHUB_SHA"])
def test_a_missing_variable_is_named(github, tmp_path, name):
    results = write_results(tmp_path, "pass", {"cat": "pass"})
    result = command(github, tmp_path, {}, results, **{name: None})
    assert (result.exit_code, github.asked) == (2, [])
    assert name in result.output


@pytest.mark.parametrize(
    ("refusals", "waits"),
    [
        ([Refusal(502, "Bad Gateway")] * 3, [1, 2, 4]),
        ([Refusal(403, "slow down", {"Retry-After": 7})], [7]),
        ([Refusal(429, "slow down"), Refusal(403, "secondary rate limit")], [60, 120]),
        ([Refusal(403, "", {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": 1030})], [31]),
    ],
)
def test_it_waits_as_asked_and_tries_again(github, monkeypatch, refusals, waits):
    monkeypatch.setattr(time, "time", lambda: 1000)
    refuse(github, "checks/create", *refusals)
    slept = []
    assert post(github, PASSING, pull=None, sleep=slept.append) == []
    assert (slept, len(github.checks), github.statuses) == (waits, 1, [])


def test_it_does_not_hold_a_runner_for_an_hour(github):
    refuse(github, "checks/create", Refusal(403, "rate limit", {"Retry-After": 3600}))
    slept = []
    (warning,) = post(github, PASSING, pull=None, sleep=slept.append)
    assert (warning, slept) == ("could not post the check: 403 rate limit; try again later", [])


def test_an_unreachable_server_is_one_error():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        api = Api(f"http://127.0.0.1:{unlistening.getsockname()[1]}", TOKEN, lambda _: None)
        with pytest.raises(ApiError, match="no answer from"):
            api.call("GET", "/user")


@pytest.mark.parametrize("file", ["", "/etc/cat.json", "../cat.json", "a\nb.json"])
def test_only_files_of_the_repository_are_annotated(github, file):
    post(github, outcome("", case("cat", "fail", file=file)))
    assert github.checks[0]["annotations"] == []


def shown(github):
    """Whether the comment and the last check or status are green."""
    last = (github.checks or github.statuses)[-1]
    is_green = last.get("conclusion", last.get("state")) == "success"
    return "## ✅" in github.comments[0]["body"], is_green


@pytest.mark.parametrize("scope", ["checks", "statuses"])
@pytest.mark.parametrize("name", [["--name=gpu"], []])
def test_a_result_by_hand_comes_after_one_run_and_before_the_next(github, tmp_path, scope, name):
    github.writable = {scope, "issues"}
    red = write_results(tmp_path / "red", "fail", {"cat": "fail"})
    green = write_results(tmp_path / "green", "pass", {"cat": "pass"})
    steps = [(green, "20000000000"), (red, None), (green, "20000000001")]
    for results, run in steps:
        command(github, tmp_path, pull_request_event(), results, *name, GITHUB_RUN_ID=run)
        assert shown(github) == (results is green,) * 2


@pytest.mark.parametrize("scope", ["checks", "statuses"])
@pytest.mark.parametrize("second", ["first", "second"])
def test_one_job_that_publishes_red_and_then_green_stays_red(github, tmp_path, scope, second):
    github.writable = {scope, "issues"}
    targets = [{"engine": "vllm"}]
    for folder, verdict in (("first", "fail"), (second, "pass")):
        results = write_results(tmp_path / folder, verdict, {"cat": verdict}, targets=targets)
        command(github, tmp_path, pull_request_event(), results)
    assert shown(github) == (False, False)
    results = write_results(tmp_path / "first", "pass", {"cat": "pass"}, targets=targets)
    command(github, tmp_path, pull_request_event(), results, GITHUB_RUN_ATTEMPT="2")
    assert shown(github) == (True, True)


def test_two_jobs_of_one_name_share_the_worse_check(github):
    post(github, FAILING, origin="a")
    post(github, PASSING, origin="b")
    assert shown(github) == (False, False)
    post(github, PASSING, origin="a", attempt=2)
    assert shown(github) == (True, True)


@pytest.mark.parametrize("says", [{"shard": "1/2"}, {"notes": ["This is shard 1/2. Only"]}])
def test_a_passing_shard_is_not_posted(github, tmp_path, says):
    results = write_results(tmp_path, "pass", {"cat": "pass"}, **says)
    result = command(github, tmp_path, pull_request_event(), results)
    assert (result.exit_code, github.checks, github.comments) == (2, [], [])
    assert "`merge`" in result.output


def test_a_baseline_that_judged_nothing_is_not_compared(github, tmp_path):
    base = write_results(tmp_path / "base", "error", {"cat": "error"})
    results = write_results(tmp_path / "now", "fail", {"cat": "fail"})
    result = command(github, tmp_path, pull_request_event(), results, "--baseline", base)
    assert "not compared" in result.output
    assert "still failing" not in github.comments[0]["body"]


def test_a_case_that_the_baseline_never_ran_is_newly_failing():
    before = outcome("", case("a", "pass"), case("b", "error", awaits="target"))
    assert compare(outcome("", case("b", "fail")), before).counts == (1, 0, 0)


def test_the_comment_lists_what_was_excluded(github, tmp_path):
    results = write_results(tmp_path, "pass", {"cat": "pass"}, excluded=["dog"])
    command(github, tmp_path, pull_request_event(), results)
    assert "1 pass; 1 excluded" in github.comments[0]["body"]
    assert "excluded: dog" in github.comments[0]["body"]


def by_hand(github, folder, verdict, *flags, **event):
    results = write_results(folder, verdict, {"cat": verdict})
    command(github, folder, pull_request_event(**event), results, *flags, GITHUB_RUN_ID=None)


def test_a_pass_by_hand_does_not_hide_the_job_that_ends_later(github, tmp_path):
    post(github, PASSING, "other")
    by_hand(github, tmp_path, "pass", "--name=gpu")
    time.sleep(0.01)
    post(github, FAILING)
    assert shown(github) == (False, False)


def test_a_pass_by_hand_for_an_older_commit_does_not_hide_a_newer_failure(github, tmp_path):
    post(github, PASSING, sha="b" * 40)
    post(github, FAILING, run=2)
    by_hand(github, tmp_path, "pass", "--name=gpu", sha="b" * 40)
    assert not shown(github)[0]


@pytest.mark.parametrize(("flags", "is_green"), [([], False), (["--name=gpu"], True)])
def test_by_hand_too_only_a_name_replaces_a_failure(github, tmp_path, flags, is_green):
    for verdict in ("fail", "pass"):
        by_hand(github, tmp_path, verdict, *flags)
    assert shown(github) == (is_green, is_green)


@pytest.mark.parametrize(("verdict", "code"), [("pass", 0), ("fail", 1)])
def test_a_dry_run_prints_what_would_be_posted_and_needs_no_variable(
    github, tmp_path, verdict, code
):
    results = write_results(tmp_path, verdict, {"cat": verdict}, commits=[{"sha": SHA}])
    shown = CliRunner().invoke(main, ["publish", str(results), "--dry-run", "--name=gpu"])
    assert (shown.exit_code, github.asked) == (code, [])
    command(github, tmp_path, pull_request_event(), results, "--name=gpu")
    (check,) = github.checks
    assert f"{check['name']}`: {check['conclusion']}" in shown.output
    lines = github.comments[0]["body"].splitlines()[1:]
    assert {line for line in lines if "https://" not in line} <= {*shown.output.splitlines()}


def test_the_comment_links_the_report_and_leads_with_a_caution(github, tmp_path):
    results = write_results(tmp_path, "pass", {"cat": "pass"}, cautions=["Another one ran."])
    command(github, tmp_path, pull_request_event(), results, "--artifact=reports")
    lines = list(filter(None, github.comments[0]["body"].splitlines()))
    assert "Another one ran." in lines[2]
    assert "[report.html](https://github.example/octo/engine/actions/runs/1#artifacts)" in lines[5]


def test_annotations_that_may_have_arrived_are_not_sent_again(github):
    cases = tuple(case(f"c{n}", "fail", file=f"cases/c{n}.json") for n in range(60))
    refuse(github, "checks/update", Refusal(502, "Bad Gateway"))
    (warning,) = post(github, outcome("", *cases), pull=None)
    assert (github.asked.count("checks/update"), github.checks[0]["conclusion"]) == (1, "failure")
    assert "some annotations may be missing" in warning


def test_a_namesake_that_fails_while_a_pass_is_posted_keeps_the_check_red(github):
    def before(operation):
        if operation == "checks/create":
            github.before = lambda _: None
            post(github, FAILING, origin="a")

    github.before = before
    post(github, PASSING, origin="b")
    assert shown(github) == (False, False)
