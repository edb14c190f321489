"""Experts as the quantisers store them: one by one, or in Llama 4's transposed stacks."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from mm_conformance.engines import Setup
from mm_conformance.protocol.modules import Traced, TraceScope
from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.reference import Job
from mm_conformance.reference.transformers import TransformersReference
from mm_conformance.reference.weights import Weight
from mm_conformance.worker.tracing import tracing
from testbed.families import catalogue
from testbed.quantised import checkpoints
from testbed.quantised.engine import FourBitEngine
from testbed.quantised.writers import OF_EXPERTS
from tests.reference.test_plain_pass import IDS, TOKENS, query

pytestmark = pytest.mark.real
JOB = Job(query("Hello."), TOKENS)


@pytest.fixture(
    scope="module",
    params=[
        "llama4",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("qwen3_vl_moe", "gemma4")),
    ],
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


def test_experts_with_4_bit_activations_are_judged_by_what_they_add(family, tmp_path):
    source, folder = family
    stored = Setup(str(folder / "experts-modelopt-nvfp4/stored"))
    reference, precision = TransformersReference(stored), Precision("bfloat16")

    def worst(**options):
        engine = FourBitEngine(Setup(str(source), precision=precision, options=options))
        for name, weight in engine.model.named_parameters():
            exact = reference.model.get_parameter(name)
            weight.data.copy_(exact.read() if isinstance(exact, Weight) else exact)
        asked = replace(query("Explain how a bicycle works. " * 6), max_tokens=4)
        with tracing(
            engine.model, trace := tmp_path / str(len(options)), TraceScope(linears="all")
        ):
            (answer,) = engine.generate([asked])
        job = Job(asked, answer.tokens, routing=answer.routing)
        twin = replace(job, precision=precision.on(reference.facts.storage))
        found = reference.check_layers(Traced(str(trace), answer, job, twin, 0))
        assert not found.gap
        return max(each.share for each in found.deviations)

    assert worst() < 0.8
    if "gemma4" in str(source):
        # It normalises what its attention and its experts give, so their scale changes no layer's
        # output. Only the linear modules themselves can show the fault.
        assert worst(scaled="self_attn") > 1
    else:
        assert worst(scaled="self_attn", opaque=True) > 1
        assert worst(scaled="experts$") > 1
