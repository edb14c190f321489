"""A checkpoint that the reference would read wrongly is refused, and blames no engine."""

import json

import pytest
import torch

from mm_conformance.engines import Setup, SetupError
from mm_conformance.reference.formats import modelopt
from mm_conformance.reference.transformers import TransformersReference
from testbed.quantised.checkpoints import changed, write_cases
from tests.real.running import run

pytestmark = pytest.mark.real
UP = "model.layers.1.mlp.up_proj"


def setting(**values):
    return {"config": lambda config: config["quantization_config"].update(values)}


def weights_setting(**values):
    def change(config):
        for group in config["quantization_config"]["config_groups"].values():
            group["weights"].update(values)

    return {"config": change}


def without(name):
    return {"tensors": lambda tensors: {n: t for n, t in tensors.items() if n != name}}


def with_also(name):
    return {"tensors": lambda tensors: tensors | {name: torch.ones(3)}}


def cut_short(name):
    return {"tensors": lambda tensors: tensors | {name: tensors[name][:-1]}}


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("awq", setting(quant_method="higgs"), "'higgs', is none of"),
        ("awq", setting(version="gemv"), "'gemv'"),
        ("awq", without(f"{UP}.scales"), f"no {UP}.scales"),
        ("gptq", setting(checkpoint_format="marlin"), "'marlin'"),
        ("gptq", setting(bits=5), "5 bits"),
        ("auto-round-int4", setting(packing_format="auto_round:fake"), "'auto_round:fake'"),
        ("auto-round-int4", setting(act_bits=8, act_data_type="int"), "has no twin"),
        ("quark-int4", setting(algo_config=[{"name": "rotation", "r4": True}]), "rotates"),
        ("quark-fp8-rows", without(f"{UP}.weight_scale"), "with no scale"),
        ("mlx-4bit", {"config": lambda c: c["quantization"].update(bits=8)}, "the 8 bits"),
        ("mlx-4bit", without(f"{UP}.biases"), f"no {UP}.biases"),
        ("gptq", cut_short(f"{UP}.qzeros"), "do not fit together"),
        ("ct-fp8", {"config": lambda config: config.pop("quantization_config")}, "Restore"),
        ("ct-fp8", without(f"{UP}.weight_scale"), "with no scale"),
        ("ct-fp8", with_also(f"{UP}.smooth_scale"), f"nothing in the reference uses {UP}.smooth"),
        ("ct-fp8", with_also("adapter.weight"), "nothing in the reference uses adapter.weight"),
        ("ct-fp8", setting(sparsity_config={"format": "sparse-24-bitmask"}), "sparse"),
        ("ct-fp8", setting(config_groups={"all": {"weights": {}}}), "incomplete"),
        ("ct-int4", weights_setting(num_bits=8), "8 bits"),
        ("ct-int4", weights_setting(group_size=32), "groups of 32"),
        ("ct-int4-asymmetric", weights_setting(symmetric=True), "zero_point"),
        ("block-fp8", setting(weight_block_size=[128, 128]), "do not fit together"),
        ("bnb-nf4", cut_short(f"{UP}.weight.absmax"), "do not fit together"),
        ("block-fp8", setting(weight_block_size=[0, 128]), "not two sizes"),
        ("gptq", with_also(f"{UP}.bias"), f"nothing in the reference uses {UP}.bias"),
        ("gptq", {"tensors": lambda t: t | {f"{UP}.g_idx": t[f"{UP}.g_idx"] + 1}}, "g_idx"),
        ("modelopt-nvfp4", without(f"{UP}.input_scale"), "no input_scale"),
        ("modelopt-nvfp4", setting(quant_algo="NVFP4_AWQ"), "NVFP4_AWQ"),
    ],
)
def test_it_says_what_is_wrong(stored, tmp_path, name, change, complaint):
    setup = Setup(str(changed(stored[name], tmp_path, **change)))
    for attempt in (TransformersReference, lambda s: TransformersReference.forecast(s, [])):
        with pytest.raises(SetupError, match=complaint):
            attempt(setup)


