"""`stress` on a toy engine whose faults need a serving condition."""

import json

import pytest

from testbed.fakes.project import SERVING, TARGET, WAVES
from tests.serving.conftest import SMALL, repeat, schedule, toy_project

pytestmark = pytest.mark.lengthy
APPLE = {"case": "apple"}


def shrunk(outcome):
    path = outcome.out.parent / outcome.results["serving"][0]["schedule"]
    return [len(burst["arrivals"]) for burst in json.loads(path.read_text())["bursts"]]


def test_a_healthy_engine_passes_and_the_reports_say_what_it_met(project):
    outcome = project.stress(*SMALL)
    assert outcome.code == 0, outcome.output
    (serving,) = outcome.results["serving"]
    met = serving["conditions"]
    assert (serving["requests"], met["batch_sizes"], met["lengths"]) == (365, [*range(1, 11)], 128)
    assert all(count for name, count in met.items() if name != "engine_counts"), met
    assert "toy: 365/365" in outcome.output
    for report in ("summary.md", "junit.xml", "report.html"):
        assert "365 requests; batches of 1 to 10" in (outcome.out / report).read_text()


@pytest.mark.parametrize(
    ("needs", "words", "sizes"),
    [
        ("first", "only in the first request after loading", [1]),
        ("ninth-row", "only in a batch of 9 or more", [9]),
        ("after-cancel", "only in the request after a cancellation", [1, 1]),
        ("ever-after-cancel", "only in the request after a cancellation", [1, 1]),
        ("half-prefilled", "after a cancellation before the first token", [1, 1]),
        ("late", "only when a request arrives while another is decoding", [2]),
        ("cached", "only when the same prompt has been sent before", [1, 1]),
        ("no-logprobs", "only in a request without logprobs", [1]),
        ("multiple-of-64", "only in a prompt whose length is a multiple of 64", [1]),
    ],
)
def test_a_fault_is_found_shrunk_named_and_replayed(project, needs, words, sizes):
    outcome = project.stress(*SMALL, needs=needs)
    assert outcome.code == 1, outcome.output
    (finding,) = outcome.results["findings"]
    assert (finding["stage"], shrunk(outcome)) == ("serving", sizes), outcome.output
    assert words in finding["text"]
    assert "--schedule" in outcome.results["repeat"]
    assert repeat(project, outcome, "--diagnosis-seconds=0").code == 1
    assert repeat(project, outcome, "--engine-option=needs=null").code == 0


def test_an_idle_gap_is_kept(project):
    project.write(
        "idle.json", {"bursts": [{"arrivals": [APPLE]}, {"idle": 1.05, "arrivals": [APPLE]}]}
    )
    outcome = project.stress("--schedule=idle.json", needs="idle")
    assert "only after the engine has been idle for 1.05 s" in outcome.results["where"]


def test_one_wrong_answer_in_500_fails_without_coming_back(project):
    outcome = project.stress("--requests=500", "--diagnosis-seconds=2", needs="every-500th")
    assert outcome.code == 1, outcome.output
    assert "only now and then. 1 of 500 requests went wrong" in outcome.results["where"]
    assert "--requests 500" in outcome.results["repeat"]


@pytest.mark.parametrize(
    ("then", "trouble"),
    [
        ("lose", "the target lost a request"),
        ("error", "the target answered with an error"),
        ("crash", "the target crashed"),
        ("hang", "the target hung"),
    ],
)
def test_a_request_without_an_answer_is_never_a_pass(project, then, trouble):
    flag = schedule(project, [APPLE], [APPLE | {"cancel": 2}], [APPLE], [{"case": "birch"}])
    seconds = f"--diagnosis-seconds={0 if then == 'hang' else 100}"
    outcome = project.stress(flag, "--case-timeout=3", seconds, needs="after-cancel", then=then)
    assert (outcome.code, outcome.cases["apple"]["trouble"]) == (3, trouble), outcome.output
    assert outcome.cases["apple"]["stage"] == "serving"
    assert then == "hang" or shrunk(outcome) == [1, 1]
    assert not project.processes()


def test_the_tokens_of_a_cancelled_request_are_judged(project):
    flag = schedule(project, [APPLE | {"cancel": 3}], [{"case": "birch"}])
    outcome = project.stress(flag, "--diagnosis-seconds=0", needs="first")
    assert (outcome.statuses["apple"], outcome.statuses["birch"]) == ("fail", "pass")


def test_a_schedule_that_cancels_everything_proves_nothing(project):
    assert project.stress(schedule(project, [APPLE | {"cancel": "at-once"}])).code == 3


