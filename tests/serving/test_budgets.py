"""Time budgets under `stress`, where an engine that has just started may be slow without blame."""

import json

import pytest

from tests.serving.conftest import schedule, toy_project

pytestmark = pytest.mark.lengthy
APPLE, BIRCH = {"case": "apple"}, {"case": "birch"}
SALTED = APPLE | {"salt": 1}
BUDGET = "--max-latency=60"


def served(path):
    lines = list(map(json.loads, path.read_text().splitlines()))
    return lines, [line for line in lines if line.get("entry") == "served"]


def judged_as_slow(project, outcome, burst):
    """Judge the run again, as if the last request of that burst had broken the budget."""
    lines, bursts = served(path := outcome.out / "recording.jsonl")
    bursts[burst]["outcomes"][-1]["ended"] += 100
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return project.command("judge", path.parent, "--out", "again")


def test_a_budget_holds_for_each_request(project):
    flag = schedule(project, [APPLE], [BIRCH])
    outcome = project.stress(flag, "--max-latency=0.01", delay=0.05)
    assert (outcome.code, outcome.statuses["birch"]) == (1, "fail")


def test_a_cold_answer_can_keep_a_budget_and_a_cancelled_one_has_none(project):
    outcome = project.stress(schedule(project, [APPLE], [BIRCH | {"cancel": 2}]), BUDGET)
    assert judged_as_slow(project, outcome, 1).code == 0


@pytest.mark.parametrize(
    ("bursts", "slow", "code"),
    [
        pytest.param([[APPLE], [BIRCH]], 0, 3, id="never sent again"),
        pytest.param([[SALTED, APPLE], [BIRCH]], 0, 3, id="only a cold copy is quick"),
        pytest.param([[APPLE], [APPLE]], 0, 3, id="a cache may have helped"),
        pytest.param([[APPLE], [SALTED]], 0, 0, id="quick when warm"),
        pytest.param([[APPLE], [SALTED | {"cancel": 1}], [SALTED]], 0, 3, id="cached by a cancel"),
        pytest.param([[BIRCH | {"cancel": "at-once"}], [APPLE], [SALTED]], 1, 0, id="still cold"),
    ],
)
def test_a_slow_cold_answer_needs_a_quick_warm_one(project, bursts, slow, code):
    first = project.stress(schedule(project, *bursts), BUDGET)
    assert first.code == 0, first.output
    outcome = judged_as_slow(project, first, slow)
    assert outcome.code == code, outcome.output
    assert outcome.cases["apple"]["not_run"].get("latency") == ("time" if code else None)


def test_a_known_failure_does_not_excuse_an_undecided_budget(tmp_path):
    entry = {"case": "apple", "reason": "#1", "stage": "serving"}
    project = toy_project(tmp_path, known_failures=[entry])
    project.case("apple", prompt=["One", "Two"], asset=project.picture("apple"))
    other = APPLE | {"request": 1}
    flag = schedule(project, [APPLE], [BIRCH], [other | {"cancel": 1}], [other], [other])
    first = project.stress(flag, BUDGET, needs="after-cancel")
    assert (first.code, first.statuses["apple"]) == (0, "xfail"), first.output
    assert judged_as_slow(project, first, 0).code == 3


def test_a_repetition_has_new_salts(project):
    first = project.stress(schedule(project, [SALTED], [BIRCH]), BUDGET, "--repeat=2")
    assert judged_as_slow(project, first, 0).code == 0


def record_all_but_the_last_burst(project, *flags, **options):
    path = project.command("record", *flags, **options).out / "recording.jsonl"
    text = path.read_text()
    path.write_text(text[: text.rindex('{"entry":"served"')])
    return path


def test_a_resumed_schedule_warms_up_until_a_token_comes_and_may_be_slow_at_that(project):
    flag = schedule(project, [BIRCH | {"cancel": "at-once"}], [APPLE], [BIRCH], [BIRCH])
    path = record_all_but_the_last_burst(project, flag, BUDGET)
    resumed = project.stress(flag, BUDGET, "--resume")
    assert [burst["number"] for burst in served(path)[1]] == [0, 1, 2, 0, 1, 3]
    assert (resumed.code, judged_as_slow(project, resumed, 4).code) == (0, 0), resumed.output


@pytest.mark.parametrize(("then", "code"), [("wrong", 1), ("lose", 3), ("crash", 3)])
def test_what_goes_wrong_in_a_warm_up_counts(project, then, code):
    flag, options = schedule(project, [APPLE], [BIRCH]), {"needs": "marked", "then": then}
    record_all_but_the_last_burst(project, flag, **options)
    (project.folder / "marked").touch()
    outcome = project.stress(flag, "--resume", "--diagnosis-seconds=0", **options)
    assert (outcome.code, outcome.statuses["birch"]) == (code, "pass"), outcome.output


def test_a_burst_that_is_missing_in_the_middle_is_no_pass(project):
    first = project.stress(schedule(project, [APPLE], [BIRCH], [BIRCH]))
    lines, bursts = served(path := first.out / "recording.jsonl")
    lines[lines.index(bursts[1])] = bursts[0]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert project.command("judge", path.parent, "--out", "again").code == 3
