"""`stress` together with recording, shards, resuming, known failures, budgets and privacy."""

import json

import pytest

from mm_conformance.github.inputs import harness_arguments
from tests.serving.conftest import schedule, toy_project

pytestmark = pytest.mark.lengthy
FEW = "--requests=90", "--concurrency=10"
APPLE, BIRCH = {"case": "apple"}, {"case": "birch"}


def entries(outcome, kind):
    lines = map(json.loads, (outcome.out / "recording.jsonl").read_text().splitlines())
    return [entry for entry in lines if entry["entry"] == kind]


def test_record_score_in_shards_merge_and_judge_agree_with_stress(project):
    whole = project.stress(*FEW, "--out", "whole", "--diagnosis-seconds=0", needs="ninth-row")
    assert project.command("record", *FEW, "--out", "recorded", needs="ninth-row").code == 0
    assert project.command("judge", "recorded", "--out", "unscored").code == 3
    for n in (1, 2):
        project.command("score", "recorded", f"--shard={n}/2", "--out", f"shard{n}")
    for words in (("score", "recorded"), ("merge", "shard1", "shard2"), ("judge", "whole")):
        outcome = project.command(*words, "--out", f"{words[0]}d-again")
        assert (outcome.code, outcome.statuses) == (1, whole.statuses), outcome.output
        assert outcome.results["serving"] == whole.results["serving"]


def test_shards_of_stress_share_the_requests_and_a_missing_schedule_is_no_pass(project):
    shards = [project.stress(*FEW, f"--shard={n}/2", "--out", f"shard{n}") for n in (1, 2)]
    merged = project.command("merge", "shard1", "shard2")
    assert (merged.code, merged.results["serving"][0]["requests"]) == (0, 90), merged.output
    path = shards[1].out / "recording.jsonl"
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(each for each in lines if not each.startswith('{"entry":"s')))
    assert project.command("merge", "shard1", "shard2").code == 3


def test_a_cut_recording_is_no_pass_and_resumes_where_it_stopped(project):
    first = project.command("record", *FEW)
    bursts, path = entries(first, "served"), first.out / "recording.jsonl"
    text = path.read_text()
    path.write_text(text[: text.rindex('{"entry":"served"')])
    assert project.command("score", first.out, "--out", "scored").code == 3
    assert project.stress("--requests=91", "--concurrency=10", "--resume").code == 2
    resumed = project.stress(*FEW, "--resume")
    assert resumed.code == 0, resumed.output
    expected = [*bursts[:-1], bursts[0], bursts[-1]]
    assert [e["burst"] for e in entries(resumed, "served")] == [e["burst"] for e in expected]
    assert entries(resumed, "served")[:-2] == bursts[:-1]


def test_a_repeated_answer_is_not_scored_again(project):
    flag = schedule(project, [APPLE], [APPLE | {"cancel": 3}], [APPLE | {"logprobs": False}])
    outcome = project.stress(flag, "--repeat=20")
    assert (outcome.code, outcome.results["serving"][0]["requests"]) == (0, 60)
    assert len(entries(outcome, "continuation")) == 1


def test_a_known_failure_of_the_stage_serving_excuses_only_that_and_only_under_load(tmp_path):
    known = [{"case": "apple", "reason": "#1", "stage": "serving"}]
    project = toy_project(tmp_path, known_failures=known)
    flag = schedule(project, [APPLE | {"cancel": 1}], [APPLE], [APPLE], [{"case": "serving/long"}])
    excused = project.stress(flag, needs="after-cancel")
    assert (excused.code, excused.statuses["apple"]) == (0, "xfail"), excused.output
    assert project.stress(flag, "--diagnosis-seconds=0", needs="pictures").code == 1
    assert project.run().code == 0


def test_any_other_known_failure_is_left_out_of_the_schedule(tmp_path):
    project = toy_project(
        tmp_path, known_failures=[{"case": "apple", "reason": "#1", "status": "error"}]
    )
    outcome = project.stress(schedule(project, [APPLE, BIRCH]), fault="crash", when="apple")
    assert (outcome.code, outcome.statuses["apple"]) == (0, "skip"), outcome.output


def test_a_private_request_stays_out_of_the_public_reports(project):
    line = {"custom_id": "one", "body": {"messages": [{"role": "user", "content": "Plutonium"}]}}
    name, own = project.lines("traffic.jsonl", line), {"case": "traffic/one"}
    flag = schedule(project, [own | {"cancel": 1}], [own], [own])
    outcome = project.stress(name, flag, needs="after-cancel")
    assert outcome.code == 1, outcome.output
    public = [
        outcome.out / "summary.md",
        outcome.out / "junit.xml",
        *outcome.out.glob("schedule-*"),
    ]
    assert len(public) == 3
    assert "Plutonium" not in outcome.output + "".join(path.read_text() for path in public)


@pytest.mark.parametrize(
    ("arrival", "flags", "message"),
    [
        ({"case": "pear"}, (), "this run has no case 'pear'"),
        ({"case": "apple", "request": 1}, (), "apple has only 1"),
        (APPLE, ("--shard=1/2",), "cannot be divided"),
        (APPLE, ("--reference=self",), "needs a reference other than `self`"),
    ],
)
def test_what_cannot_be_replayed_is_refused(project, arrival, flags, message):
    outcome = project.stress(schedule(project, [arrival]), *flags)
    assert (outcome.code, message in outcome.output) == (2, True), outcome.output


def test_the_action_takes_the_command():
    inputs = {
        "command": "stress",
        "out": "o",
        "cases": "@smoke",
        "engine": "vllm",
        "device": "cuda",
    }
    words = harness_arguments(inputs | {"args": "--requests 50"})
    assert (words[:2], words[-2:]) == (["stress", "@smoke"], ["--requests", "50"])


def test_a_config_that_names_the_added_cases_still_serves_run(tmp_path):
    known = [{"case": "serving/long", "reason": "#1"}]
    outcome = toy_project(tmp_path, known_failures=known, exclude=["serving/pictures"]).run()
    assert outcome.code == 0, outcome.output


def test_the_added_cases_alone_are_no_pass(project):
    project.model(modalities=["text"])
    outcome = project.stress("--requests=5", "--exclude=serving/lengths")
    assert (outcome.code, "every one was skipped" in outcome.output) == (3, True), outcome.output


def test_a_folder_of_the_users_may_be_called_serving(tmp_path):
    project = toy_project(tmp_path)
    project.case("serving/mine", prompt=[f"Count to {n}." for n in range(9)])
    outcome = project.stress("--requests=9", "--exclude=serving/lengths")
    assert (outcome.code, "--accept unsent" in outcome.output) == (3, True), outcome.output
    assert project.run("--exclude=serving/typo").code == 2
