"""A cancelled run leaves reports that are whole, partial and not green."""

import os
import signal
import time

import pytest

from mm_conformance.recording.file import FILE_NAME
from mm_conformance.run.interruption import interruptible
from testbed.fakes.checks import assert_not_green, wait_for_log, wait_until


@pytest.mark.parametrize(
    ("number", "side", "when", "flags"),
    [
        (signal.SIGINT, "toy", "load", []),
        (signal.SIGTERM, "toy", "cedar", []),
        (signal.SIGINT, "reference", "cedar", []),
        (signal.SIGTERM, "reference", "cedar", ["--overlap"]),
    ],
)
def test_a_signal_gives_partial_reports_without_waiting_for_the_engine(
    project, number, side, when, flags
):
    fault = {"fault": "fork-and-hang", "when": when}
    project.model(reference=fault)
    process = project.start("run", *flags, **(fault if side == "toy" else {}))
    wait_for_log(project, "hanging", side)
    if side == "reference":  # It begins the next pass while the harness still takes in the last.
        wait_until(lambda: '"scores","case":"birch"' in (project.out / FILE_NAME).read_text())
    process.send_signal(number)
    process.send_signal(signal.SIGTERM)  # As a runner does when it loses patience.
    outcome = project.finish(process)
    assert (outcome.code, outcome.results["complete"]) == (3, False)
    assert "interrupted" in outcome.results["problems"][0]
    assert "Traceback" not in outcome.output
    assert outcome.statuses["cedar"] == "error"
    assert outcome.statuses["birch"] == ("pass" if side == "reference" else "error")
    assert_not_green(outcome.out)


def test_a_failure_stays_a_failure_when_its_diagnosis_is_interrupted(project):
    process = project.start("run", "--diagnosis-seconds=60", fault="mirrored", delay=0.3)
    while "Starting the diagnosis" not in process.stdout.readline():
        assert process.poll() is None
    process.terminate()
    outcome = project.finish(process)
    assert (outcome.code, outcome.results["verdict"]) == (1, "fail")


def test_a_signal_that_lands_in_a_finaliser_still_stops_the_work():
    class Unlucky:
        def __del__(self):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)

    with pytest.raises(KeyboardInterrupt), interruptible():
        Unlucky()
        time.sleep(60)


def test_a_signal_that_a_library_turns_into_another_error_is_still_one():
    with pytest.raises(KeyboardInterrupt), interruptible():
        try:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(60)
        except KeyboardInterrupt:
            raise ImportError("initialization failed") from None
