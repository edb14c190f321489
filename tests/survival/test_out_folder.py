"""--out holds one run's files."""

import resource

import psutil
import pytest

from tests.fakes.checks import assert_not_green, judged, wait_for_log
from tests.fakes.project import wait_until


@pytest.mark.parametrize("mistake", [["missing-cases"], ["--no-such-flag"], ["--dtype", "int3"]])
def test_a_run_that_cannot_start_leaves_no_earlier_green(project, mistake):
    assert project.run("--out", "reports").code == 0
    outcome = project.run(*mistake, "--out", "reports")
    assert outcome.code == 2
    assert_not_green(outcome.out)
    assert not project.out.exists()


def test_an_earlier_recording_and_its_logs_are_set_aside_and_kept(project):
    project.run()
    recording = (project.out / "recording.jsonl").read_bytes()
    for _ in range(2):
        assert project.command("record", "missing-cases").code == 2
    assert not (project.out / "recording.jsonl").exists()
    assert (project.out / "recording.previous.jsonl").read_bytes() == recording
    assert [log.parent.name for log in project.out.rglob("toy.log")] == ["previous"]


def test_a_second_run_in_one_folder_is_refused_and_touches_nothing(project):
    first = project.start(fault="hang", when="birch")
    wait_for_log(project, "hanging")
    before = {path: path.read_bytes() for path in project.out.glob("[!.]*.*")}
    second = project.run()
    assert second.code == 2
    assert "another run is writing" in second.output
    assert {path: path.read_bytes() for path in project.out.glob("[!.]*.*")} == before
    first.kill()
    project.finish(first)
    wait_until(lambda: not project.processes())
    assert project.run().code == 0


def test_a_file_in_place_of_the_folder_is_named(project):
    project.out.write_text("mine")
    outcome = project.run()
    assert (outcome.code, project.out.read_text()) == (2, "mine")
    assert "--out" in outcome.output


@pytest.mark.parametrize("room", [100, 60_000])
def test_a_full_disk_is_named_and_the_run_can_go_on(project, room):
    for name in ("apple", "birch", "cedar"):
        project.case(name, prompt=name, asset=project.picture(name), max_tokens=48)
    expected = judged(project.run().results)
    # A limit on the size of files fails a write just as a full disk does.
    process = project.start()
    psutil.Process(process.pid).rlimit(resource.RLIMIT_FSIZE, (room, room))
    outcome = project.finish(process)
    assert outcome.code == 3
    assert "Make room there" in outcome.output
    assert "Traceback" not in outcome.output
    if (project.out / "results.json").exists():
        assert_not_green(project.out)
    assert not list(project.out.glob(".*.tmp"))
    assert judged(project.run("--resume").results) == expected
