"""A resumed run ends as an uninterrupted one would, or refuses."""

import shutil

import pytest

from benchmarks.soak import soak
from testbed.fakes.checks import assert_not_green, judged
from testbed.fakes.project import TOY, Project


def cut_within(recording, start):
    """Tears the file in the middle of the line that starts so."""
    text = recording.read_text()
    recording.write_text(text[: text.index(start) + len(start) + 20])


@pytest.mark.parametrize(
    ("start", "asked_again"),
    [
        ('{"entry":"header"', ["apple", "birch", "cedar"]),
        ('{"entry":"answers","case":"birch"', ["birch", "cedar"]),
        ('{"entry":"scores","case":"birch"', []),
    ],
)
def test_it_goes_on_from_a_torn_line(project, start, asked_again):
    calls = project.folder / "calls"
    options = {"calls": str(calls), "fault": "mirrored", "when": "cedar"}
    expected = judged(project.run(**options).results)
    cut_within(project.out / "recording.jsonl", start)
    calls.unlink()
    assert judged(project.run("--resume", **options).results) == expected
    assert [
        name for name in ("apple", "birch", "cedar") if name in calls.read_text()
    ] == asked_again


def test_resuming_does_not_try_a_crash_again(project):
    options = {"fault": "crash", "when": "birch", "once": str(project.folder / "crashed")}
    assert project.run(**options).statuses["birch"] == "error"
    assert project.run("--resume", **options).statuses["birch"] == "error"
    assert project.run(**options).code == 0


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A green run, and a copy of its folder to restore it from."""
    project = Project(tmp_path_factory.mktemp("finished"))
    shutil.copy(TOY, project.folder / "port.py")
    project.model("converted")
    project.configure(targets=[{"name": "toy", "engine": "port.py:Target", "model": "converted"}])
    assert project.run().code == 0
    return project, shutil.copytree(project.folder, tmp_path_factory.mktemp("copy") / "project")


def add_a_line(path):
    path.write_text(path.read_text() + "\n")


CHANGES = {
    "the cases": lambda p: p.case("birch", prompt="Other.", asset=p.picture("birch")),
    "the cases.": lambda p: shutil.copy(p.picture("elm"), p.picture("birch")),
    "the model": lambda p: p.model(seed=1),
    "the target.": lambda p: p.configure(targets=[{**p.config["targets"][0], "dtype": "float16"}]),
    "the target's adapter": lambda p: add_a_line(p.folder / "port.py"),
    "--no-media": lambda p: p.configure(embed_media=False),
    "model, device or versions": lambda p: p.model("converted", seed=1),
    "versions have changed": lambda p: p.env.update(TOY_VERSION="2"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_refuses_after_a_change_even_with_nothing_left_to_run(finished, change):
    original, copy = finished
    project = Project(original.folder, (), targets=original.config["targets"])
    shutil.copytree(copy, project.folder, dirs_exist_ok=True)
    before = (project.out / "recording.jsonl").read_bytes()
    CHANGES[change](project)
    outcome = project.run("--resume")
    assert outcome.code == 2
    assert change in outcome.output
    assert (project.out / "recording.jsonl").read_bytes().startswith(before)
    assert_not_green(project.out)


@pytest.mark.lengthy
def test_the_soak_command_finds_nothing_in_one_round(tmp_path):
    assert [each.trouble for each in soak(tmp_path, rounds=1, seed=1)] == [None]