def test_int8_without_a_config_cannot_be_let_by(stored, tmp_path):
    folder = changed(stored["ct-int8"], tmp_path, config=lambda c: c.pop("quantization_config"))
    setup = Setup(str(folder), options={"ignore_weights": "*scale"})
    for attempt in (TransformersReference, lambda s: TransformersReference.forecast(s, [])):
        with pytest.raises(SetupError, match=r"stored in torch\.int8.*dequantised copy"):
            attempt(setup)


def test_what_plays_no_part_can_be_let_by(stored, sources, tmp_path):
    extra = with_also("value_head.weight")
    quantised = str(changed(stored["awq"], tmp_path / "quantised", **extra))
    plain = str(changed(sources["awq"], tmp_path / "plain", **extra))
    for setup in (Setup(quantised, options={"ignore_weights": "value_head.*"}), Setup(plain)):
        assert "value_head.weight" in TransformersReference(setup).info.notes[-1]
    assert not TransformersReference(Setup(str(stored["awq"]), layers=1)).info.notes


@pytest.mark.parametrize(
    ("file", "content"), [("model.safetensors", bytes(99)), ("model.safetensors.index.json", b"{")]
)
def test_a_damaged_file_is_named(stored, tmp_path, file, content):
    (changed(stored["awq"], tmp_path) / "model.safetensors").unlink()
    (tmp_path / file).write_bytes(content)
    with pytest.raises(SetupError, match=f"{file} is cut off"):
        TransformersReference(Setup(str(tmp_path)))


@pytest.mark.parametrize("name", ["variant", "ignore_mismatched_sizes", "attn_implementation"])
def test_an_option_that_would_give_another_reference_or_none(sources, name):
    with pytest.raises(SetupError, match=f"option: {name}"):
        TransformersReference(Setup(str(sources["awq"]), options={name: "other"}))


def test_modelopt_that_says_so_only_beside_the_config(stored, tmp_path):
    folder = changed(
        stored["modelopt-fp8-kv"], tmp_path, config=lambda c: c.pop("quantization_config")
    )
    assert TransformersReference(Setup(str(folder))).facts.storage.fp8_kv


@pytest.mark.parametrize("word", ["none", "NONE", None])
def test_modelopt_that_spells_no_quantised_cache_as_a_word(word):
    settings = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": word}}
    assert not modelopt.format_of(settings).storage.fp8_kv


@pytest.mark.parametrize("is_mixed", [False, True])
def test_modelopts_leftover_input_scale_rounds_no_input(stored, tmp_path, is_mixed):
    def weights_only(config):
        settings = config["quantization_config"]
        settings["config_groups"]["group_0"].pop("input_activations")
        if is_mixed:
            settings["quantized_layers"] = {
                "model.layers.0": {"quant_algo": "NVFP4"},
                "model.layers.1": {"quant_algo": "W4A16_NVFP4"},
            }

    reference = TransformersReference(
        Setup(str(changed(stored["modelopt-nvfp4"], tmp_path, config=weights_only)))
    )
    schemes = {n: w.recipe.scheme for n, w in reference.model.named_parameters() if "proj" in n}
    assert {name.split(".")[2] for name in schemes if schemes[name].inputs} == {*"0" * is_mixed}
    assert reference.facts.storage.activation_bits == (4 if is_mixed else None)


def test_an_unknown_format_exits_2_from_its_config_before_the_target_starts(stored, tmp_path):
    folder = changed(stored["awq"], tmp_path / "model", **setting(quant_method="higgs"))
    (folder / "model.safetensors").unlink()
    outcome = run(tmp_path / "out", write_cases(tmp_path / "cases", 4), f"--model={folder}")
    assert outcome.code == 2
    assert "higgs" in outcome.output
    assert "Traceback" not in outcome.output
    assert "Starting transformers" not in outcome.output


def test_a_long_wait_is_told_from_the_config_alone(sources, tmp_path):
    folder = changed(sources["awq"], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 200_000_000}))
    index = {"weight_map": {"model.norm.weight": "still-to-come.safetensors"}}
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    cases = write_cases(tmp_path / "cases", 100)
    outcome = run(tmp_path / "out", cases, f"--model={folder}")
    told, _, rest = outcome.output.partition("streaming its weights")
    assert "The reference will take roughly" in told
    assert "has no still-to-come.safetensors" in rest
