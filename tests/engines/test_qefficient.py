"""QEfficient is on no package index. MMC_TEST_QEFFICIENT_PYTHON names an interpreter with it."""

import os
import shutil
from pathlib import Path

import pytest

from testbed import miniatures
from testbed.components import SMOLLM2, missing
from tests.engines import models
from tests.engines.contracts import check_engine
from tests.engines.running import (
    BATCH,
    IMAGE,
    TEXT,
    TEXT_BATCH,
    assert_fails_on_images,
    assert_passes,
    assert_stopped,
    ladder,
)

pytestmark = [pytest.mark.real, pytest.mark.slow]
SHAPES = {"prompt_len": 256, "ctx_len": 1024}
SMALL_SHAPES = {"prompt_len": 16, "ctx_len": 256}


@pytest.fixture(scope="module")
def python():
    variable = "MMC_TEST_QEFFICIENT_PYTHON"
    return os.environ.get(variable) or missing(f"{variable} names no interpreter")


@pytest.fixture(scope="module")
def run(python):
    def run(folder, model, stages, *flags, shapes=SMALL_SHAPES, target_model=None, **more):
        targets = {
            name: {"options": shapes | options, "model": target_model or model}
            for name, options in stages.items()
        }
        return ladder(folder, model, targets, *flags, engine="qefficient", python=python, **more)

    return run


@pytest.fixture(scope="module")
def llava_336(tmp_path_factory):
    return miniatures.llava(tmp_path_factory.mktemp("llava"), tile=336)


@pytest.fixture(scope="module")
def healthy(run, llava_336, tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy")
    stages = {
        "onnx": {"stage": "onnx", "export_dir": str(folder / "exports")},
        "card": {"stage": "qaic", "device_group": [0, 1]},
    }
    return run(folder, llava_336, stages, shapes=SHAPES)


def test_llava_in_one_graph(healthy):
    assert_passes(healthy, "onnx")


def test_llava_in_two_graphs(run, llava_336, tmp_path):
    stages = {stage: {"stage": stage, "kv_offload": True} for stage in ("pytorch", "onnx")}
    assert_passes(run(tmp_path, llava_336, stages, shapes=SHAPES), *stages)


def test_the_card_is_never_stood_in_for(healthy):
    assert_stopped(healthy, "card", "needs the Cloud AI SDK")


def test_the_ladder_names_the_stage_with_the_fault(run, healthy, llava_336, tmp_path):
    import onnx

    (export,) = shutil.copytree(healthy.out.parent / "exports", tmp_path / "e").rglob("*.onnx")
    graph = onnx.load(export, load_external_data=False)
    nodes = (node for node in graph.graph.node if node.op_type == "Sigmoid")
    next(node for node in nodes if "vision" in node.name).op_type = "Tanh"
    onnx.save(graph, export)
    stages = {"PyTorch-KV": {"stage": "pytorch"}, "the ONNX export": {"onnx": str(export)}}
    outcome = run(tmp_path, llava_336, stages, shapes=SHAPES, cases={"text": TEXT, "image": IMAGE})
    assert_fails_on_images(outcome, "the ONNX export")
    assert "PyTorch-KV conforms; the ONNX export is the first that does not" in outcome.output


def test_a_text_model_cut_to_two_layers(run, tmp_path):
    slots, drafts = {"full_batch_size": 2}, {"num_speculative_tokens": 2}
    stages = {
        "pytorch-both": {"stage": "pytorch", **slots, **drafts},
        "onnx-both": {"stage": "onnx", **slots, **drafts},
    }
    outcome = run(tmp_path, SMOLLM2, stages, "--layers=2", cases={"batch": TEXT_BATCH})
    assert_passes(outcome, *stages)


def test_cross_attention_gives_nan_as_shipped_and_passes_once_mended(python, tmp_path):
    mended = f"{Path(__file__).with_name('mended_qefficient.py')}:Engine"
    targets = {
        name: {"engine": engine, "options": SMALL_SHAPES | {"stage": stage, "kv_offload": True}}
        for name, engine, stage in [
            ("as-shipped", "qefficient", "pytorch"),
            ("pytorch", mended, "pytorch"),
            ("onnx", mended, "onnx"),
        ]
    }
    cases = {"batch": BATCH | {"requests": BATCH["requests"][:2], "max_tokens": 6}}
    # torchvision 0.22 and 0.28 round a few scaled pixels differently, which float32 shows.
    flag, model = f"--reference-python={python}", models.mllama(tmp_path / "model")
    outcome = ladder(tmp_path, model, targets, flag, python=python, cases=cases)
    assert_passes(outcome, "pytorch", "onnx")
    assert "not finite" in outcome.results["cases"][0]["reason"]


def test_internvl(run, tmp_path):
    converted = miniatures.internvl(tmp_path / "hf")
    original = models.internvl_chat(converted, tmp_path / "original")
    stages = {"onnx": {"stage": "onnx", "processor": str(converted)}}
    env = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    outcome = run(
        tmp_path, converted, stages, "--trust-remote-code", target_model=original, env=env
    )
    assert_passes(outcome, *stages)


def test_contract(python, llava_336):
    check_engine("qefficient", llava_336, options=SHAPES, python=python)
