"""Real vLLM in its default mode, in which the engine's core is a process of its own."""

import pytest

from tests.components import SMOLLM2, vllm_flags
from tests.fakes.checks import assert_not_green
from tests.fakes.project import wait_until

pytestmark = [pytest.mark.real, pytest.mark.slow]
STARTUP_SECONDS = 900


def test_killing_its_core_costs_one_case_and_killing_the_harness_leaves_nothing(project):
    project.write("mm-conformance.json", {"cases": ["cases"], "model": SMOLLM2})
    for name, tokens in (("apple", 4), ("birch", 1500), ("cedar", 4), ("date", 1500)):
        project.case(name, prompt=f"Tell me about the {name}.", max_tokens=tokens, ignore_eos=True)
    recording = project.out / "recording.jsonl"
    process = project.start("record", *vllm_flags(one_process=False))

    def wait_for_answer(name):
        line = f'"answers","case":"{name}"'

        def has_answered():
            assert process.poll() is None, process.stdout.read()
            return recording.exists() and line in recording.read_text()

        wait_until(has_answered, STARTUP_SECONDS)

    def cores():
        return [each for each in project.processes() if "EngineCore" in " ".join(each.cmdline())]

    try:
        wait_for_answer("apple")
        (core,) = cores()
        core.kill()
        wait_for_answer("cedar")
        assert len(cores()) == 1
    finally:
        process.kill()
    project.finish(process)
    wait_until(lambda: not project.processes(), 30)
    assert_not_green(project.out)
    outcome = project.command("judge", project.out)
    assert "the target crashed" in outcome.cases["birch"]["reason"]
    assert [outcome.cases[name]["reason"] for name in ("cedar", "date")] == [
        "not scored",
        "not run",
    ]
