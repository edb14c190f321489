"""RoPE whose frequencies depend on the sequence's length, on which engines differ."""

from types import SimpleNamespace

import pytest

from mm_conformance.families.loading import forget_positions
from mm_conformance.settings.target import Target
from testbed import miniatures
from testbed.components import VLLM_IN_ONE_PROCESS, VLLM_VARIABLES, interpreter
from tests.families.cases import reasons, statuses

pytestmark = pytest.mark.real


def asking(words):
    """The prompt has about 30 tokens more than its words."""
    return {"prompt": "and " * words, "max_tokens": 20, "ignore_eos": True}


CASES = {
    "a-past": asking(80),
    "before": asking(2),
    "crossing": asking(24),
    "past-by-less": asking(50),
    "together": {"requests": [asking(2), asking(24), asking(80)]},
}


@pytest.mark.parametrize(
    ("family", "kind"), [("phi3", "longrope"), ("llama", "longrope"), ("llama", "dynamic")]
)
def test_transformers_passes_against_itself(judge, tmp_path, family, kind):
    model = miniatures.with_scaled_rope(tmp_path / "model", family, kind)
    results = judge(model, CASES, Target("exact", dtype="float32"), Target("rounded"))
    assert results.verdict == "pass", reasons(results)


def test_wrong_long_factors_fail_just_the_answers_that_reach_them(judge, tmp_path):
    model = miniatures.with_scaled_rope(tmp_path / "model", "phi3", "longrope")
    change = {"rope_parameters.long_factor": [2.0] * 32}
    faulty = miniatures.with_fault(model, tmp_path / "faulty", config=change)
    results = judge(model, CASES, Target("faulty", dtype="float32", model=str(faulty)))
    assert statuses(results, "faulty") == dict.fromkeys(CASES, "fail") | {"before": "pass"}
    crossing = next(case for case in results.cases if case.id == "crossing")
    assert 0 < crossing.divergence.step < 19


def test_vllm_passes_with_the_long_factors_from_its_first_token(judge, tmp_path):
    model = miniatures.with_scaled_rope(tmp_path / "model", "phi3", "longrope")
    options = {"enforce_eager": True, "distributed_executor_backend": "uni"}
    env = VLLM_VARIABLES | VLLM_IN_ONE_PROCESS
    vllm = Target("vllm", "vllm", None, "float32", None, interpreter("vllm"), options, env)
    results = judge(model, CASES, vllm)
    assert results.verdict == "pass", reasons(results)


def test_a_compiled_model_needs_no_torch_modules_to_be_reset():
    model = SimpleNamespace(rope_deltas=3)
    forget_positions(model)
    assert model.rope_deltas is None
