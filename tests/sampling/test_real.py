"""Each parameter on real samplers. tests/serving/test_real.py tries them on vLLM's server."""

import json

import pytest

from benchmarks.sampling.runs import MENDED_SPECULATION
from benchmarks.vllm_on_cpu import NGRAM
from testbed import miniatures
from testbed.components import SMOLLM2, vllm_flags
from tests.real.running import assert_conforms, only, run
from tests.sampling.cases import each_parameter

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return miniatures.smollm2_cut(tmp_path_factory.mktemp("model"))


def speculating(*plantings):
    """Return the flags for vLLM with n-gram speculation, and with these faults planted in it."""
    plant = {name: [] for name in (MENDED_SPECULATION, *plantings)}
    return [
        *vllm_flags(),
        "--engine=benchmarks.verdict.planted_vllm:PlantedVllm",
        f"--engine-option=speculative_config={json.dumps(NGRAM)}",
        f"--engine-option=plant={json.dumps(plant)}",
    ]


def assert_passes_all_but(outcome, *skipped):
    assert outcome.code == 0, outcome.output
    others = {case: status for case, status in outcome.statuses.items() if status != "pass"}
    assert others == dict.fromkeys(skipped, "skip")
    assert "no answer" not in outcome.output, outcome.output


def test_transformers_passes_what_it_can_take(model, tmp_path):
    flags = f"--model={model}", "--dtype=float32"
    outcome = run(tmp_path / "out", *each_parameter(tmp_path), *flags)
    assert_passes_all_but(outcome, "frequency", "json")


@pytest.mark.slow
def test_vllm_with_speculation_does_too(model, tmp_path):
    outcome = run(tmp_path / "out", *each_parameter(tmp_path), f"--model={model}", *speculating())
    assert_passes_all_but(outcome, "logit_bias", "min_p")
    assert outcome.results["samplers"][0]["accepted"] > 0


@pytest.mark.slow
def test_the_whole_suite_passes_on_vllm(tmp_path):
    outcome = run(
        tmp_path, "@sampling", "--exclude=*/picture*", f"--model={SMOLLM2}", *vllm_flags()
    )
    assert_conforms(outcome)
    assert outcome.results["samplers"][0]["visible"] <= 12


@pytest.mark.slow
def test_speculation_that_ignores_the_temperature_is_named(tmp_path):
    flags = f"--model={SMOLLM2}", *speculating("sampler.speculation_ignores_temperature")
    outcome = run(tmp_path, "@sampling", *only("sampling/drafts"), *flags)
    assert (outcome.code, outcome.cases["sampling/drafts"]["stage"]) == (1, "sampler")
    assert "has a draft, the temperature is ignored" in outcome.results["where"]
