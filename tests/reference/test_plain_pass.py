"""No shortcut may move the reference from one plain forward pass by more than float32 noise."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from mm_conformance.engines import Message, Query, Setup
from mm_conformance.families.loading import forget_positions, load_model, moved
from mm_conformance.judge.noise import FIXED_FLOOR
from mm_conformance.media.decode import decode
from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.reference import Job
from mm_conformance.reference import forward, products
from mm_conformance.reference.transformers import TransformersReference
from testbed import miniatures
from testbed.components import ROOT, SMOLVLM, WHISPER

TOKENS = tuple(range(300, 312))
IDS = np.zeros((len(TOKENS) + 1, 1), np.int64)


def query(prompt, *files):
    media = tuple(decode((ROOT / "cases/assets" / name).read_bytes(), None) for name in files)
    return Query((Message("user", (*range(len(media)), prompt)),), media)


def plain_logprobs(model, prompter, asked, ids):
    inputs = moved(prompter.encode([asked]), "cpu", model.dtype)
    key = forward.prompt_key(inputs)
    inputs[key] = torch.cat([inputs[key], torch.tensor([TOKENS])], dim=1)
    inputs.pop("attention_mask", None)
    for name in [name for name in inputs if name.endswith("token_type_ids")]:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(TOKENS)))
    forget_positions(model)
    logits = model(**inputs).logits[0, -len(IDS) :]
    return logits.float().log_softmax(-1).gather(1, torch.tensor(ids)).numpy()


def assert_plain(reference, *queries, **job):
    for asked in queries:
        scored = reference.score(Job(asked, TOKENS, **job), IDS)
        plain = plain_logprobs(reference.model, reference.prompter, asked, scored.ids)
        assert (scored.logprobs - plain).std(axis=1).max() < FIXED_FLOOR / 2


@pytest.mark.real
@pytest.mark.parametrize("build", [miniatures.llava_next, miniatures.qwen2_vl])
def test_remembered_media_and_shared_prefixes(tmp_path, monkeypatch, build):
    build(tmp_path)
    reference = TransformersReference(Setup(str(tmp_path)))
    monkeypatch.setattr(reference, "_shortest_prefix", 4)
    first = query("What is it?", "pair-cat.jpg")
    other_prompt = query("Say more about it.", "pair-cat.jpg")
    other_picture = query("What is it?", "pair-rocket.jpg")
    assert_plain(reference, first, other_prompt, other_picture, first, query("No picture."))

    encodings = []
    tower = next(m for n, m in reference.model.named_modules() if n.endswith(("tower", "visual")))
    tower.register_forward_hook(lambda *_: encodings.append(1))
    for asked in (other_picture, other_prompt, query("A new one.", "coffee.jpg")):
        reference.score(Job(asked, TOKENS), IDS)
    assert len(encodings) == 1


@pytest.mark.real
def test_texts_that_begin_alike_share_their_prefix(tmp_path, monkeypatch):
    reference, prefixes = TransformersReference(Setup(str(miniatures.llama(tmp_path)))), []

    def noting(model, start, compute=forward.prefix_cache):
        prefixes.append(start["input_ids"].shape[1])
        return compute(model, start)

    monkeypatch.setattr(forward, "prefix_cache", noting)
    texts = (query("and so " * count + "Why?") for count in (45, 48, 60))
    assert_plain(reference, *texts, shares_prefix=True)
    assert prefixes == [96, 128]


@pytest.mark.real
def test_smolvlm_tile_by_tile():
    reference = TransformersReference(Setup(SMOLVLM))
    assert_plain(reference, query("Describe both.", "coffee.jpg", "rocket.jpg"))


@pytest.mark.real
def test_whisper():
    assert_plain(TransformersReference(Setup(WHISPER)), query("", "weather-16k.wav"))


@pytest.mark.real
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_twin_is_as_far_off_as_a_model_really_loaded_in_its_dtype(tmp_path, dtype):
    miniatures.llava(tmp_path)
    setup = Setup(str(tmp_path))
    reference, asked = TransformersReference(setup), query("What is it?", "coffee.jpg")
    exact = reference.score(Job(asked, TOKENS), IDS)
    twin = reference.score(Job(asked, TOKENS, Precision(dtype)), exact.ids)
    model = load_model(replace(setup, precision=Precision(dtype)), reference.prompter)
    real = plain_logprobs(model, reference.prompter, asked, exact.ids)
    floor = (twin.logprobs[:, : exact.ids.shape[1]] - exact.logprobs).std()
    assert 0.7 < (real - exact.logprobs).std() / floor < 1.4
    assert np.array_equal(reference.score(Job(asked, TOKENS), IDS).logprobs, exact.logprobs)


@pytest.mark.parametrize(
    "features", [{}, {"avx2": True}, {"avx2": True, "avx512_f": True, "avx512_bf16": True}]
)
def test_every_kernel_computes_the_same(monkeypatch, features):
    monkeypatch.setattr(products, "_features", lambda: features)
    monkeypatch.setattr(products, "_has_onednn", products._has_onednn.__wrapped__)
    torch.manual_seed(0)
    inputs, weight, bias = (torch.randn(s).bfloat16() for s in [(2, 40, 64), (48, 64), (48,)])
    exact = torch.nn.functional.linear(inputs.double(), weight.double(), bias.double())
    wide = products.linear(inputs.float(), weight.float(), bias.float())
    torch.testing.assert_close(wide, exact.float())
    torch.testing.assert_close(products.linear(inputs, weight.float(), bias), exact.bfloat16())

    heads = [torch.randn(2, 600, 3, 16).transpose(1, 2) for _ in range(3)]
    mask = torch.rand(600, 600) > 0.5
    for named in ({}, {"scale": 0.1}, {"is_causal": True}, {"attn_mask": mask}):
        expected = torch.nn.functional.scaled_dot_product_attention(*heads, **named)
        torch.testing.assert_close(products.attention(*heads, **named), expected)