def test_a_fault_that_needs_no_load_gets_the_ordinary_diagnosis(tmp_path):
    project = toy_project(tmp_path, engine=TARGET)
    outcome = project.stress("--requests=60", "--concurrency=4", fault="channels-swapped")
    assert {f["cause"] for f in outcome.results["findings"]} == {"channels-swapped"}, outcome.output
    assert outcome.results["repeat"].startswith("mm-conformance run ")
    assert repeat(project, outcome).code == 1


def test_an_engine_with_only_generate_gets_waves(tmp_path):
    project = toy_project(tmp_path, engine=WAVES)
    outcome = project.stress(*SMALL, needs="ninth-row")
    assert (outcome.code, shrunk(outcome)) == (1, [9]), outcome.output
    assert outcome.results["serving"][0]["in_waves"]
    assert "No request arrived in mid-decode, and none was cancelled" in outcome.output


def test_batch_sizes_that_the_engine_never_reaches_are_named(project):
    outcome = project.stress("--requests=40", "--concurrency=10", seats=4)
    assert outcome.results["serving"][0]["conditions"]["batch_sizes"] == [1, 2, 3, 4]
    assert "not met, and so not tested: batches of 5 to 10" in outcome.output


def test_a_small_error_in_every_answer_is_a_common_bias(project):
    outcome = project.stress("--requests=80", "--concurrency=10", noise=1.5)
    assert (outcome.code, set(outcome.statuses.values()) - {"skip"}) == (1, {"pass"}), (
        outcome.output
    )
    assert "share an error" in outcome.results["where"]


def test_missing_logprobs_are_weak_evidence_unless_we_left_them_out(tmp_path):
    project = toy_project(tmp_path, engine=TARGET)
    assert (
        project.stress(schedule(project, [APPLE | {"logprobs": False}]), fault="tokens-only").code
        == 0
    )
    outcome = project.stress(schedule(project, [APPLE]), fault="tokens-only")
    assert (outcome.code, outcome.cases["apple"]["weaknesses"]) == (3, ["tokens-only"])


def test_a_short_schedule_sends_the_users_requests_first_or_is_weak_evidence(tmp_path):
    project = toy_project(tmp_path, engine=TARGET, diagnosis_seconds=0)
    project.case("many", prompt=[f"Count to {n}." for n in range(20)], max_tokens=4)
    flags = "--concurrency=4", "--exclude=serving/*"
    outcome = project.stress(*flags, "--requests=24", fault="one-step", when="apple")
    assert (outcome.code, outcome.statuses["apple"]) == (1, "fail"), outcome.output
    outcome = project.stress(*flags, "--requests=23")
    assert (outcome.code, "--accept unsent" in outcome.output) == (3, True), outcome.output


def test_a_length_fault_does_not_lend_its_stage_to_a_fault_that_needs_no_load(tmp_path):
    known = [{"case": "*", "reason": "#1", "stage": "serving"}]
    project = toy_project(tmp_path, known_failures=known)
    outcome = project.stress(*SMALL, needs="length-or-apple")
    assert (outcome.statuses["apple"], outcome.statuses["serving/lengths"]) == ("fail", "xfail")
    assert outcome.cases["apple"]["stage"] != "serving"


@pytest.mark.parametrize(("engine", "fault"), [(SERVING, "crash"), (WAVES, "refuse")])
def test_a_request_that_fails_alone_gives_its_neighbours_no_serving_fault(tmp_path, engine, fault):
    project = toy_project(tmp_path, engine=engine)
    flag = schedule(project, [APPLE], [APPLE, {"case": "birch"}, {"case": "cedar"}])
    outcome = project.stress(flag, fault=fault, when="birch")
    assert (outcome.code, outcome.statuses["birch"]) == (3, "error"), outcome.output
    assert {case["stage"] for case in outcome.cases.values()} == {None}
    assert outcome.statuses["apple"] == ("pass" if fault == "refuse" else "error")
    assert ("has no `submit`" in outcome.output) == (engine == WAVES)


def test_an_error_at_one_length_names_that_length(project):
    flag = schedule(
        project, *([{"case": "serving/lengths", "request": n}] for n in range(110, 114))
    )
    outcome = project.stress(flag, needs="multiple-of-64", then="error")
    assert "such as one that is 64 modulo 128" in outcome.results["where"], outcome.output
    assert shrunk(outcome) == [1]


def test_the_added_cases_do_not_drown_out_a_bias_of_the_users_own(tmp_path):
    project = toy_project(tmp_path, diagnosis_seconds=0)
    project.case("many", prompt=[f"Count to {n}." for n in range(16)])
    port = project.port("""
        def answer(self, query, fault):
            self.setup.options["noise"] = 1.6 if "Count" in prompt_of(query) else 1
            return super().answer(query, fault)
    """)
    outcome = project.stress(port, "--requests=100")
    assert (outcome.code, "share an error" in outcome.results["where"]) == (1, True), outcome.output
