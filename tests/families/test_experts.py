"""Mixtures of experts, with their routing replayed and as black boxes."""

from dataclasses import replace

import pytest

from benchmarks.verdict.experts import MINIATURES
from mm_conformance.config import Target
from tests.components import VLLM_IN_ONE_PROCESS, VLLM_VARIABLES, interpreter
from tests.families.cases import reasons, statuses

pytestmark = pytest.mark.real

_TOPICS = "the tide", "bread", "a volcano", "chess", "jazz", "sleep", "a glacier", "long division"
CASES = {
    str(number): {"requests": [{"prompt": ask + topic} for ask in ("Explain ", "Sing about ")]}
    | {"max_tokens": 24}
    for number, topic in enumerate(_TOPICS)
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    return {name: MINIATURES[name](folder / name) for name in ("1-of-16", "grouped")}


def both_ways(**plantings):
    plant = {f"experts.{name}": arguments for name, arguments in plantings.items()}
    told = Target("told", "benchmarks.verdict.engine:PlantedEngine", options={"plant": plant})
    untold = {"plant": plant | {"experts.routing_untold": []}}
    return told, replace(told, name="untold", options=untold)


@pytest.mark.parametrize("name", ["1-of-16", "grouped"])
def test_flipped_routers_raise_no_alarm(judge, models, name):
    results = judge(models[name], CASES, *both_ways())
    assert results.verdict == "pass", reasons(results)
    ways = {(case.target, case.routing) for case in results.cases}
    assert ways == {("told", "replayed"), ("untold", "black-box")}
    assert any(note.startswith("told tells its routing") for note in results.notes)
    assert any(note.startswith("untold tells no routing") for note in results.notes)


@pytest.mark.parametrize(
    ("planting", "arguments", "layer"),
    [("bias_ignored", [2], 2), ("one_too_few", [3], 3), ("groups_ignored", [], 1)],
)
def test_a_routing_fault_is_a_finding_that_names_its_layer(
    judge, models, planting, arguments, layer
):
    results = judge(models["grouped"], CASES, *both_ways(**{planting: arguments}))
    assert set(statuses(results, "told").values()) == {"fail"}
    (finding,) = (each for each in results.findings if each.target == "told")
    assert (finding.stage, finding.text.rpartition(", ")[2]) == (
        "routing",
        f"first in layer {layer}",
    )
    assert results.verdict_of("untold") == "fail"


def test_replay_hides_no_broken_router_from_a_looser_check(judge, models):
    cases = {"one": CASES["0"] | {"check": "top-k"}}
    results = judge(models["grouped"], cases, both_ways(bias_ignored=[])[0])
    assert results.cases[0].flaw.kind == "routing"


def test_a_dropped_expert_fails_both_ways_and_is_no_routing_fault(judge, models):
    results = judge(models["1-of-16"], CASES, *both_ways(dropped=[5]))
    assert (results.verdict_of("told"), results.verdict_of("untold")) == ("fail", "fail")
    assert "routing" not in {finding.stage for finding in results.findings}


def test_a_streamed_reference_replays_too(judge, models):
    cases = dict([*CASES.items()][:2])
    results = judge(models["grouped"], cases, *both_ways(), reference_gigabytes=0.01)
    assert results.verdict == "pass", reasons(results)
    assert {case.routing for case in results.cases} == {"replayed", "black-box"}


def test_vllm_is_judged_whether_or_not_it_can_tell_its_routing(judge, models):
    options = {"enforce_eager": True, "distributed_executor_backend": "uni"}
    env = VLLM_VARIABLES | VLLM_IN_ONE_PROCESS
    target = Target("vllm", "vllm", python=interpreter("vllm"), options=options, env=env)
    results = judge(models["1-of-16"], CASES, target)
    assert results.verdict == "pass", reasons(results)
