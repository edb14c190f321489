import shutil

import pytest

from testbed.components import SMOLLM2, interpreter
from testbed.miniatures import with_fault
from tests.engines.contracts import check_engine
from tests.engines.running import (
    TEXT_BATCH,
    WRONG_PROJECTOR,
    assert_fails_on_images,
    assert_passes,
    assert_stopped,
    described,
    ladder,
)

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def faulty(granite_vision, tmp_path_factory):
    return with_fault(granite_vision, tmp_path_factory.mktemp("faulty"), scale=WRONG_PROJECTOR)


def _with_weights(source, folder, change):
    from safetensors.torch import load_file, save_file

    file = shutil.copytree(source, folder) / "model.safetensors"
    save_file(change(load_file(source / file.name)), file, metadata={"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def outcome(granite_vision, faulty, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")

    def without_a_bias(weights):
        return {n: w for n, w in weights.items() if n != "multi_modal_projector.linear_1.bias"}

    targets = {
        "expanded": {"options": {"head_dim": 128}},
        "faulty": {"model": faulty},
        "partial": {"model": _with_weights(granite_vision, folder / "partial", without_a_bias)},
    }
    return ladder(folder, granite_vision, targets, engine="fms", python=interpreter("fms"))


def test_granite_vision_passes_with_expanded_heads(outcome):
    assert_passes(outcome, "expanded")
    assert "FMS's attention heads were expanded to 128." in outcome.results["notes"]


def test_a_fault_fails(outcome):
    assert_fails_on_images(outcome, "faulty")


def test_a_weight_that_did_not_load_is_an_error(outcome):
    assert_stopped(outcome, "partial", "such as multi_modal_projector.linear_1.bias")


def _as_reference():
    return "--reference=fms", f"--reference-python={interpreter('fms')}"


@pytest.mark.slow
def test_as_the_reference_with_a_twin(granite_vision, faulty, tmp_path):
    targets = {"healthy": {}, "faulty": {"model": faulty}}
    flags = *_as_reference(), "--reference-option=head_dim=128"
    outcome = ladder(tmp_path, granite_vision, targets, *flags, dtype="bfloat16")
    assert "FMS's attention heads were expanded to 128." in outcome.results["notes"]
    assert "ibm-fms" in outcome.results["reference"]["versions"]
    assert_passes(outcome, "healthy")
    assert_fails_on_images(outcome, "faulty")


def test_contract(granite_vision):
    check_engine("fms", granite_vision, dtype="bfloat16", python=interpreter("fms"))


@pytest.mark.slow
def test_weights_that_find_no_place_are_an_error(granite_vision, tmp_path):
    def renamed(weights):
        return {name.replace(".vision_model.", "."): weight for name, weight in weights.items()}

    def with_a_stray(weights):
        return weights | {"adapter.weight": weights["image_newline"].clone()}

    targets = {
        change.__name__: {
            "model": _with_weights(granite_vision, tmp_path / change.__name__, change)
        }
        for change in (renamed, with_a_stray)
    }
    outcome = ladder(tmp_path, granite_vision, targets, engine="fms", python=interpreter("fms"))
    assert_stopped(outcome, "renamed", "such as vision_tower.")
    assert_stopped(outcome, "with_a_stray", "such as adapter.weight")


@pytest.mark.slow
def test_a_real_text_model_cut_on_both_sides(tmp_path):
    targets = {"fms": {"engine": "fms", "python": interpreter("fms")}, "transformers": {}}
    flags = "--layers=4", "--reference-answer", *_as_reference()
    outcome = ladder(tmp_path, SMOLLM2, targets, *flags, cases={"batch": TEXT_BATCH})
    assert_passes(outcome, *targets)
    assert described(outcome, "fms")["dtype"] == "float32"
