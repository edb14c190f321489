import json

import pytest
from click.testing import CliRunner

from mm_conformance.cli.main import main
from mm_conformance.github.rows import from_marker
from tests.github.samples import SHA, job_environment, workflow_run_event, write_results


@pytest.fixture
def downloads(tmp_path):
    return tmp_path / "downloads"


@pytest.fixture
def step(github, tmp_path, downloads):
    github.head = {"sha": SHA, "repo": {"full_name": "stranger/engine"}, "label": "stranger:topic"}

    def run(**changes):
        environment = job_environment(github, tmp_path, workflow_run_event(**changes))
        environment["INPUT_RESULTS"] = str(downloads)
        return CliRunner().invoke(main, ["action-step", "publish-artifacts"], env=environment)

    return run


def rows(github):
    (comment,) = github.comments
    return {row.name: row.verdict for row in from_marker(comment["body"])}


def test_each_artifact_is_a_row_on_the_pull_request_that_github_names(github, step, downloads):
    write_results(downloads / "cuda", "pass", {"cat": "pass"}, sha="e" * 40, pull=1)
    write_results(downloads / "rocm", "fail", {"cat": "fail"})
    (downloads / "rocm" / "summary.md").write_text("@everyone")
    assert step(conclusion="failure").exit_code == 0
    assert rows(github) == {"ci / cuda": "pass", "ci / rocm": "fail"}
    assert [(c["name"], c["head_sha"], c["conclusion"]) for c in github.checks] == [
        ("mm-conformance / ci / cuda", SHA, "success"),
        ("mm-conformance / ci / rocm", SHA, "failure"),
    ]
    assert "@everyone" not in github.comments[0]["body"]
    assert "/actions/runs/55/" in github.comments[0]["body"]


@pytest.mark.parametrize("head", [{"sha": "b" * 40}, {"repo": {"full_name": "stranger/other"}}])
def test_another_commit_or_repository_gets_no_comment(github, step, downloads, head):
    write_results(downloads, "pass", {"cat": "pass"})
    github.head.update(head)
    assert step().exit_code == 0
    assert (github.comments, len(github.checks)) == ([], 1)


@pytest.mark.parametrize(
    "content",
    [
        b"\xff not JSON",
        b"[" * 100_000,
        {"format": 2, "verdict": "pass", "cases": [{"id": "a", "status": "pass"}]},
        {"format": 1, "verdict": "fail", "cases": [{"id": 1, "status": "fail"}]},
        {"format": 1, "verdict": "fail", "cases": [{"id": "a", "status": "**bold**"}]},
        {"format": 1, "verdict": "pass", "cases": []},
        {"format": 1, "verdict": "pass", "cases": [{"id": "a", "status": "fail"}]},
        {
            "format": 1,
            "verdict": "pass",
            "complete": False,
            "cases": [{"id": "a", "status": "pass"}],
        },
    ],
    ids=range(8),
)
def test_a_bad_artifact_is_an_error_and_never_green(github, step, downloads, content):
    downloads.mkdir()
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    (downloads / "results.json").write_bytes(data)
    assert step().exit_code == 0
    assert rows(github) == {"ci": "error"}


def test_a_link_in_the_artifact_is_not_followed(github, step, downloads, tmp_path):
    elsewhere = write_results(tmp_path / "elsewhere", "pass", {"cat": "pass"})
    (downloads / "cuda").mkdir(parents=True)
    (downloads / "cuda" / "results.json").symlink_to(elsewhere / "results.json")
    (downloads / "rocm").symlink_to(elsewhere)
    step()
    assert rows(github) == {"ci / cuda": "error"}


def test_a_flood_of_artifacts_makes_one_check(github, step, downloads):
    for number in range(51):
        (downloads / str(number)).mkdir(parents=True)
    step()
    assert (rows(github), len(github.checks)) == ({"ci": "error"}, 1)


def test_a_job_that_uploaded_nothing_is_an_error_until_it_is_run_again(github, step, downloads):
    write_results(downloads / "cuda", "pass", {"cat": "pass"})
    step(conclusion="failure")
    assert rows(github) == {"ci / cuda": "pass", "ci": "error"}
    write_results(downloads / "rocm", "pass", {"cat": "pass"})
    step(run_attempt=2)
    assert rows(github) == {"ci / cuda": "pass", "ci / rocm": "pass"}


def test_a_run_that_awaits_approval_posts_nothing(github, step):
    assert step(conclusion="action_required").exit_code == 0
    assert github.asked == []


def test_the_job_fails_when_it_cannot_post(github, step, downloads):
    write_results(downloads, "pass", {"cat": "pass"})
    github.writable.remove("issues")
    result = step()
    assert result.exit_code == 3
    assert "pull-requests: write" in result.output
