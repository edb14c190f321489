"""`compare`, on the toy model."""

import pytest

from mm_conformance.github.publish import Report, changes_since, preview
from mm_conformance.github.rows import WorkflowJob
from mm_conformance.reports.results_file.reading import load_results
from testbed.fakes.project import Project
from tests.github.samples import context

RUNS = {
    "old": ((), {"noise": 0.7}),
    "same": ((), {"noise": 0.7, "version": 2, "delay": 0.02}),
    "grown": ((), {"noise": 1.05}),
    "nudged": ((), {"noise": 0.7001}),
    "broken": ((), {"noise": 0.7, "fault": "drift", "when": "number 3.", "delay": 0}),
    "fewer": (("--only=case-1*",), {"noise": 0.7, "delay": 0.5}),
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("compare"), [])
    for n in range(20):
        project.case(f"case-{n}", prompt=f"Describe number {n}.", asset=project.picture(f"p{n}"))
    for name, (flags, options) in RUNS.items():
        assert project.run("--out", name, *flags, **options).code == (name == "broken")
    return project


def compare(project, *arguments):
    outcome = project.command("compare", *arguments)
    return outcome.code, outcome.output


def test_a_run_that_is_no_worse_says_which_versions_differ(project):
    code, said = compare(project, "old/recording.jsonl", "same")
    assert code == 0 and "target version of toy, 1 to 2" in said, said
    assert compare(project, "old", "same", "--exact")[0] == 0


def test_an_error_that_has_grown_by_half_is_worse_though_all_pass(project):
    code, said = compare(project, "old", "grown")
    assert code == 1 and "times over 20 inputs that still pass" in said, said
    assert compare(project, "grown", "old")[0] == 0


def test_the_comment_says_so_too(project):
    results = load_results(project.folder / "grown")
    changes = changes_since(project.folder / "old", results, pytest.fail)
    assert "error has grown" in "\n".join(
        preview(context(), Report(WorkflowJob("a"), results, changes), "all")
    )


def test_exact_sees_what_chance_would_hide(project):
    assert [compare(project, "old", "nudged", *flag)[0] for flag in ([], ["--exact"])] == [0, 1]


def test_what_newly_fails_and_what_is_fixed(project):
    (code, said), (back, mended) = (
        compare(project, *o) for o in (("old", "broken"), ("broken", "old"))
    )
    assert (code, back) == (1, 0)
    assert "Newly failing:\n  case-3 on toy" in said and "Fixed:\n  case-3 on toy" in mended


def test_slower_and_missing_cases_are_listed(project):
    code, said = compare(project, "old", "fewer", "--only=case-1*")
    assert code == 0 and "Slower" in said
    code, said = compare(project, "old", "fewer", "--exact")
    assert code == 1 and "Only in the old run:\n  case-0" in said


def test_an_unscored_recording_serves_only_exact(project):
    assert project.command("record", "--out", "recorded", noise=0.7).code == 0
    assert [compare(project, "old", "recorded", *flag)[0] for flag in ([], ["--exact"])] == [2, 0]


def test_what_cannot_be_compared_exits_2(project):
    project.model("other", seed=1)
    assert project.run("--out", "another", "--model=other", "--only=case-2").code == 0
    assert project.run("--out", "apart", "--only=case-2").code == 0
    for pair in (
        ("old", "another"),
        ("fewer", "apart"),
        ("old", "nowhere"),
        ("old", "cases/case-1.json"),
    ):
        code, said = compare(project, *pair)
        assert (code, "Traceback" in said) == (2, False), said
