"""Known failures still run, and nothing that is tried again turns green."""

import pytest

from mm_conformance import KnownFailure, Policy, judge_recording
from tests.fakes.project import TARGET, Project


@pytest.fixture(scope="module")
def birch_fails(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("birch"))
    assert project.run(fault="mirrored", when="birch").code == 1
    return project


@pytest.mark.parametrize(
    ("known", "statuses", "code"),
    [
        ({"case": "birch"}, "pass xfail pass", 0),
        ({"case": "b*", "engine": TARGET, "device": "cpu"}, "pass xfail pass", 0),
        ({"case": "birch", "engine": "toy"}, "pass xfail pass", 0),
        ({"case": "birch", "engine": "vllm"}, "pass fail pass", 1),
        ({"case": "birch", "device": "cuda"}, "pass fail pass", 1),
        ({"case": "[ab]*"}, "xpass xfail pass", 1),
    ],
)
def test_an_entry_applies_by_pattern_engine_and_device(birch_fails, known, statuses, code):
    policy = Policy(known_failures=(KnownFailure(reason="Not ported.", **known),))
    results = judge_recording(birch_fails.out, policy)
    assert " ".join(case.status for case in results.cases) == statuses
    assert results.exit_code == code
    assert all("Not ported." in c.reason for c in results.cases if c.status in ("xfail", "xpass"))


def test_a_pattern_that_matches_nothing_fails_the_run(birch_fails):
    entries = [{"case": name, "reason": "Not ported."} for name in ("birch", "gone/*")]
    file = birch_fails.write("known.json", {"known_failures": entries})
    outcome = birch_fails.command("judge", birch_fails.out, "--known-failures", file, "--out", "x")
    assert outcome.code == 1
    assert "'gone/*' matches no case" in outcome.results["problems"][0]
    assert "<failure" in (outcome.out / "junit.xml").read_text()


def test_an_entry_for_a_case_that_is_not_selected_is_no_mistake(project):
    project.configure(known_failures=[{"case": "birch", "reason": "Not ported."}])
    assert project.run("--only", "apple").code == 0


def test_a_crash_is_no_known_failure(project):
    project.configure(known_failures=[{"case": "birch", "reason": "Not ported."}])
    outcome = project.run(fault="crash", when="birch")
    assert (outcome.code, outcome.statuses["birch"]) == (3, "error")


def test_repeating_shows_what_is_not_deterministic(project):
    outcome = project.run("--repeat=2", fault="nondeterminism", when="birch")
    assert [case["deterministic"] for case in outcome.cases.values()] == [True, False, True]
    assert "toy is not deterministic. Its attempts differ on birch." in outcome.output


@pytest.mark.parametrize(("fault", "status"), [("mirrored", "fail"), ("crash", "error")])
def test_one_bad_attempt_among_good_ones_counts(project, fault, status):
    outcome = project.run("--repeat=3", fault=fault, when="birch", once=str(project.folder / "x"))
    assert outcome.statuses == {"apple": "pass", "birch": status, "cedar": "pass"}
