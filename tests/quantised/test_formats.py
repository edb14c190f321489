"""The reference reads each format as that format's own library does."""

from functools import partial

import numpy as np
import pytest
import torch

from mm_conformance.engines import Prompter, Setup, SetupError
from mm_conformance.families.loading import load_model
from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.reference import Job
from mm_conformance.reference.transformers import TransformersReference
from mm_conformance.reference.weights import Weight
from testbed import miniatures
from testbed.quantised.checkpoints import NAMES, as_its_library_reads, changed, write
from tests.quantised.conftest import WEEKLY
from tests.reference.test_plain_pass import IDS, TOKENS, plain_logprobs, query

pytestmark = pytest.mark.real
QUERY = query("Why do leaves change colour in autumn?")


def weights_of(folder):
    return dict(TransformersReference(Setup(str(folder), most_bytes=1)).model.named_parameters())


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in WEEKLY)) for name in NAMES]
)
def test_every_weight_and_any_rows_of_it(stored, sources, name):
    if name in WEEKLY:
        write(sources[name], stored[name].parent.parent, [name])
    ours, theirs = weights_of(stored[name]), as_its_library_reads(stored[name])
    assert len(theirs) >= 4
    for layer, weight in theirs.items():
        whole = ours[layer].read()
        # Some libraries round to 16 bits, and AutoRound divides where we multiply by the inverse.
        last_bit = 2.0**-22 if name == "auto-round-nvfp4" else 0
        assert torch.allclose(whole.to(weight.dtype), weight, rtol=last_bit, atol=0), layer
        for rows in (slice(1, 2), slice(3, 139), slice(len(whole) - 1, None)):
            assert torch.equal(ours[layer].read(rows), whole[rows])


@pytest.mark.parametrize("name", ["ct-fp8-static-kv", "gptq-reordered", "mxfp4"])
def test_streamed_and_resident_scores_agree(stored, name):
    sides = [TransformersReference(Setup(str(stored[name]), most_bytes=n)) for n in (1, None)]
    for precision in (Precision(), Precision("bfloat16").on(sides[0].facts.storage)):
        one, other = (side.score(Job(QUERY, TOKENS, precision), IDS) for side in sides)
        assert np.abs(one.logprobs - other.logprobs).max() < 1e-4


@pytest.mark.parametrize("name", ["ct-fp8", "ct-fp8-static-kv", "ct-int8", "ct-nvfp4", "bnb-int8"])
def test_the_twin_is_as_far_off_as_the_formats_own_library(stored, name):
    setup = Setup(str(stored[name]), precision=Precision("bfloat16"))
    reference = TransformersReference(Setup(setup.model))
    exact = reference.score(Job(QUERY, TOKENS), IDS)

    def floor(precision):
        twin = reference.score(Job(QUERY, TOKENS, precision), exact.ids)
        return (twin.logprobs[:, : exact.ids.shape[1]] - exact.logprobs).std(axis=1).mean()

    model = load_model(setup, Prompter(setup))
    real = plain_logprobs(model, reference.prompter, QUERY, exact.ids)
    error = (real - exact.logprobs).std(axis=1).mean()
    assert 0.7 < error / floor(setup.precision.on(reference.facts.storage)) < 1.4
    assert error / floor(setup.precision) > 1.4


@pytest.mark.parametrize(
    ("name", "attention"), [("ct-fp8-static-kv", "sdpa"), ("modelopt-fp8-kv", "eager")]
)
def test_the_twin_keeps_the_kv_cache_at_the_checkpoints_scales(stored, tmp_path, name, attention):
    def clipping(tensors):
        return tensors | {n: t / 20 for n, t in tensors.items() if n.endswith("v_scale")}

    def floor(folder):
        options = {"attn_implementation": attention}
        reference = TransformersReference(Setup(str(folder), options=options))
        assert reference.facts.storage.fp8_kv
        exact = reference.score(Job(QUERY, TOKENS), IDS)
        twin = reference.score(Job(QUERY, TOKENS, Precision(fp8_kv=True)), exact.ids)
        return (twin.logprobs[:, : exact.ids.shape[1]] - exact.logprobs).std()

    assert 0 < 3 * floor(stored[name]) < floor(changed(stored[name], tmp_path, clipping))


