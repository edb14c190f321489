"""The weights that a target hands over are held to the model's."""

import numpy as np
import pytest
import torch

from mm_conformance.engines import Setup
from mm_conformance.protocol.precision import parse_precision
from mm_conformance.reference.formats import modelopt
from mm_conformance.reference.formats.layers import Checkpoint, plain_weights
from mm_conformance.reference.handed_weights import check_weights
from mm_conformance.reference.rounding import Rounding
from mm_conformance.reference.transformers import TransformersReference
from mm_conformance.reference.weights import held
from testbed.families import catalogue
from testbed.quantised.checkpoints import as_its_library_reads

pytestmark = pytest.mark.real
INT4 = Rounding(4, group=32)
UP, DOWN, V, OUT = (
    f"model.layers.1.{n}_proj.weight" for n in ("mlp.up", "mlp.down", "self_attn.v", "self_attn.o")
)


@pytest.fixture(scope="module")
def model(sources):
    return TransformersReference(Setup(str(sources["awq"]))).model


def worst(model, weights, folder, word="int4"):
    np.savez(
        folder / "weights.npz", **{name: each.float().numpy() for name, each in weights.items()}
    )
    found = check_weights(model, str(folder / "weights.npz"), parse_precision("float32", [word]))
    return max(found.deviations, key=lambda each: each.share)


@pytest.mark.parametrize("name", ["gptq-reordered", "bnb-nf4", "ct-mxfp4-weights", "gguf-q4_k_m"])
def test_real_quantisers_are_far_within_the_limits(model, stored, tmp_path, name):
    assert worst(model, as_its_library_reads(stored[name]), tmp_path).share < 0.6


@pytest.mark.parametrize(
    ("place", "factor"),
    [
        (np.s_[:], 7 / 8),
        (np.s_[:], 9 / 8),
        (np.s_[:, -32:], 7 / 8),
        (np.s_[64:96], 7 / 8),
        (np.s_[-1], 0),
    ],
)
def test_a_wrong_scale_in_any_band_or_a_lost_row_is_named(model, tmp_path, place, factor):
    weights = {name: INT4(model.get_parameter(name).data) for name in (UP, DOWN, V, OUT)}
    weights[UP][place] *= factor
    found = worst(model, weights, tmp_path)
    assert (found.module, found.share > 1) == (UP.removesuffix(".weight"), True)


@pytest.mark.parametrize("scale", [1, 7 / 8])
def test_factors_that_awq_moves_between_two_weights_are_no_fault_and_hide_none(
    model, tmp_path, scale
):
    torch.manual_seed(0)
    weights = {name: model.get_parameter(name).data for name in (UP, DOWN, V, OUT)}
    inner, values = (1.3 * (0.3 * torch.randn(len(weights[name]))).exp() for name in (UP, V))
    shared = values.view(3, 1, 64).expand(-1, 3, -1).flatten()
    factors = {UP: 1 / inner[:, None], DOWN: inner, V: scale / values[:, None], OUT: shared}
    weights = {name: INT4(weights[name] * factors[name]) for name in weights}
    assert (worst(model, weights, tmp_path).share > 1) == (scale != 1)


def test_llama_4s_stacks_are_taken_as_transformers_has_them(tmp_path):
    model = TransformersReference(Setup(str(catalogue.build("llama4", tmp_path)))).model
    stacks = {n: Rounding(8)(w.mT).mT for n, w in model.named_parameters() if "experts." in n}
    assert worst(model, stacks, tmp_path, "int8").share < 0.5


def test_modelopts_scale_for_each_row_is_not_taken_for_one_for_each_block():
    """At this width there are as many blocks as rows."""
    numbers, scales = torch.ones(256, 16384).to(torch.float8_e4m3fn), torch.arange(256.0)
    tensors = {"a.weight": held(numbers, "a"), "a.weight_scale": held(scales, "s")}
    stored = modelopt.format_of({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"})
    assert torch.equal(
        plain_weights(Checkpoint(tensors, None), stored)["a.weight"].read()[:, -1], scales
    )
