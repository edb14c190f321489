"""Real OpenVINO on the CPU, with Optimum's own exports of real models."""

import shutil

import pytest

from benchmarks.openvino_exports import export
from testbed.components import SMOLVLM, WHISPER, interpreter
from testbed.podman import output_of
from tests.engines.contracts import check_engine
from tests.engines.running import (
    BATCH,
    IMAGE,
    SPEECH,
    TEXT,
    assert_fails_on_images,
    assert_passes,
    assert_stopped,
    described,
    ladder,
)

pytestmark = [pytest.mark.real, pytest.mark.slow]
# The tower's GELUs become ReLUs.
PLANT = """
import sys, openvino, openvino.opset13 as ops, openvino.utils
graph = openvino.Core().read_model(sys.argv[1])
for node in [node for node in graph.get_ops() if node.get_type_name() == "Gelu"]:
    openvino.utils.replace_node(node, ops.relu(node.input_value(0)))
openvino.save_model(graph, sys.argv[2], compress_to_fp16=False)
"""


@pytest.fixture(scope="module")
def common():
    return {"engine": "openvino", "python": interpreter("openvino")}


@pytest.fixture(scope="module")
def outcome(common, tmp_path_factory):
    folder, tower = tmp_path_factory.mktemp("openvino"), "openvino_vision_embeddings_model.xml"
    good = export(common["python"], SMOLVLM, folder / "good")
    faulty = shutil.copytree(good, folder / "faulty")
    output_of(common["python"], "-c", PLANT, good / tower, faulty / tower)
    targets = {
        "healthy": {"model": good, "device": "cpu"},
        "faulty": {"model": faulty},
        "optimum": {"model": good, "options": {"optimum_positions": True}},
        "absent": {"model": good, "device": "npu"},
        "mistyped": {"model": good, "options": {"NUM_STREAM": 1}},
    }
    cases = {"text": TEXT, "image": IMAGE, "batch": BATCH}
    return ladder(folder / "run", SMOLVLM, targets, cases=cases, **common)


def test_a_healthy_export_passes(outcome):
    assert_passes(outcome, "healthy")
    assert [described(outcome, "healthy")[key] for key in ("device", "dtype")] == ["cpu", "float32"]


def test_a_fault_in_the_export_fails(outcome):
    assert_fails_on_images(outcome, "faulty")


def test_optimums_own_positions_fail_and_a_note_says_that_they_are_replaced(outcome):
    assert_fails_on_images(outcome, "optimum")
    assert any("optimum_positions=true" in note for note in outcome.results["notes"])


def test_bad_usage_is_named(outcome):
    assert_stopped(outcome, "absent", "OpenVINO has no NPU")
    assert_stopped(outcome, "mistyped", "'NUM_STREAM' is not a property")


def test_a_plain_checkpoint_is_exported_and_leaves_no_file_behind(common, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    targets = {"plain": {"env": {"TMPDIR": str(scratch)}}}
    outcome = ladder(tmp_path / "run", SMOLVLM, targets, cases={"image": IMAGE}, **common)
    assert_passes(outcome, "plain")
    assert not list(scratch.rglob("*.bin"))


def test_whisper(common, tmp_path):
    targets = {"export": {"model": export(common["python"], WHISPER, tmp_path / "export")}}
    outcome = ladder(tmp_path / "run", WHISPER, targets, cases={"speech": SPEECH}, **common)
    assert_passes(outcome, "export")


def test_contract(common):
    check_engine("openvino", WHISPER, modalities=("audio",), python=common["python"])
