"""A streamed reference computes what a resident one does, and reads each weight once a sweep."""

import itertools
import json
import re
import shutil

import numpy as np
import pytest
import torch

from mm_conformance.engines import Setup, SetupError
from mm_conformance.judge.noise import FIXED_FLOOR
from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.reference import Job, TooLongError
from mm_conformance.reference import loading, products
from mm_conformance.reference.transformers import TransformersReference
from mm_conformance.reference.weights import Weight, held
from testbed import miniatures
from testbed.components import SMOLVLM, WHISPER
from tests.real.running import run
from tests.reference.test_plain_pass import IDS, TOKENS, query

pytestmark = pytest.mark.real

PRECISIONS = [Precision(), Precision("bfloat16"), Precision("float16", weight_bits=8)]


@pytest.fixture(autouse=True)
def room_for_all_passes(monkeypatch):
    monkeypatch.setattr(loading, "_LEAST_SWEEP_BYTES", 4e9)


def streamed(model):
    reference = TransformersReference(Setup(str(model), most_bytes=1))
    assert all(isinstance(weight, Weight) for weight in reference.model.parameters())
    return reference


def assert_same(one, other):
    assert one.prompt_ids == other.prompt_ids
    assert np.abs(one.logprobs[:, :65] - other.logprobs[:, :65]).max() < FIXED_FLOOR / 2


@pytest.mark.parametrize(
    ("build", "file", "precisions"),
    [
        (lambda _: SMOLVLM, "coffee.jpg", PRECISIONS[:2]),
        (lambda _: WHISPER, "weather-16k.wav", PRECISIONS),
        (miniatures.llava_with_experts, "coffee.jpg", PRECISIONS),
        (miniatures.qwen2_vl, "ball.mp4", PRECISIONS),
    ],
    ids=["SmolVLM", "Whisper", "experts", "Qwen2-VL"],
)
def test_streamed_and_resident_scores_agree(tmp_path, build, file, precisions):
    model = str(build(tmp_path))
    queries = [query("What is it?", file), query("Say more about it, please.", file)]
    queries += [] if model == WHISPER else [query("No picture.")]
    jobs = [Job(asked, TOKENS, precision) for asked in queries for precision in precisions]
    together = [scored_at(IDS) for scored_at in streamed(model).score_all(jobs)]
    resident = TransformersReference(Setup(model))
    for job, scored in zip(jobs, together, strict=True):
        assert_same(scored, resident.score(job, IDS))


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return miniatures.llava_with_experts(tmp_path_factory.mktemp("experts"))


def test_neighbours_share_the_reading_and_change_no_score(experts, capsys):
    reference = streamed(experts)
    jobs = [Job(query(f"Count to {n}. " * 9), TOKENS) for n in range(6)]
    jobs.insert(3, Job(query("Far too long. " * 2000), TOKENS))
    alone = reference.score(jobs[0], IDS)
    first, *others = reference.score_all(jobs)
    assert np.array_equal(first(IDS).logprobs, alone.logprobs)
    with pytest.raises(TooLongError):
        others[2](IDS)
    by_one, by_all = map(int, re.findall(r"read (\d+) blocks", capsys.readouterr().out))
    assert by_one <= by_all < 1.3 * by_one


def test_a_product_that_fails_costs_only_its_own_pass(experts, monkeypatch):
    reference = streamed(experts)
    jobs = [Job(query("Count. " * count), TOKENS) for count in (3, 20, 5)]
    alone = [reference.score(job, IDS) for job in jobs]

    def failing(inputs, *operands, linear=products.linear):
        if inputs.shape[-2] == len(alone[1].prompt_ids) + len(TOKENS):
            raise ValueError("too long")
        return linear(inputs, *operands)

    monkeypatch.setattr(products, "linear", failing)
    first, second, third = reference.score_all(jobs)
    with pytest.raises(ValueError, match="too long"):
        second(IDS)
    assert np.array_equal(first(IDS).logprobs, alone[0].logprobs)
    assert np.array_equal(third(IDS).logprobs, alone[2].logprobs)


@pytest.mark.filterwarnings("ignore:std")
def test_torch_can_warn_during_a_sweep_and_after_it(experts, monkeypatch):
    def warning(*operands, linear=products.linear):
        # Called in this way, it has no warning handler of its own.
        torch.ops.aten.std.correction(torch.ones(1))
        return linear(*operands)

    monkeypatch.setattr(products, "linear", warning)
    jobs = [Job(query(f"Count to {n}."), TOKENS) for n in range(3)]
    scores = [scored_at(IDS) for scored_at in streamed(experts).score_all(jobs)]
    warning(torch.ones(1, 1), torch.ones(1, 1))
    assert all(np.isfinite(scored.logprobs).all() for scored in scores)


def test_it_also_embeds_and_generates(experts):
    asked = query("What is it?", "coffee.jpg")
    sides = streamed(experts), TransformersReference(Setup(str(experts)))
    assert np.array_equal(*(side.embed(asked)["embeds"] for side in sides))
    assert len({side.generate([asked])[0].tokens for side in sides}) == 1


def test_casts_that_are_left_out_change_no_number():
    numbers = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
    dtypes = torch.float32, torch.bfloat16, torch.float16
    for stored, *casts in itertools.product(dtypes, repeat=4):
        plain = numbers.to(stored)
        weight = held(plain, "weight")
        for number, dtype in enumerate(casts):
            plain, weight = plain.to(dtype), weight.to(dtype)
            assert torch.equal(weight.read(), plain)
            if number == 1:
                plain, weight = plain / 3, weight.by_rows("third", lambda rows: rows / 3, dtype)


def test_a_cut_off_checkpoint_is_named(experts, tmp_path):
    file = shutil.copytree(experts, tmp_path / "model") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(SetupError, match="cut off"):
        streamed(file.parent)


def test_under_a_small_cap_a_healthy_target_passes_and_a_faulty_one_fails(tmp_path):
    model = miniatures.llava(tmp_path / "model")
    faulty = miniatures.with_fault(model, tmp_path / "faulty", scale={"projector": 1.3})
    targets = [{"name": "healthy"}, {"name": "faulty", "model": str(faulty)}]
    config = {"model": str(model), "targets": targets, "reference_gigabytes": 0.5}
    (tmp_path / "config.json").write_text(json.dumps(config))
    outcome = run(tmp_path / "out", f"--config={tmp_path}/config.json", f"--cache-dir={tmp_path}/c")
    assert [target["verdict"] for target in outcome.results["targets"]] == ["pass", "fail"]
    assert "Streaming the weights" in (outcome.out / "logs/reference.log").read_text()
    assert "peak memory" in (outcome.out / "logs/debug.log").read_text()
