"""The transformers engine with real weights."""

import pytest

from testbed.components import SMOLVLM, SMOLVLM2, WHISPER, downloaded
from testbed.miniatures import with_fault
from tests.real.running import assert_conforms, only, run

pytestmark = pytest.mark.real


@pytest.mark.parametrize(
    ("model", "dtype", "cases"),
    [
        pytest.param(
            SMOLVLM,
            "float32",
            ["multi/unequal-sizes", "batch/long-and-short"],
            marks=pytest.mark.slow,
        ),
        pytest.param(SMOLVLM2, "float32", ["video/first-and-last"], marks=pytest.mark.slow),
        (WHISPER, "bfloat16", ["audio/mixed-lengths", "audio/rate-22k", "audio/stereo-48k"]),
        pytest.param(SMOLVLM2, "bfloat16", ["video/mixed-sizes"], marks=pytest.mark.slow),
    ],
    ids=["images", "video", "audio", "video-batch"],
)
def test_it_passes(tmp_path, model, dtype, cases):
    outcome = run(tmp_path, "@standard", *only(*cases), f"--model={model}", f"--dtype={dtype}")
    assert_conforms(outcome, len(cases), engine="transformers", dtype=dtype)


@pytest.mark.slow
def test_t5_passes_and_fails_with_a_fault_in_its_encoder(tmp_path):
    model = downloaded("google/flan-t5-small")
    flags = *only("text/sky"), f"--model={model}"
    assert_conforms(run(tmp_path / "healthy", *flags), 1, engine="transformers")
    copy = with_fault(model, tmp_path / "copy", scale={"encoder.final_layer_norm": 0.8})
    assert run(tmp_path / "faulty", *flags, f"--target-model={copy}").statuses == {
        "text/sky": "fail"
    }


def test_a_copy_with_another_activation_fails_and_the_summary_shows_where(tmp_path):
    fault = {"vision_config.hidden_act": "quick_gelu"}
    copy = with_fault(downloaded(SMOLVLM), tmp_path / "copy", config=fault)
    cases = only("image/coffee", "text/sky")
    outcome = run(tmp_path / "out", *cases, f"--target-model={copy}")
    assert outcome.code == 1, outcome.output
    assert outcome.statuses == {"image/coffee": "fail", "text/sky": "pass"}

    case, summary = outcome.cases["image/coffee"], (outcome.out / "summary.md").read_text()
    place = case["divergence"]
    assert f"First bad step: {place['step']}" in summary
    assert case["text"].startswith(place["text_before"])
    assert place["error"] > place["floor"]
    for side in ("target", "reference"):
        best = place[side][0]
        assert f"{best['logprob']:.3f} {best['token']!r}" in summary
    assert f"--target-model {copy}" in case["repeat"]
    assert case["repeat"] in summary


def test_an_absent_device_is_an_error_and_not_a_run_on_the_cpu(tmp_path):
    outcome = run(tmp_path, "--device=cuda", "--engine-env=CUDA_VISIBLE_DEVICES=")
    assert outcome.code == 2, outcome.output
    assert "--device" in outcome.output
    assert outcome.results["counts"]["pass"] == 0
