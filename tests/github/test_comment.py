import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mm_conformance.github.rows import MARKER, from_marker
from tests.github.samples import FAILING, PASSING, post
from tests.github.stand_in import BOT

NEXT = "b" * 40


def body(github):
    (comment,) = github.comments
    return comment["body"]


def verdicts(github):
    return sorted((row.name, row.verdict) for row in from_marker(body(github)))


def heading(github):
    return body(github).split("\n")[2]


def test_a_later_run_updates_the_comment_in_place(github):
    assert post(github, PASSING) == []
    first = github.comments[0]["id"]
    assert heading(github) == "## ✅ mm-conformance: passed"
    post(github, FAILING, run=2)
    assert heading(github) == "## ❌ mm-conformance: failed"
    assert github.comments[0]["id"] == first
    assert "https://github.example/octo/engine/actions/runs/2/attempts/1" in body(github)


def test_one_failing_job_of_a_matrix_decides_the_heading(github):
    post(github, FAILING, "rocm")
    post(github, PASSING, "cuda")
    assert verdicts(github) == [("cuda", "pass"), ("rocm", "fail")]
    assert heading(github) == "## ❌ mm-conformance: failed in 1 of 2 jobs"
    assert "` cat `: ` far `" in body(github)


def test_jobs_that_share_a_name_keep_a_row_each(github):
    post(github, FAILING, origin="first")
    post(github, PASSING, origin="second")
    assert verdicts(github) == [("gpu", "fail"), ("gpu", "pass")]


@pytest.mark.parametrize(
    "older", [{"run": 4}, {"run": 4, "attempt": 9}, {"run": 5}, {"run": 4, "sha": NEXT}]
)
def test_an_older_run_never_overwrites_a_newer(github, older):
    post(github, FAILING, run=5, attempt=2)
    before = body(github)
    assert post(github, PASSING, **older) == []
    assert body(github) == before


def test_a_new_commit_is_not_green_until_the_other_jobs_report(github):
    post(github, FAILING, "rocm")
    github.head["sha"] = NEXT
    post(github, PASSING, "cuda", run=2, sha=NEXT)
    assert heading(github) == "## ⏳ mm-conformance: 1 job has not reported on this commit"
    post(github, PASSING, "rocm", run=2, sha=NEXT)
    assert heading(github) == "## ✅ mm-conformance: passed in 2 of 2 jobs"


def test_a_job_that_left_the_matrix_goes_after_one_commit(github):
    post(github, FAILING, "rocm")
    for run, sha in ((2, NEXT), (3, "c" * 40)):
        github.head["sha"] = sha
        post(github, PASSING, "cuda", run=run, sha=sha)
    assert verdicts(github) == [("cuda", "pass")]


def test_jobs_that_finish_together_lose_no_row(github):
    names = [f"job {number}" for number in range(6)]
    # Each has seen no comment before any creates one.
    together = threading.Barrier(len(names), timeout=60)
    github.before = lambda operation: (
        operation == "issues/create-comment" and not github.comments and together.wait()
    )
    with ThreadPoolExecutor(len(names)) as pool:
        assert not any(pool.map(lambda name: post(github, FAILING, name), names))
    assert verdicts(github) == [(name, "fail") for name in names]


@pytest.mark.parametrize("other", [{"run": 1}, {"run": 2, "sha": NEXT}])
def test_a_stalled_write_is_repaired_after_the_other_job_has_left(github, other):
    post(github, PASSING, "first")

    def overtake(operation):
        if operation == "issues/update-comment":
            github.before = lambda _: None
            github.head["sha"] = other.get("sha", github.head["sha"])
            post(github, FAILING, "quick", **other)

    github.before = overtake
    post(github, PASSING, "stalled")
    assert verdicts(github) == [("first", "pass"), ("quick", "fail"), ("stalled", "pass")]


def test_without_check_runs_a_job_restores_its_overwritten_row(github):
    github.writable = {"issues", "statuses"}
    post(github, PASSING, "cuda")
    stale = [body(github)]
    post(
        github,
        FAILING,
        "rocm",
        sleep=lambda _: stale and github.comments[0].update(body=stale.pop()),
    )
    assert verdicts(github) == [("cuda", "pass"), ("rocm", "fail")]


def test_the_comment_is_found_on_a_later_page(github):
    for number in range(130):
        github.add_comment(f"remark {number}", {"login": "someone", "type": "User"})
    post(github, PASSING)
    post(github, FAILING, run=2)
    assert len(github.comments) == 131
    assert "failed" in github.comments[-1]["body"]


def test_a_copy_of_the_comment_by_a_person_is_neither_read_nor_edited(github):
    post(github, PASSING, run=99)
    forged = body(github)
    github.comments[0]["user"] = {"login": "someone", "type": "User"}
    github.checks.clear()
    post(github, FAILING)
    assert github.comments[0]["body"] == forged
    assert [row.verdict for row in from_marker(github.comments[1]["body"])] == ["fail"]


def test_a_personal_token_finds_its_own_comment(github):
    github.user = {"login": "ci-account", "type": "User"}
    post(github, PASSING)
    post(github, FAILING, run=2)
    assert verdicts(github) == [("gpu", "fail")]


def test_a_damaged_comment_is_replaced(github):
    github.add_comment(f"{MARKER}edited -->", BOT)
    post(github, PASSING)
    assert verdicts(github) == [("gpu", "pass")]
