"""The `mlx` engine on real mlx-lm and mlx-vlm."""

import shutil

import pytest

from mm_conformance.engines import Prompter, Setup, SetupError
from testbed import miniatures
from testbed.components import SMOLVLM, interpreter
from testbed.quantised import checkpoints
from tests.engines.contracts import check_engine
from tests.engines.running import (
    IMAGE,
    TEXT,
    TEXT_BATCH,
    assert_passes,
    assert_stopped,
    cases_of,
    described,
    ladder,
    statuses_of,
)

pytestmark = pytest.mark.real
CASES = {"text": TEXT, "batch": TEXT_BATCH}


def at_seven_eighths(tensors):
    names = (name for name in tensors if "_proj" in name and not name.endswith("weight"))
    return tensors | {name: tensors[name] * 7 / 8 for name in names}


def as_mlx_reads_it(source, folder):
    """mlx-lm 0.32 ignores the `rope_parameters` that transformers 5 writes, and takes a default."""

    def as_published(config):
        text = config.get("text_config", config)
        text["rope_theta"] = text["rope_parameters"]["rope_theta"]
        if "num_local_experts" in text:
            text.update(num_experts=text["num_local_experts"], head_dim=64)
        if config["model_type"] == "qwen2_vl":
            sections = text["rope_parameters"]["mrope_section"]
            config.update(
                text,
                model_type="qwen2_vl",
                rope_scaling={"type": "mrope", "mrope_section": sections},
            )
            config["vision_config"]["model_type"] = "qwen2_vl"
            del config["text_config"], config["rope_parameters"]

    return miniatures.as_published(checkpoints.changed(source, folder, config=as_published))


def on_mlx(folder, model, targets, *flags, cases=CASES):
    common = {"engine": "mlx", "python": interpreter("mlx"), "dtype": "bfloat16"}
    return ladder(folder, model, targets, *flags, cases=cases, **common)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The original, its 4-bit checkpoint, and that checkpoint with wrong scales."""
    folder = tmp_path_factory.mktemp("mlx")
    source = as_mlx_reads_it(miniatures.smollm2_cut(folder / "saved"), folder / "source")
    checkpoints.write(source, folder, ["mlx-4bit"])
    stored = folder / "mlx-4bit/stored"
    return source, stored, checkpoints.changed(stored, folder / "faulty", at_seven_eighths)


def test_contract(llama):
    check_engine("mlx", llama, modalities=("text",), python=interpreter("mlx"))


def test_its_checkpoint_as_the_model_needs_no_declaration(models, tmp_path):
    _, stored, faulty = models
    targets = {"healthy": {}, "faulty": {"model": faulty}, "float16": {"dtype": "float16"}}
    outcome = on_mlx(tmp_path, stored, targets)
    assert_passes(outcome, "healthy")
    assert set(statuses_of(outcome, "faulty").values()) == {"fail"}
    assert_stopped(outcome, "float16", "pass --dtype bfloat16")


@pytest.mark.slow
def test_against_the_original_its_weights_tell_of_the_embedding(models, tmp_path):
    source, stored, faulty = models
    declare = ["int4", "group=64", "asymmetric"]
    targets = {
        "healthy": {"model": stored, "declare": declare},
        "faulty": {"model": faulty, "declare": declare},
    }
    outcome = on_mlx(tmp_path, source, targets)
    assert_passes(outcome, "healthy")
    assert not any(case["weaknesses"] for case in cases_of(outcome, "healthy").values())
    assert described(outcome, "faulty")["verdict"] == "fail"
    assert "_proj` is 0.8" in outcome.output


@pytest.mark.parametrize("library", ["mlx-lm", pytest.param("mlx-vlm", marks=pytest.mark.slow)])
def test_the_first_wrong_layer_is_named(library, models, qwen2_vl, tmp_path):
    source = models[0] if library == "mlx-lm" else as_mlx_reads_it(qwen2_vl, tmp_path / "source")
    scale = {"layers.1.mlp.down_proj.weight": 0.5}
    faulty = miniatures.with_fault(source, tmp_path / "faulty", scale=scale)
    case = (TEXT if library == "mlx-lm" else IMAGE) | {"prompt": "Explain it in detail."}
    targets, flag = {"t": {"model": faulty}}, "--diagnosis-seconds=3600"
    outcome = on_mlx(tmp_path, source, targets, flag, cases={"case": case})
    assert (cases_of(outcome, "t")["case"]["module"] or "").endswith(".layers.1"), outcome.output


@pytest.mark.slow
def test_it_quantises_as_declared_down_to_2_bits(models, tmp_path):
    targets = {f"int{n}": {"declare": [f"int{n}", "asymmetric", "embedding"]} for n in (2, 3, 6)}
    outcome = on_mlx(tmp_path, models[0], targets, cases={"text": TEXT})
    assert_passes(outcome, "int3", "int6")
    assert statuses_of(outcome, "int2") == {"text": "pass"}
    assert_stopped(outcome, "int2", "--accept coarse-floor")


@pytest.mark.parametrize("family", ["qwen2_vl", pytest.param("smolvlm", marks=pytest.mark.slow)])
def test_mlx_vlm_at_4_bits(family, qwen2_vl, tmp_path):
    saved = qwen2_vl
    if family == "smolvlm":
        saved = miniatures.with_fewer_layers(SMOLVLM, tmp_path / "saved", 2, tower_layers=1)
    source = as_mlx_reads_it(saved, tmp_path / "source")
    checkpoints.write(source, tmp_path, ["mlx-4bit"])
    cases = {"text": TEXT, "image": IMAGE}
    if family == "qwen2_vl":
        with pytest.raises(SetupError, match="copy the original's processor_config"):
            Prompter(Setup(str(tmp_path / "mlx-4bit/stored")))
        shutil.copy(source / "processor_config.json", tmp_path / "mlx-4bit/stored")
    assert_passes(on_mlx(tmp_path, tmp_path / "mlx-4bit/stored", {"t": {}}, cases=cases), "t")


@pytest.mark.slow
def test_a_mixture_of_experts_in_mlxs_own_stacks(tmp_path):
    source = as_mlx_reads_it(
        miniatures.qwen3_moe(tmp_path / "saved", layers=2), tmp_path / "source"
    )
    checkpoints.write(source, tmp_path, ["mlx-4bit"])
    stored, cases = tmp_path / "mlx-4bit/stored", {"text": TEXT | {"max_tokens": 24}}
    assert_passes(on_mlx(tmp_path / "stored", stored, {"t": {}}, cases=cases), "t")
    assert_passes(
        on_mlx(tmp_path / "declared", source, {"t": {"declare": ["int4"]}}, cases=cases), "t"
    )
