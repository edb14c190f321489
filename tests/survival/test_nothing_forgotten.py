"""Every crash and restart stays in the verdict."""

import pytest

from testbed.fakes.checks import assert_not_green


def test_a_crash_outside_any_case_stays_through_resuming(project):
    options = {"fault": "crash", "when": "load", "once": str(project.folder / "crashed")}
    for flags in ([], ["--resume"]):
        outcome = project.run(*flags, **options)
        assert (outcome.code, "SIGSEGV" in outcome.results["problems"][0]) == (3, True)
        assert_not_green(outcome.out)
    assert set(outcome.statuses.values()) == {"pass"}


@pytest.mark.parametrize("when", ["Describe the apple.", "birch"])
def test_a_restarted_engine_must_be_on_the_same_device(project, when):
    mark = str(project.folder / "crashed")
    outcome = project.run(fault="crash", when=when, once=mark, moves=mark, device="cuda:0")
    assert (outcome.code, outcome.statuses["cedar"]) == (3, "error")
    assert "came back as another engine" in outcome.output
    assert "device" in outcome.results["problems"][0]
    assert "SIGSEGV" in (outcome.out / "summary.md").read_text()


def test_a_crash_on_a_case_that_the_model_cannot_take_is_no_skip(project):
    project.model(modalities=["text"])
    project.case("words", prompt="Count.")
    outcome = project.run(fault="crash", when="birch")
    assert (outcome.code, outcome.statuses["apple"], outcome.statuses["birch"]) == (
        3,
        "skip",
        "error",
    )


def test_a_crash_after_the_last_answer_is_told(project):
    outcome = project.run(fault="crash", when="close")
    assert (outcome.code, "SIGSEGV" in outcome.results["notes"][0]) == (0, True)


def test_a_folder_that_holds_no_model_is_bad_input(project):
    outcome = project.run("--model", "pictures")
    assert (outcome.code, "pictures cannot be loaded" in outcome.output) == (2, True)


def test_a_hang_while_loading_stays_through_resuming(project):
    options = {"fault": "hang", "when": "load", "once": str(project.folder / "hung")}
    assert project.run("--load-timeout=5", **options).code == 3
    assert project.run("--resume", **options).code == 3


def test_neither_the_references_refusal_nor_a_mistyped_command_hides_a_crash(project):
    project.model(reference={"fault": "refuse", "when": "birch", "once": str(project.folder / "r")})
    options = {"fault": "crash", "when": "birch", "once": str(project.folder / "crashed")}
    assert "SIGSEGV" in project.run(**options).cases["birch"]["reason"]
    assert project.run("--only=absent", **options).code == 2
    assert "SIGSEGV" in project.run("--resume", **options).cases["birch"]["reason"]
