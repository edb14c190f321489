"""Real vLLM with its core in a process of its own, as users run it."""

from pathlib import Path

import pytest

from testbed import miniatures
from testbed.components import VLLM_VARIABLES, WHISPER, interpreter
from tests.engines.running import (
    ASSETS,
    IMAGE,
    SPEECH,
    TEXT,
    TEXT_BATCH,
    assert_passes,
    cases_of,
    ladder,
)
from tests.real.running import answers

pytestmark = pytest.mark.real
ADAPTERS = Path(__file__).with_name("hindered_vllm.py")
OWN = IMAGE | {"asset": {"path": IMAGE["asset"], "send": "own-embeddings"}}


def on_vllm(folder, model, targets, *flags, **cases):
    common = {"engine": "vllm", "python": interpreter("vllm"), "env": VLLM_VARIABLES}
    options = {"enforce_eager": True, "distributed_executor_backend": "uni"}
    return ladder(folder, model, targets, *flags, cases=cases, options=options, **common)


@pytest.fixture(scope="module")
def qwen2_vl(tmp_path_factory):
    return miniatures.qwen2_vl(tmp_path_factory.mktemp("qwen2-vl"))


@pytest.fixture(scope="module")
def held(qwen2_vl, tmp_path_factory):
    folder, targets = tmp_path_factory.mktemp("held"), {"held": {"engine": f"{ADAPTERS}:Held"}}
    return on_vllm(folder, qwen2_vl, targets, "--layers=1", batch=TEXT_BATCH, own=OWN, raw=IMAGE)


def test_it_is_cut_to_one_layer_and_takes_its_own_embeddings(held):
    assert_passes(held, "held")


def test_requests_share_a_step_even_if_preparing_each_is_slow(held):
    found = answers(held, "batch")
    assert len({answer.statistics["first_token_ts"] for answer in found}) == 1
    assert found[0].statistics["engine_steps"] == max(len(answer.tokens) for answer in found)
    assert not [note for note in held.results["notes"] if "shared a batch" in note]


@pytest.mark.slow
def test_requests_that_shared_no_step_are_said(qwen2_vl, tmp_path):
    targets = {"unheld": {"engine": f"{ADAPTERS}:Unheld"}}
    outcome = on_vllm(tmp_path, qwen2_vl, targets, batch=TEXT_BATCH)
    assert any("shared a batch" in note for note in outcome.results["notes"]), outcome.output


@pytest.mark.slow
def test_a_case_ends_when_the_core_dies(qwen2_vl, tmp_path):
    targets = {"dying": {"engine": f"{ADAPTERS}:Dying"}}
    outcome = on_vllm(tmp_path, qwen2_vl, targets, batch=TEXT_BATCH, text=TEXT)
    cases = cases_of(outcome, "dying")
    assert "the target crashed" in cases["batch"]["reason"], outcome.output
    assert cases["text"]["status"] == "pass"


@pytest.mark.slow
def test_without_its_audio_extra_the_harness_resamples_and_decodes(tmp_path):
    (bare := tmp_path / "bare").mkdir()
    hidden = "av", "librosa", "soundfile", "soxr", "torchcodec", "resampy"
    (bare / "sitecustomize.py").write_text(f"import sys; sys.modules |= dict.fromkeys({hidden})")
    slow = {"path": str(ASSETS / "train-22k.wav")}
    cases = {"slow": SPEECH | {"asset": slow}, "file": SPEECH | {"asset": slow | {"send": "file"}}}
    targets = {"bare": {"env": VLLM_VARIABLES | {"PYTHONPATH": str(bare)}}}
    outcome = on_vllm(tmp_path, WHISPER, targets, **cases)
    assert_passes(outcome, "bare")
    assert any("so the harness did that" in note for note in outcome.results["notes"])
