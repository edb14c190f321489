"""`--lora`: the reference's own arithmetic against PEFT's and vLLM's."""

import json

import pytest

from mm_conformance.errors import InputError
from mm_conformance.settings.target import Target
from testbed import miniatures
from tests.families.cases import asset, reasons, statuses
from tests.families.test_families import vllm

pytestmark = pytest.mark.real
SWITCHING = [{"lora": True}, {"lora": False}, {"lora": True}]
ASKING = {"prompt": "What is this?", "asset": asset("chelsea.jpg"), "max_tokens": 6}
CASES = {
    "plain": ASKING,
    "in-turn": ASKING | {"requests": SWITCHING, "sequential": True},
    "together": ASKING | {"requests": SWITCHING},
}
STUCK = "benchmarks.verdict.engine:PlantedEngine"


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return miniatures.llava(tmp_path_factory.mktemp("llava"))


@pytest.fixture(scope="module")
def adapter(llava, tmp_path_factory):
    settings = {"use_rslora": True, "alpha_pattern": {"v_proj": 3}}
    return str(miniatures.lora(llava, tmp_path_factory.mktemp("lora"), ".*[qv]_proj", **settings))


@pytest.mark.parametrize("settings", [{}, {"reference_gigabytes": 0.801}], ids=["held", "streamed"])
def test_it_passes_and_an_engine_that_never_switches_fails(judge, llava, adapter, settings):
    stuck = Target("stuck", STUCK, options={"plant": {"costly.adapter_stays_on": []}})
    results = judge(llava, CASES, Target("itself"), stuck, lora=adapter, **settings)
    assert statuses(results, "itself") == dict.fromkeys(CASES, "pass"), reasons(results)
    assert statuses(results, "stuck") == {"plain": "pass", "in-turn": "fail", "together": "fail"}


def test_a_case_that_needs_one_is_skipped_without(judge, llava):
    assert statuses(judge(llava, CASES), "itself") == {
        "plain": "pass",
        "in-turn": "skip",
        "together": "skip",
    }


def test_what_is_no_plain_lora_of_this_model_is_refused(judge, llava, tmp_path):
    adapter = miniatures.lora(llava, tmp_path / "dora", ".*q_proj")
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"use_dora": True}))
    for folder, said in ((adapter, "it sets use_dora"), (llava, "adapter_config.json")):
        with pytest.raises(InputError, match=f"^--lora: .*{said}"):
            judge(llava, CASES, lora=str(folder))


@pytest.mark.slow
def test_on_vllm(judge, llava, tmp_path):
    adapter = miniatures.lora(llava, tmp_path / "lora", ".*language_model.*[qv]_proj")
    target = vllm("bfloat16")
    target.options["enable_prefix_caching"] = True
    results = judge(llava, CASES, target, lora=str(adapter))
    # Its CPU kernels take a base request's index of -1 for the last adapter.
    expected = {"plain": "pass", "in-turn": "pass", "together": "fail"}
    assert statuses(results, "vllm") == expected, reasons(results)
    assert results.cases[-1].failing_requests == (1,)
