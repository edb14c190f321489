"""Experts as the quantisers store them: one by one, or in Llama 4's transposed stacks."""

import numpy as np
import pytest
import torch

from mm_conformance.engines import Setup
from mm_conformance.protocol.reference import Job
from mm_conformance.reference.transformers import TransformersReference
from testbed.families import catalogue
from testbed.quantised import checkpoints
from testbed.quantised.writers import OF_EXPERTS
from tests.reference.test_plain_pass import IDS, TOKENS, query

pytestmark = pytest.mark.real
JOB = Job(query("Hello."), TOKENS)


@pytest.fixture(
    scope="module",
    params=["llama4", "qwen3_vl_moe", pytest.param("gemma4", marks=pytest.mark.slow)],
)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    source = checkpoints.with_experts(request.param, folder / "source")
    checkpoints.write(source, folder, OF_EXPERTS)
    return source, folder


@pytest.mark.parametrize("name", OF_EXPERTS)
def test_each_stack_is_the_originals_but_for_rounding(family, name):
    source, folder = family
    ours, theirs = (
        TransformersReference(Setup(str(each), most_bytes=1)).model
        for each in (folder / name / "stored", source)
    )
    stacks = [n for n, weight in theirs.named_parameters() if "experts" in n and weight.dim() == 3]
    assert len(stacks) >= 2
    for stack in stacks:
        weight, original = ours.get_parameter(stack), theirs.get_parameter(stack).read()
        error = (weight.read() - original).norm() / original.norm()
        assert 0.01 < error < (0.12 if "fp4" in name else 0.04)
        assert weight.recipe.scheme.inputs.bits == (4 if "fp4" in name else 8)
        assert torch.equal(weight.read(slice(1, 2)), weight.read()[1:2])


def test_llama_4_streams_one_expert_at_a_time(tmp_path, monkeypatch):
    source = str(catalogue.build("llama4", tmp_path))
    whole, streamed = (TransformersReference(Setup(source, most_bytes=n)) for n in (None, 1))
    shapes, fromfile = [], np.fromfile
    monkeypatch.setattr(np, "fromfile", lambda *a, **k: shapes.append(a[2]) or fromfile(*a, **k))
    stack = next(w for n, w in whole.model.named_parameters() if n.endswith("experts.gate_up_proj"))
    assert np.abs(streamed.score(JOB, IDS).logprobs - whole.score(JOB, IDS).logprobs).max() < 1e-4
    assert 2 * stack[0].numel() in shapes
    assert 2 * stack.numel() not in shapes
