"""Mixtures of experts, with their routing replayed and as black boxes."""

from dataclasses import replace

import pytest
import transformers

from benchmarks.verdict.experts import MINIATURES
from mm_conformance.settings.policy import KnownFailure, Policy
from mm_conformance.settings.target import Target
from testbed import miniatures
from testbed.components import VLLM_IN_ONE_PROCESS, VLLM_VARIABLES, interpreter
from tests.families.cases import reasons, statuses

pytestmark = pytest.mark.real

CASES = {
    topic: {"requests": [{"prompt": ask + topic} for ask in ("Explain ", "Sing about ")]}
    | {"max_tokens": 24}
    for topic in ("bread", "chess", "jazz", "sleep")
}
ONE_CASE = {"bread": CASES["bread"]}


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
    assert any(note.startswith("told reports which experts") for note in results.notes)
    assert any(note.startswith("untold does not report which experts") for note in results.notes)


def test_repeats_under_load_raise_no_alarm_either(judge, models):
    load = {"stress": True, "requests": 12, "concurrency": 3, "exclude": ("serving/*",)}
    results = judge(models["1-of-16"], ONE_CASE, *both_ways(), **load)
    assert results.verdict == "pass", reasons(results)
    assert {case.routing for case in results.cases} == {"replayed", "black-box"}


@pytest.mark.parametrize(
    ("planting", "arguments", "layer"),
    [("bias_ignored", [2], 2), ("one_too_few", [3], 3), ("groups_ignored", [], 1)],
)
def test_a_routing_fault_is_a_finding_that_names_its_layer(
    judge, models, planting, arguments, layer
):
    results = judge(models["grouped"], ONE_CASE, *both_ways(**{planting: arguments}))
    assert set(statuses(results, "told").values()) == {"fail"}
    (finding,) = (each for each in results.findings if each.target == "told")
    assert (finding.stage, finding.text.rpartition(", ")[2]) == (
        "routing",
        f"first in layer {layer}",
    )
    assert results.verdict_of("untold") == "fail"


def test_replay_hides_no_broken_router_from_a_looser_check(judge, models):
    cases = {"one": CASES["bread"] | {"check": "top-k"}}
    results = judge(models["grouped"], cases, both_ways(bias_ignored=[])[0])
    assert results.cases[0].flaw.kind == "routing"


@pytest.mark.parametrize(
    ("plant", "listed", "status"),
    [
        ({}, ["output"], "xfail"),
        ({"experts.groups_ignored": []}, ["output"], "fail"),
        ({"experts.groups_ignored": []}, ["output", "routing"], "xfail"),
    ],
)
def test_a_known_failure_of_the_output_hides_no_broken_router(judge, models, plant, listed, status):
    target = replace(both_ways()[0], options={"plant": plant | {"output.one_token_short": []}})
    policy = Policy(known_failures=tuple(KnownFailure("*", "Known.", stage=s) for s in listed))
    results = judge(models["grouped"], ONE_CASE, target, policy=policy)
    assert results.cases[0].status == status, reasons(results)


def test_a_dropped_expert_fails_both_ways_and_is_no_routing_fault(judge, models):
    results = judge(models["1-of-16"], CASES, *both_ways(dropped=[5]))
    assert (results.verdict_of("told"), results.verdict_of("untold")) == ("fail", "fail")
    assert "routing" not in {finding.stage for finding in results.findings}


@pytest.mark.parametrize(
    ("family", "settings", "way"),
    [
        ("hunyuan_v1_moe", {"num_experts": 8, "moe_topk": [2, 2], "head_dim": 64}, "replayed"),
        ("hunyuan_v1_moe", {"num_experts": 8, "moe_topk": [2, 1], "head_dim": 64}, None),
        ("jetmoe", {"num_local_experts": 8, "num_experts_per_tok": 2, "kv_channels": 64}, None),
    ],
)
def test_other_routers_are_followed_or_a_note_says_so(judge, tmp_path, family, settings, way):
    tokenizer = miniatures.smollm2_tokenizer()
    settings = miniatures._language_model(tokenizer) | {"num_hidden_layers": 2} | settings
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    folder = miniatures.save(tmp_path / "model", model, tokenizer)
    results = judge(folder, ONE_CASE, Target("itself", dtype="float32"))
    assert (results.verdict, results.cases[0].routing) == ("pass", way), reasons(results)
    assert any("cannot follow" in note for note in results.notes) == (way is None)


def test_a_streamed_reference_replays_too(judge, models):
    results = judge(models["grouped"], ONE_CASE, *both_ways(), reference_gigabytes=0.01)
    assert results.verdict == "pass", reasons(results)
    assert {case.routing for case in results.cases} == {"replayed", "black-box"}


def test_vllm_is_not_asked_for_its_routing_since_that_changes_its_kernels(judge, models):
    options = {"enforce_eager": True, "distributed_executor_backend": "uni"}
    env = VLLM_VARIABLES | VLLM_IN_ONE_PROCESS
    target = Target("vllm", "vllm", python=interpreter("vllm"), options=options, env=env)
    results = judge(models["1-of-16"], ONE_CASE, target)
    assert results.verdict == "pass", reasons(results)
    assert results.cases[0].routing == "black-box"
    assert any("was not asked for its routing" in n for n in results.notes)
