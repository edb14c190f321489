"""What a user waits for when a run fails: the verdict first, and then a diagnosis in a budget."""

import json
import threading
from dataclasses import replace
from unittest.mock import Mock

import pytest

from mm_conformance.diagnose.budget import budget_seconds
from mm_conformance.recording.entries import TargetLoaded, Trial
from mm_conformance.recording.file import Recording
from mm_conformance.run.investigate import investigator
from testbed.fakes.project import PATIENCE, SERVING, Project, wait_until

# Each start after the first runs the code in the gap, before the engine has loaded.
ON_RESTART = """
def __init__(self, setup):
    if Path("started").exists():
        {}
    Path("started").touch()
    super().__init__(setup)
"""
COPIES_THE_REPORTS = ON_RESTART.format(
    'import shutil; shutil.copytree("mm-conformance-out", "early", dirs_exist_ok=True)'
)
HANGS_ONCE = ON_RESTART.format(
    f'Path("hung").exists() or (Path("hung").touch(), time.sleep({PATIENCE}))'
)
WAITS_FOR_TRIALS = ON_RESTART.format(
    f"""deadline = time.monotonic() + float(os.environ.get("WAIT", {PATIENCE / 2}))
        count = lambda: len([*Path("cache").rglob("*.npz")])
        enough = count() + 2
        while count() < enough and time.monotonic() < deadline and not Path("seen").exists():
            time.sleep(0.02)
        Path("seen").exists() or Path("seen").write_text(str(count() >= enough))"""
)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, diagnosis_seconds=600)


def early_results(project):
    return json.loads((project.folder / "early/results.json").read_text())


def test_the_verdict_is_printed_and_written_before_the_diagnosis(project):
    outcome = project.run(project.port(COPIES_THE_REPORTS), fault="mirrored", when="birch")
    early = early_results(project)
    assert (early["verdict"], early["complete"]) == ("fail", True)
    assert {case["id"]: case["status"] for case in early["cases"]} == outcome.statuses
    assert early["seconds"]["reference"] == outcome.results["seconds"]["reference"] > 0
    post = project.command("publish", "--dry-run", "early").output
    assert "diagnosis had not finished" in post
    assert "<failure" in (project.folder / "early/junit.xml").read_text()
    assert "diagnosis had not finished" in (project.folder / "early/summary.md").read_text()
    printed = outcome.output.index("The verdict is fail (1 fail, 2 pass)")
    assert printed < outcome.output.index("Starting the diagnosis")
    assert outcome.cases["birch"]["cause"] == "mirrored"
    assert "diagnosis had not finished" not in (outcome.out / "summary.md").read_text()


def test_a_run_that_is_killed_in_its_diagnosis_keeps_its_verdict_and_can_be_resumed(project):
    engine, fault = project.port(HANGS_ONCE), {"fault": "mirrored", "when": "birch"}
    process = project.start("run", engine, **fault)
    wait_until((project.folder / "hung").exists)
    process.kill()
    killed = project.finish(process)
    assert (killed.results["verdict"], killed.cases["birch"]["cause"]) == ("fail", None)
    assert "diagnosis had not finished" in killed.results["cautions"][0]
    resumed = project.run(engine, "--resume", **fault)
    assert (resumed.statuses, resumed.cases["birch"]["cause"]) == (killed.statuses, "mirrored")
    assert not resumed.results["cautions"]


def test_an_early_verdict_on_one_of_several_models_names_that_model(project):
    project.configure(models=[{"name": name, "model": "model"} for name in ("first", "second")])
    output = project.run(fault="mirrored", when="birch").output
    assert "The verdict on second is fail (1 fail, 2 pass)" in output
    assert "The verdict is" not in output


def test_no_verdict_is_given_early_if_a_known_failure_awaits_its_diagnosis(project):
    project.configure(known_failures=[{"case": "birch", "reason": "known", "cause": "mirrored"}])
    outcome = project.run(project.port(COPIES_THE_REPORTS), fault="mirrored", when="birch")
    assert outcome.code == 0, outcome.output
    assert (early_results(project)["complete"], early_results(project)["cases"]) == (False, [])
    assert "The verdict is" not in outcome.output


@pytest.mark.parametrize("fault", [{}, {"fault": "crash", "when": "birch"}])
def test_nothing_is_announced_where_no_diagnosis_follows(project, fault):
    assert "The verdict is" not in project.run(**fault).output


def test_stress_gives_its_verdict_before_it_shrinks(tmp_path):
    project = Project(tmp_path, targets=[{"engine": SERVING}], diagnosis_seconds=0.001)
    output = project.stress("--requests=150", needs="ninth-row").output
    assert output.index("The verdict is fail") < output.index("Starting the diagnosis")


def trials_of(outcome):
    recording = Recording.open(outcome.out)
    entries = (entry for case in outcome.cases for entry in recording.entries_of(case))
    return [(each.case, each.cause, each.variant) for each in entries if isinstance(each, Trial)]


def test_the_reference_runs_trials_while_the_target_restarts_and_finds_the_same(tmp_path):
    found = []
    for flags, wait in (((), {}), (("--no-overlap",), {"WAIT": "1"})):
        project = Project(tmp_path / str(len(flags)), diagnosis_seconds=600)
        project.env |= wait
        outcome = project.run(project.port(WAITS_FOR_TRIALS), *flags, fault="mirrored")
        assert {case["cause"] for case in outcome.cases.values()} == {"mirrored"}
        assert (project.folder / "seen").read_text() == str(not flags)
        found.append(trials_of(outcome))
    assert found[0] == found[1]


def test_the_default_budget_grows_with_the_time_that_the_target_took_to_load(project):
    del project.config["diagnosis_seconds"]
    project.configure()
    outcome = project.run(project.port(ON_RESTART.format("pass")), fault="mirrored")
    assert {case["cause"] for case in outcome.cases.values()} == {"mirrored"}
    recording = Recording.open(outcome.out)
    config, (loaded,) = recording.header.config, recording.of_type(TargetLoaded)
    assert 0 < loaded.seconds < PATIENCE
    for load, budget in {0: 180, 45: 630, 300: 1980, 1200: 2580}.items():
        recording.append(replace(loaded, seconds=load))
        assert budget_seconds(config, recording) == budget
    assert budget_seconds(replace(config, diagnosis_seconds=180), recording) == 180


def test_waiting_for_a_rehearsed_pass_takes_nothing_from_the_budget(monkeypatch):
    clock, has_loaded = [0.0], threading.Event()

    def slow_pass(_):
        assert has_loaded.wait(PATIENCE)
        clock[0] += 500

    def read_clock():
        now = clock[0]
        if running.load.called:
            has_loaded.set()
        return now

    running = Mock(is_loaded=False)
    evidence = Mock(**{"subject.target.is_loaded": False})
    monkeypatch.setattr(investigator, "time", Mock(monotonic=read_clock))
    asking = investigator.Investigator(
        *(evidence, Mock(), Mock(), {}),
        deadline=100,
        start_target=lambda _: running,
        progress=Mock(),
        out=Mock(),
        writes_reproducers=False,
        may_rehearse=True,
    )
    asking.rehearsal = slow_pass
    asking._load()
    assert (clock[0], asking.seconds_left()) == (500, 100)
