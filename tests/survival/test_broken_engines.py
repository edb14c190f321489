"""A broken engine costs one case, and the report says why."""

import json
import signal

import pytest

from mm_conformance.worker.logs import log_tail
from testbed.fakes.checks import assert_not_green, wait_for_log
from testbed.fakes.project import wait_until


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("crash", "killed by SIGSEGV"),
        ("fork-and-crash", "killed by SIGSEGV"),
        ("out-of-memory", "SIGKILL, which often means that memory ran out"),
        ("exit", "exited with code 0"),
        ("raise", "RuntimeError: a kernel failed"),
        ("refuse", "refused it: it takes no such request"),
        ("garbage", "its reply makes no sense"),
        ("not-answers", "its reply makes no sense"),
        ("no-answers", "0 answers to 1 requests"),
        ("extra-answer", "2 answers to 1 requests"),
    ],
)
def test_a_breakdown_costs_one_case(project, fault, reason):
    outcome = project.run(fault=fault, when="birch")
    assert outcome.statuses == {"apple": "pass", "birch": "error", "cedar": "pass"}
    assert reason in outcome.cases["birch"]["reason"]
    assert outcome.code == 3
    assert_not_green(outcome.out)
    if "crash" in fault:
        for name in ("junit.xml", "summary.md", "report.html"):
            assert "last words" in (outcome.out / name).read_text()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("lie", "not its own best"),
        ("huge-token", "does not have"),
        ("nan", "not finite"),
        ("no-stop", "no reason"),
    ],
)
def test_a_lie_fails_one_case(project, fault, reason):
    outcome = project.run("--diagnosis-seconds=60", fault=fault, when="birch")
    assert outcome.statuses == {"apple": "pass", "birch": "fail", "cedar": "pass"}
    assert reason in outcome.cases["birch"]["reason"]
    assert outcome.code == 1
    json.loads((outcome.out / "results.json").read_text(), parse_constant=pytest.fail)


def test_a_hang_ends_at_its_deadline_and_shows_where(project):
    outcome = project.run("--case-timeout=4", fault="fork-and-hang", when="birch")
    assert outcome.statuses == {"apple": "pass", "birch": "error", "cedar": "pass"}
    assert "hung: no reply within 4 s" in outcome.cases["birch"]["reason"]
    assert "in hang" in outcome.output


def test_loading_has_a_deadline(project):
    outcome = project.command("record", "--load-timeout=0.5", fault="hang", when="load")
    assert outcome.code == 3
    assert "no reply within 0.5 s" in outcome.results["problems"][0]


@pytest.mark.parametrize(
    ("fault", "code", "text"),
    [
        ("crash", 3, "SIGSEGV"),
        ("bad-setup", 2, "Plug one in."),
        ("missing-module", 2, "Install toy_runtime into that interpreter"),
    ],
)
def test_an_engine_that_cannot_load_says_why(project, fault, code, text):
    outcome = project.run(fault=fault, when="load")
    assert outcome.code == code
    assert text in outcome.output
    assert "Traceback" not in outcome.output
    assert_not_green(outcome.out)


def test_it_gives_up_after_three_crashes_in_a_row(project):
    for name in ("date", "elm"):
        project.case(name, prompt=name)
    outcome = project.run(fault="crash")
    assert [case["reason"] == "not run" for case in outcome.cases.values()] == [0, 0, 0, 1, 1]
    assert "3 times in a row" in outcome.results["problems"][0]
    assert (outcome.code, outcome.results["complete"]) == (3, False)


def test_a_crash_of_the_reference_costs_one_case(project):
    project.model(reference={"fault": "fork-and-crash", "when": "birch"})
    outcome = project.run()
    assert outcome.statuses == {"apple": "pass", "birch": "error", "cedar": "pass"}
    assert "the reference crashed" in outcome.cases["birch"]["reason"]


def test_a_flood_stays_in_a_log_of_bounded_size(project):
    outcome = project.run(fault="flood", when="birch")
    log = (outcome.out / "logs" / "toy.log").read_bytes()
    assert outcome.code == 0
    assert "chatter" not in outcome.output
    assert len(log) < 17 << 20
    assert log.startswith(b"the toy is loading") and log.endswith(b"the flood is over\n")


def test_an_engine_may_fork(project):
    assert project.run(fault="fork").code == 0


@pytest.mark.parametrize("side", ["toy", "reference"])
def test_nothing_outlives_a_harness_that_is_killed(project, side):
    fault = {"fault": "fork-and-hang", "when": "birch"}
    project.model(reference=fault)
    process = project.start(**(fault if side == "toy" else {}))
    wait_for_log(project, "hanging", side)
    wait_until(lambda: sum(each.name() == "sleep" for each in project.processes()) == 2)
    process.kill()
    assert project.finish(process).code == -signal.SIGKILL
    wait_until(lambda: not project.processes(), 30)
    assert_not_green(project.out)


def test_a_log_tail_keeps_the_last_words_before_a_deep_stack(tmp_path):
    earlier = "an earlier worker's trouble\n"
    frames = "".join(f'  File "model.py", line {n} in layer\n' for n in range(100))
    log = tmp_path / "engine.log"
    log.write_text(
        f"{earlier}out of bounds\nFatal Python error: Aborted\n\nStack (most recent call first):\n"
        f"{frames}\nExtension modules: {'torch._C, ' * 2000}\n"
    )
    lines = log_tail(log, len(earlier)).splitlines()
    assert lines[0] == "out of bounds"
    assert "line 0 " in lines[3] and "line 10 " in lines[-1]
