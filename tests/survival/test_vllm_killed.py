"""Real vLLM in its default mode, in which the engine's core is a process of its own."""

import psutil
import pytest

from testbed.components import SMOLLM2, vllm_flags
from testbed.fakes.checks import assert_not_green
from testbed.fakes.project import wait_until

pytestmark = [pytest.mark.real, pytest.mark.slow]
STARTUP_SECONDS = 900


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_killing_its_core_costs_one_case_and_killing_the_harness_leaves_nothing(project):
    project.write("mm-conformance.json", {"cases": ["cases"], "model": SMOLLM2})
    for name, tokens in (("apple", 4), ("birch", 1500), ("cedar", 4), ("date", 1500)):
        project.case(name, prompt=f"Tell me about the {name}.", max_tokens=tokens, ignore_eos=True)
    recording = project.out / "recording.jsonl"
    # Depending on the moment, vLLM raises an error or waits for its dead core for ever.
    process = project.start("record", "--case-timeout=40", *vllm_flags(one_process=False))

    def wait_for_answer(name):
        line = f'"answers","case":"{name}"'

        def has_answered():
            assert process.poll() is None, process.stdout.read()
            return recording.exists() and line in recording.read_text()

        wait_until(has_answered, STARTUP_SECONDS)

    def family():
        # vLLM renames its processes, which wipes the variable that `project` knows them by.
        return psutil.Process(process.pid).children(recursive=True)

    def cores(processes):
        return [each for each in processes if "EngineCore" in " ".join(each.cmdline())]

    try:
        wait_for_answer("apple")
        (core,) = cores(first := family())
        core.kill()
        wait_for_answer("cedar")
        assert not any(each.is_running() for each in first)
        second = family()
        assert len(cores(second)) == 1
    finally:
        process.kill()
    project.finish(process)
    wait_until(lambda: not any(map(is_alive, second)), 30)
    assert_not_green(project.out)
    outcome = project.command("judge", project.out)
    assert outcome.cases["birch"]["reason"].startswith(("the target crashed", "the target hung"))
    assert [outcome.cases[name]["reason"] for name in ("cedar", "date")] == [
        "not scored",
        "not run",
    ]