def test_fp8_whose_last_block_is_short(stored, tmp_path):
    """576 is no multiple of 128. llm-compressor writes the same blocks under another name."""
    folder = changed(
        stored["ct-fp8-block"],
        tmp_path,
        lambda tensors: {n + "_inv" * n.endswith("_scale"): t for n, t in tensors.items()},
        lambda config: config.update(
            quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]}
        ),
    )
    ours = weights_of(folder)
    for layer, weight in as_its_library_reads(stored["ct-fp8-block"]).items():
        assert torch.equal(ours[layer].read(), weight)


def test_columns_that_activation_ordering_has_spread(stored, tmp_path):
    """Published checkpoints have this, though the library no longer writes or reads it."""
    from compressed_tensors.compressors.pack_quantized.helpers import (
        pack_to_int32,
        unpack_from_int32,
    )

    name = "model.layers.0.mlp.up_proj.weight"
    order = torch.randperm(576, generator=torch.Generator().manual_seed(0))

    def spread(tensors):
        levels = unpack_from_int32(tensors[f"{name}_packed"], 4, tensors[f"{name}_shape"])
        packed = pack_to_int32(levels[:, order], 4)
        return tensors | {f"{name}_packed": packed, f"{name}_g_idx": (order // 64).int()}

    def ordered(config):
        for group in config["quantization_config"]["config_groups"].values():
            group["weights"]["actorder"] = "group"

    ours = weights_of(changed(stored["ct-int4"], tmp_path, spread, ordered))[name]
    assert torch.equal(ours.read(), as_its_library_reads(stored["ct-int4"])[name][:, order])


def test_gptq_as_autogptq_wrote_it_with_zero_biases_and_no_order(stored, tmp_path):
    """Its groups of 128 are SmolLM2's groups of 64 in pairs, so the last is short."""

    def published(tensors, keeps_order):
        for layer in [name.removesuffix(".g_idx") for name in tensors if name.endswith(".g_idx")]:
            tensors[f"{layer}.bias"] = torch.zeros(tensors[f"{layer}.scales"].shape[1])
            for name in (f"{layer}.scales", f"{layer}.qzeros"):
                tensors[name] = tensors[name][::2]
            order = tensors.pop(f"{layer}.g_idx") // 2
            tensors |= {f"{layer}.g_idx": order} if keeps_order else {}
        return tensors

    def in_128(config):
        config["quantization_config"]["group_size"] = 128

    one, other = (
        weights_of(
            changed(stored["gptq"], tmp_path / str(k), partial(published, keeps_order=k), in_128)
        )
        for k in (True, False)
    )
    assert all(torch.equal(one[name].read(), other[name].read()) for name in one)


def test_groups_that_name_layers_as_they_were_in_memory(stored, tmp_path):
    def mixed(target, config):
        groups = config["quantization_config"]["config_groups"]
        (whole,) = groups.values()
        groups["mlp"] = whole | {"targets": [target], "input_activations": None}

    target = "re:model.language_model.layers.*mlp.*"
    ours = weights_of(changed(stored["ct-int8"], tmp_path, config=partial(mixed, target)))
    rounded = {name for name, w in ours.items() if w.recipe.scheme and w.recipe.scheme.inputs}
    assert rounded == {name for name in ours if "self_attn" in name}
    with pytest.raises(SetupError, match="has no quantised layer"):
        weights_of(changed(stored["ct-int8"], tmp_path, config=partial(mixed, "re:.*ffn.*")))


def test_experts_that_are_stored_one_by_one_and_fused_as_they_load(tmp_path):
    source = miniatures.llava_with_experts(tmp_path / "source", experts=4, active=4)

    def quantised(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            scale = 2.0 ** -(10 + len(name) % 3)
            tensors[name] = (tensors[name] / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = torch.tensor(scale)
        return tensors

    def plain(tensors):
        scales = {n.removesuffix("_scale"): tensors.pop(n) for n in list(tensors) if "_scale" in n}
        return tensors | {name: tensors[name].float() * scale for name, scale in scales.items()}

    settings = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
    folder = changed(source, tmp_path / "fp8", quantised, lambda config: config.update(settings))
    same = changed(source, tmp_path / "plain", lambda tensors: plain(quantised(tensors)))
    ours, theirs = (TransformersReference(Setup(str(each))) for each in (folder, same))
    assert any(isinstance(weight, Weight) for weight in ours.model.parameters())
    exact = theirs.score(Job(QUERY, TOKENS), IDS).logprobs
    assert np.abs(ours.score(Job(QUERY, TOKENS), IDS).logprobs - exact).max() < 1e-4
    twin = ours.score(Job(QUERY, TOKENS, Precision().on(ours.facts.storage)), IDS)
    assert 1e-3 < np.abs(twin.logprobs - exact).mean() < 0.3
