"""torchao and IPEX-LLM, and with them `--declare` and the check against a target's own weights."""

import subprocess

import pytest

from testbed.components import ROOT, SMOLVLM, downloaded, interpreter
from testbed.miniatures import with_fault
from tests.engines.contracts import check_engine
from tests.engines.running import (
    IMAGE,
    assert_fails_on_images,
    assert_passes,
    assert_stopped,
    cases_of,
    described,
    ladder,
    statuses_of,
)

pytestmark = pytest.mark.real
# Norms are never quantised, and this moves the answer less than int4 does.
SMALL_FAULT = {"layers.0.input_layernorm": 1.05}


@pytest.fixture(scope="module")
def outcome(llava, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    targets = {
        "int4": {"declare": ["int4", "keep=vision"]},
        "small-fault": {
            "declare": ["int4", "keep=vision"],
            "model": with_fault(llava, folder / "small", scale=SMALL_FAULT),
        },
        "mis-scaled": {
            "declare": ["int8"],
            "model": with_fault(llava, folder / "scaled", scale={"linear_2.weight": 1.5}),
        },
        "an-eighth": {
            "declare": ["int4", "keep=vision"],
            "model": with_fault(llava, folder / "eighth", scale={"1.mlp.up_proj.weight": 7 / 8}),
        },
        "undeclared": {"options": {"config": "Int8WeightOnlyConfig"}},
    }
    return ladder(folder, llava, targets, engine="torchao", python=interpreter("torchao"))


def test_declared_int4_passes_without_a_weakness(outcome):
    assert_passes(outcome, "int4")
    assert not any(case["weaknesses"] for case in cases_of(outcome, "int4").values())


def test_its_own_weights_show_a_fault_that_int4_would_hide(outcome):
    for case in cases_of(outcome, "small-fault").values():
        assert case["status"] == "fail"
        assert "against its own weights" in case["reason"]


def test_mis_scaled_weights_fail_against_the_model(outcome):
    assert_fails_on_images(outcome, "mis-scaled")


def test_one_layers_int4_scales_that_are_an_eighth_too_small_fail_and_are_named(outcome):
    assert described(outcome, "an-eighth")["verdict"] == "fail"
    assert "layers.1.mlp.up_proj` is 0.8" in outcome.output


def test_undeclared_quantisation_is_a_fault(outcome):
    assert set(statuses_of(outcome, "undeclared").values()) == {"fail"}


def test_torchao_contract(llava):
    check_engine("torchao", llava, declare=["int8"], python=interpreter("torchao"))


@pytest.mark.slow
def test_torchao_in_bfloat16_and_with_bad_options(llava, tmp_path):
    targets = {
        "int8": {"declare": ["int8"], "options": {"config": "Int8WeightOnlyConfig"}},
        "int4": {"declare": ["int4", "asymmetric", "group=64", "lm-head"]},
        "nothing": {},
        "typo": {"declare": ["int8"], "options": {"modules_to_not_convert": ["vison"]}},
    }
    python = interpreter("torchao")
    outcome = ladder(tmp_path, llava, targets, engine="torchao", python=python, dtype="bfloat16")
    assert_passes(outcome, "int8", "int4")
    assert_stopped(outcome, "nothing", "Pass --declare int8")
    assert_stopped(outcome, "typo", "no module's name holds 'vison'")


@pytest.mark.slow
def test_a_packed_weight_is_read_by_multiplying():
    program = """
import torch
from mm_conformance.engines.torchao import _dequantised
weight = torch.randn(6, 4)
assert torch.equal(_dequantised(weight), weight)
"""
    subprocess.run([interpreter("torchao"), "-c", program], cwd=ROOT / "harness", check=True)


@pytest.mark.slow
def test_ipex_llm(tmp_path):
    declare = ["int4", "group=64", "int8-activations", "keep=vision", "keep=connector"]
    faulty = with_fault(downloaded(SMOLVLM), tmp_path / "faulty", scale={"post_layernorm": 0.5})
    targets = {"sym_int4": {}, "faulty": {"model": faulty}}
    outcome = ladder(
        tmp_path,
        SMOLVLM,
        targets,
        "--diagnosis-seconds=600",
        cases={"image": IMAGE | {"max_tokens": 16}},
        engine="ipex-llm",
        python=interpreter("ipex-llm"),
        declare=declare,
    )
    assert_passes(outcome, "sym_int4")
    assert_fails_on_images(outcome, "faulty")
    assert [finding["stage"] for finding in outcome.results["findings"]] == ["encoder"]


@pytest.mark.slow
def test_ipex_llm_contract():
    declare = ["int8", "keep=vision"]
    check_engine("ipex-llm", SMOLVLM, declare=declare, python=interpreter("ipex-llm"))
