"""Several models in one config."""

import contextlib
import json
import shlex

import psutil
import pytest

import mm_conformance
from testbed.fakes.project import TARGET, Project

DRIFTING = {"name": "card", "engine": TARGET, "options": {"fault": "drift"}}


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path, ["apple", "birch"])
    project.model("talker", seed=1, modalities=["text"])
    project.write("words/hello.json", {"prompt": "Say hello.", "max_tokens": 12})
    project.configure(models=[{"model": "model"}, {"model": "talker", "cases": ["words"]}])
    return project


def test_they_get_one_verdict_and_one_report(project):
    project.config["models"][1]["targets"] = [DRIFTING]
    project.configure()
    outcome = project.run()
    assert outcome.statuses == {
        "model/apple": "pass",
        "model/birch": "pass",
        "talker/hello": "fail",
    }
    assert outcome.code == 1 and "Does not conform: talker, where the answer" in outcome.output
    assert "; Conforms: model" in outcome.output
    assert [path.parent for path in project.out.rglob("results.json")] == [project.out]
    assert "Say hello." in (project.out / "report.html").read_text()
    again = project.command(*shlex.split(outcome.cases["talker/hello"]["repeat"])[1:])
    assert (again.code, again.statuses) == (1, {"talker/hello": "fail"})


def test_they_are_recorded_in_shards_scored_merged_judged_and_compared(project):
    project.write("words/again.json", {"prompt": "Say it again.", "max_tokens": 12})
    whole = project.run()
    for n in (1, 2):
        assert project.command("record", f"--shard={n}/2", "--out", f"r{n}").code == 0
        assert project.command("score", f"r{n}/recording.jsonl", "--out", f"s{n}").code == 0
    merged = project.command("merge", "s1", "s2", "--out", "merged")
    judged = project.command("judge", "merged", "--out", "merged")
    assert whole.statuses == merged.statuses == judged.statuses and len(whole.statuses) == 4
    assert (whole.code, merged.code, judged.code) == (0, 0, 0)
    assert project.command("compare", project.out, "merged", "--exact").code == 0
    assert mm_conformance.judge_recording(project.folder / "merged").verdict == "pass"


def test_one_that_cannot_start_costs_the_others_nothing_and_leaves_no_old_pass(project):
    assert project.run().code == 0
    project.model(reference={"fault": "raise", "when": "load"})
    outcome = project.run()
    assert (outcome.code, outcome.cases["talker/hello"]["status"]) == (3, "pass"), outcome.output
    assert project.command("judge", project.out, "--out", "again").code != 0
    assert project.command("compare", *[project.out / "results.json"] * 2).code == 2


def test_a_mistake_in_the_last_is_found_before_the_first_loads(project):
    project.write("words/wrong.json", {"promt": "Hi"})
    for outcome in (project.run(), project.command("validate")):
        assert (outcome.code, "Starting" in outcome.output) == (2, False)
        assert "talker: " in outcome.output


def test_a_pattern_needs_to_fit_only_one(project):
    project.configure(exclude=["birch"])
    assert list(project.run().statuses) == ["model/apple", "talker/hello"]
    outcome = project.run("--tag=image")
    assert list(outcome.statuses) == ["model/apple"] and "talker was not run" in outcome.output
    assert [project.run(flag).code for flag in ("--only=cedar", "--model=model")] == [2, 2]


def test_a_known_failure_of_one_is_no_stale_entry_for_another(project):
    project.config["models"][1]["targets"] = [DRIFTING]
    project.write("words/fine.json", {"prompt": "Fine.", "max_tokens": 1})
    project.configure(known_failures=[{"case": "hello", "reason": "It drifts."}])
    whole = project.run()
    assert (whole.code, whole.statuses["talker/hello"]) == (0, "xfail"), whole.output
    assert (
        project.command("judge", project.out, "--config=mm-conformance.json", "--out", "j").code
        == 0
    )
    assert project.run("--only-model=model", "--resume").code == 2
    assert project.run("--only-model=model").code == 0
    assert (
        project.command("compare", project.out / "recording.previous.jsonl", project.out).code == 2
    )


def test_only_one_is_in_memory_at_a_time(project):
    project.configure(targets=[{"name": "toy", "engine": TARGET, "options": {"delay": 0.2}}])
    process, most = project.start(), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            most = max(most, sum("boot.py" in " ".join(p.cmdline()) for p in project.processes()))
    assert project.finish(process).code == 0 and 1 <= most <= 2


def test_the_api_names_cases_as_the_results_do(project, monkeypatch):
    monkeypatch.setenv("MM_CONFORMANCE_CACHE_DIR", str(project.folder / "cache"))
    monkeypatch.chdir(project.folder)
    config = mm_conformance.load_config("mm-conformance.json")
    results = mm_conformance.run_cases(config, project.out, quiet=True)
    assert [c.id for c in mm_conformance.load_cases(config)] == [c.id for c in results.cases]
    assert json.loads((project.out / "results.json").read_text())["models"]["talker"] == "pass"
