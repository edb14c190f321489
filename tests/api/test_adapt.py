"""`adapt` on a real transformers model, and the reference that stays between calls."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import transformers
from transformers import cache_utils

from mm_conformance import InputError
from mm_conformance.engines import adapt
from mm_conformance.testing import assert_conforms
from testbed import miniatures

pytestmark = [pytest.mark.real, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapt")
    miniatures.smollm2_cut(folder / "model")
    (folder / "case.json").write_text(
        json.dumps({"prompt": "Why is the sky blue?", "max_tokens": 8})
    )
    return folder


@pytest.fixture
def model(folder, monkeypatch):
    monkeypatch.chdir(folder)
    return transformers.AutoModelForCausalLM.from_pretrained("model", dtype="bfloat16")


def references():
    children = psutil.Process().children(recursive=True)
    return {
        each.pid
        for each in children
        if "mm-conformance" not in each.name()
        and any(word.endswith("boot.py") for word in each.cmdline())
    }


def state_of(model):
    return [
        (
            name,
            set(vars(module)),
            module.training,
            len(module._forward_hooks),
            len(module._forward_pre_hooks),
        )
        for name, module in model.named_modules()
    ]


def test_a_change_in_memory_is_found_and_nothing_else_is_changed(model):
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.5
    engine = adapt(model.train())
    before, generation = state_of(model), copy.deepcopy(model.generation_config)
    assert (engine.info.device, engine.info.dtype) == ("cpu", "bfloat16")
    assert_conforms(engine, "model", "case.json")
    started = references()

    with torch.no_grad():
        model.model.layers[1].mlp.down_proj.weight *= 0.5
    with pytest.raises(
        AssertionError, match=r"`model\.layers\.1\.mlp\.down_proj` is the first module"
    ):
        assert_conforms(engine, "model", "case.json")
    assert (state_of(model), model.generation_config) == (before, generation)
    assert references() == started != set()


def test_a_model_that_is_cast_later_is_held_to_its_new_dtype(model):
    engine = adapt(model)
    model.float()
    assert assert_conforms(engine, "model", "case.json").tested.targets[0].dtype == "float32"


def test_the_kind_of_cache_that_the_model_has_chosen_is_tested(model, monkeypatch):
    model.generation_config.update(cache_implementation="static", prompt_lookup_num_tokens=3)
    assert [*assert_conforms(adapt(model), "model", "case.json").notes] == [
        "The model was tested with the `static` KV cache of its `cache_implementation`.",
        "The model was tested without its `prompt_lookup_num_tokens`.",
    ]
    update = cache_utils.StaticLayer.update

    def halving(layer, keys, values, *more, **named):
        return update(layer, keys, values / 2, *more, **named)

    monkeypatch.setattr(cache_utils.StaticLayer, "update", halving)
    with pytest.raises(AssertionError, match="Does not conform"):
        assert_conforms(adapt(model), "model", "case.json", diagnosis_seconds=0)


def test_a_model_that_uses_no_cache_is_tested_without_one(model, monkeypatch):
    model.generation_config.use_cache = False
    monkeypatch.delattr(cache_utils.DynamicLayer, "update")
    (note,) = assert_conforms(adapt(model), "model", "case.json").notes
    assert "without a KV cache" in note
    model.model.layers[1].mlp.down_proj.weight.data *= 0.5
    with pytest.raises(AssertionError, match=r"`model\.layers\.1\.mlp\.down_proj` is the first"):
        assert_conforms(adapt(model), "model", "case.json")


def test_a_quantised_cache_is_no_failure_of_the_model(model):
    model.generation_config.cache_implementation = "quantized"
    with pytest.raises(AssertionError, match=r"Could not be judged.*quantised KV cache"):
        assert_conforms(adapt(model), "model", "case.json")


@pytest.mark.parametrize("compiler", ["transformers", "forward", "layer"])
def test_compiled_experts_are_neither_hooked_nor_compiled_again(tmp_path, monkeypatch, compiler):
    monkeypatch.chdir(tmp_path)
    miniatures.qwen3_moe(tmp_path / "model", layers=2)
    files, graphs, runs = ["1.json", "2.json", "3.json"], [], []
    for name in files:
        (tmp_path / name).write_text(json.dumps({"prompt": f"What is {name}?", "max_tokens": 4}))

    def backend(graph, _, **__):
        graphs.append(graph)
        return lambda *inputs: runs.append(graph) or graph(*inputs)

    torch.compiler.reset()
    model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype="bfloat16")
    if compiler == "transformers":
        config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
        config._compile_all_devices = True
        model.generation_config.update(cache_implementation="static", compile_config=config)
    elif compiler == "forward":
        model.forward = torch.compile(model.forward, backend=backend)
    else:
        model.model.layers[1].compile(backend=backend)
    assert_conforms(adapt(model), "model", files)
    compiled, runs[:] = len(graphs), []
    model.lm_head.weight.data *= 3
    with pytest.raises(AssertionError, match="load the engine with `TORCH_COMPILE_DISABLE=1`"):
        assert_conforms(adapt(model), "model", files[:1])
    assert runs
    assert len(graphs) == compiled


def test_scaled_queries_are_not_taken_for_another_attention_scale(model):
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data *= 0.75
    with pytest.raises(
        AssertionError, match=r"1 case fails: `model\.layers\.0\.self_attn\.q_proj`"
    ):
        assert_conforms(adapt(model), "model", "case.json")


def test_calls_from_two_threads_take_turns(model):
    with ThreadPoolExecutor() as threads:
        runs = threads.map(assert_conforms, [adapt(model)] * 2, ["model"] * 2, ["case.json"] * 2)
        assert [each.verdict for each in runs] == ["pass"] * 2


def test_a_kept_reference_sees_a_checkpoint_that_has_changed(model, folder):
    own = miniatures.with_fault(folder / "model", folder / "own", scale={})
    assert_conforms(adapt(model), own, "case.json")
    scale = {"layers.1.mlp.down_proj.weight": 0.5}
    changed = miniatures.with_fault(folder / "model", folder / "changed", scale=scale)
    (changed / "model.safetensors").replace(own / "model.safetensors")
    with pytest.raises(AssertionError, match="Does not conform"):
        assert_conforms(adapt(model), own, "case.json", diagnosis_seconds=0)


def test_a_model_from_no_checkpoint_needs_one_named(model):
    model.name_or_path = ""
    with pytest.raises(InputError, match="Give one as `model`"):
        adapt(model)
    assert adapt(model, model="model").info.dtype == "bfloat16"
