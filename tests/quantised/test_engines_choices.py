"""What an engine rounds by its own choice is read from it, and the twin does likewise."""

import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from mm_conformance.engines import EngineInfo, Setup
from mm_conformance.judge.subject import Subject
from mm_conformance.protocol.precision import Precision, parse_precision
from mm_conformance.reference.transformers import TransformersReference
from mm_conformance.reference.twin import build_twin
from mm_conformance.settings.config import Config
from mm_conformance.settings.policy import Policy
from mm_conformance.settings.target import Target
from mm_conformance.worker import host, roundings
from testbed import miniatures
from testbed.components import interpreter

UP = "model.layers.0.mlp.up_proj"
REQUANTISE = """
import sys
from safetensors.torch import load_file, save_file
from vllm.model_executor.layers.quantization.utils.fp8_utils import requant_weight_ue8m0_inplace
source, name, out = sys.argv[1:]
tensors = load_file(source)
weight, scales = tensors[name + ".weight"], tensors[name + ".weight_scale"].float()
requant_weight_ue8m0_inplace(weight, scales)
save_file({"weight": weight, "scales": scales}, out)
"""


def model_with(**attributes):
    model = torch.nn.Sequential(torch.nn.Identity())
    vars(model[0]).update(attributes)
    return model


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({"kv_cache_dtype": "auto"}, []),
        ({"kv_cache_dtype": "fp8_ds_mla"}, ["fp8-kv"]),
        ({"weight_block_size": [128, 128], "weight_scale_inv": torch.tensor([0.25, 0.3])}, []),
        ({"weight_block_size": None, "weight_scale": torch.tensor(1.0)}, []),
        (
            {"weight_block_size": [128, 128], "w13_weight_scale_inv": torch.ones(2).int()},
            ["e8m0-scales"],
        ),
    ],
)
def test_only_what_the_model_does_is_reported(attributes, words):
    assert roundings.roundings_of(model_with(**attributes), "bfloat16") == words


@pytest.mark.parametrize(
    ("device", "dtype", "is_allowed", "splits"),
    [
        ("cuda:0", "bfloat16", True, True),
        ("cuda:0", "bfloat16", False, False),
        ("cuda:0", "float32", True, False),
        ("cpu", "bfloat16", True, False),
    ],
)
def test_split_sums_widen_the_twin_only_where_cublas_may_make_them(
    monkeypatch, device, dtype, is_allowed, splits
):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    flags = SimpleNamespace(allow_bf16_reduced_precision_reduction=is_allowed)
    monkeypatch.setattr(torch.backends.cuda, "matmul", flags)
    info = host._with_split_sums(EngineInfo(device, dtype))
    subject = Subject(Config(), Policy(), Target("t", dtype=dtype), info, None)
    assert subject.precision == Precision(dtype, split_sums=splits)


@pytest.mark.real
@pytest.mark.slow
def test_the_twin_rounds_block_fp8_again_as_vllm_does(stored, tmp_path):
    source, out = stored["ct-fp8-block"], tmp_path / "again.safetensors"
    command = [interpreter("vllm"), "-c", REQUANTISE, source / "model.safetensors", UP, out]
    subprocess.run(command, check=True, capture_output=True)
    again = load_file(out)
    found = model_with(weight_block_size=[128, 128], weight_scale=again["scales"])
    assert roundings.roundings_of(found, "float32") == ["e8m0-scales"]
    scales = again["scales"].repeat_interleave(128, 0).repeat_interleave(128, 1)
    theirs = again["weight"].float() * scales[:, : again["weight"].shape[1]]
    model = TransformersReference(Setup(str(source))).model
    ours = build_twin(model, Precision(e8m0_scales=True)).get_submodule(UP).weight.read()
    assert (ours - theirs).norm() < 0.01 * (
        model.get_parameter(f"{UP}.weight").read() - theirs
    ).norm()


@pytest.mark.real
@pytest.mark.parametrize("bits", range(2, 9))
def test_a_declared_embedding_is_rounded_to_its_width_with_its_tied_head(sources, bits):
    model = TransformersReference(Setup(str(sources["awq"]))).model
    spared, twin = (
        build_twin(model, parse_precision("float32", [f"int{bits}", "group=64", *more]))
        for more in ([], ["embedding"])
    )
    ids = torch.arange(500, 510)
    exact, rounded = model.get_input_embeddings()(ids), twin.get_input_embeddings()(ids)
    assert torch.equal(spared.get_input_embeddings()(ids), exact)
    assert len(rounded[0, :64].unique()) < 2**bits
    assert not torch.equal(rounded, exact)
    assert torch.equal(twin.lm_head.weight.read(slice(500, 510)), rounded)


@pytest.mark.real
@pytest.mark.parametrize(
    ("handed", "factors"),
    [
        ({"model.embed_tokens": 2}, (2, 2)),
        ({"lm_head": 3}, (1, 3)),
        ({"model.embed_tokens.weight": 2, "lm_head.weight": 3}, (2, 3)),
    ],
)
def test_a_tied_head_is_handed_over_as_the_manual_says(tmp_path, handed, factors):
    source = miniatures.text_model(tmp_path / "model", "llama", tie_word_embeddings=True)
    model = TransformersReference(Setup(str(source))).model
    table = model.get_input_embeddings().weight.detach()
    np.savez(tmp_path / "weights.npz", **{name: table.numpy() * n for name, n in handed.items()})
    twin = build_twin(model, Precision("float32"), str(tmp_path / "weights.npz"))
    assert torch.equal(twin.get_input_embeddings()(torch.arange(9)), table[:9] * factors[0])
    assert torch.equal(twin.lm_head.weight.read(slice(0, 9)), table[:9] * factors[1])
