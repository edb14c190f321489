"""--out holds one run's files."""

import resource

import psutil
import pytest

from mm_conformance.reports.names import REPORTS
from mm_conformance.reports.results_file.reading import current_results
from testbed.fakes.checks import assert_not_green, judged, wait_for_log
from testbed.fakes.project import wait_until


@pytest.mark.parametrize("mistake", [["missing-cases"], ["--engine", "absent"]])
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


@pytest.mark.parametrize("mistake", [["--no-such-flag"], ["--dtype", "int3"]])
def test_a_mistyped_flag_costs_no_report_and_outdates_a_pass(project, mistake):
    assert project.run().code == 0
    before = {path: path.read_bytes() for path in project.out.glob("[!.]*.*")}
    assert project.run(*mistake).code == 2
    assert {path: path.read_bytes() for path in project.out.glob("[!.]*.*")} == before
    assert current_results(project.out).verdict == "error"
    assert project.run().code == 0
    assert current_results(project.out).verdict == "pass"


@pytest.mark.parametrize("name", [*REPORTS, "recording.jsonl"])
def test_a_users_own_file_is_not_overwritten(project, name):
    (project.folder / name).write_text("mine")
    before = set(project.folder.iterdir())
    for flags in ([], ["missing-cases"], ["--no-such-flag"]):
        assert project.run("--out", ".", *flags).code == 2
    assert ((project.folder / name).read_text(), set(project.folder.iterdir())) == ("mine", before)
    assert f"{name} was not written by mm-conformance" in project.run("--out", ".").output


def test_a_users_own_logs_stay_where_they_are(project):
    log = project.write("logs/toy.log", "mine")
    assert [project.run("--out", ".").code for _ in range(2)] == [0, 0]
    assert log.read_text() == '"mine"'


def test_no_recording_is_lost(project):
    def recordings():
        return [path.read_bytes() for path in project.out.glob("recording*.jsonl")]

    project.run("--out", "other", fault="mirrored")
    kept = []
    for _ in range(3):
        project.run()
        kept.append((project.out / "recording.jsonl").read_bytes())
    assert [project.command("judge", "other").code for _ in range(2)] == [1, 1]
    assert set(kept) < set(recordings())
    assert len(recordings()) == 4


def test_reports_among_the_cases_hide_none(project):
    project.case("video/clip", prompt="Describe it.", asset=project.picture("clip"))
    for flags in (["--out", "cases/video"], ["--out", "cases/video"], []):
        outcome = project.run(*flags)
        assert (outcome.statuses["video/clip"], outcome.results["notes"]) == ("pass", [])


def test_reports_in_the_models_folder_are_no_part_of_the_model(project):
    flags = ["--out", "model/out", "--cache-dir", "model/cache"]
    assert [project.run(*flags, *more).code for more in ([], ["--resume"])] == [0, 0]
