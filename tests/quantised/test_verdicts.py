"""A quantised checkpoint as --model, and FP8 that an engine makes as it loads."""

import pytest

from mm_conformance.engines import Setup
from mm_conformance.protocol.precision import parse_precision
from mm_conformance.protocol.reference import Job
from mm_conformance.reference.transformers import TransformersReference
from testbed import miniatures
from testbed.components import SMOLLM2, downloaded, vllm_flags
from testbed.quantised import checkpoints
from tests.engines.running import assert_passes, ladder, statuses_of
from tests.real.running import assert_conforms, run
from tests.reference.test_plain_pass import IDS, TOKENS, query

pytestmark = pytest.mark.real
CASES = {str(n): {"prompt": text, "max_tokens": 16} for n, text in enumerate(checkpoints.QUESTIONS)}


@pytest.mark.slow
def test_on_smollm2_in_int4_a_wrong_scale_no_longer_hides(tmp_path):
    source = downloaded(SMOLLM2)
    checkpoints.write(source, tmp_path, ["ct-int4"])
    stored = tmp_path / "ct-int4/stored"

    def mis_scaled(tensors):
        return tensors | {n: t * 7 / 8 for n, t in tensors.items() if n.endswith("weight_scale")}

    faulty = checkpoints.changed(stored, tmp_path / "faulty", mis_scaled)
    targets = {"healthy": {}, "faulty": {"model": faulty}}
    outcome = ladder(tmp_path, stored, targets, cases=CASES, dtype="bfloat16")
    assert_passes(outcome, "healthy")
    assert list(statuses_of(outcome, "faulty").values()).count("fail") >= 7
    assert any("stored as compressed-tensors int4" in note for note in outcome.results["notes"])


def test_real_vllm_with_int8_activations(stored, tmp_path):
    cases = checkpoints.write_cases(tmp_path / "cases", 16)
    flags = f"--model={stored['ct-int8']}", "--engine-option=max_model_len=256", *vllm_flags()
    assert_conforms(run(tmp_path / "out", cases, *flags), 8)


def test_fp8_that_the_engine_makes_passes_only_if_it_is_declared(stored, sources, tmp_path):
    targets = {"declared": {"declare": ["fp8", "fp8-activations"]}, "undeclared": {}}
    common = {"model": stored["ct-fp8"], "dtype": "bfloat16"}
    targets = {name: own | common for name, own in targets.items()}
    outcome = ladder(tmp_path, sources["ct-fp8"], targets, cases=CASES)
    assert_passes(outcome, "declared")
    assert list(statuses_of(outcome, "undeclared").values()).count("fail") >= 7


@pytest.mark.parametrize("build", [miniatures.llava_with_experts, miniatures.gpt_oss])
@pytest.mark.parametrize("word", ["int8", "fp8", "fp8-activations"])
def test_what_is_declared_goes_for_experts_too(tmp_path, build, word):
    reference = TransformersReference(Setup(str(build(tmp_path))))

    def logprobs(*declared):
        precision = parse_precision("float32", declared)
        return reference.score(Job(query("Hello."), TOKENS, precision), IDS).logprobs[:, 0]

    assert abs(logprobs(word, "keep=attn", "keep=experts") - logprobs()).max() < 1e-4
    assert abs(logprobs(word, "keep=attn") - logprobs()).max() > 1e-3
