"""Every family's miniature, as target, reference and twin."""

import pytest

from mm_conformance.config import Target
from tests import miniatures
from tests.components import VLLM_IN_ONE_PROCESS, VLLM_VARIABLES, interpreter
from tests.families.cases import asset, cases_for, reasons, statuses
from tests.families.catalogue import NAMED

pytestmark = pytest.mark.real

# What each takes, and a part of the names of weights in each of its towers.
SEES, WATCHES = ("text", "image"), ("text", "image", "video")
TAKES = {
    "qwen2_5_omni": ((*WATCHES, "audio"), ["visual.blocks.0.mlp", "audio_tower.layers.0.fc"]),
    "voxtral": (("text", "audio"), ["audio_tower.layers.0.fc"]),
    "granite_speech": (("text", "audio"), ["encoder.layers.0.ff1"]),
    "phi4_multimodal": ((*SEES, "audio"), ["encoder.layers.0.mlp", "encoders.0.feed_forward_in"]),
    "paligemma": (("image",), ["encoder.layers.0.mlp"]),
    "florence2": (SEES, ["spatial_block.ffn"]),
    "qwen2_5_vl": (WATCHES, ["visual.blocks.0.mlp"]),
    "qwen3_vl": (WATCHES, ["visual.blocks.0.mlp"]),
    "qwen3_vl_moe": (WATCHES, ["visual.blocks.0.mlp"]),
    "qwen3_5": (WATCHES, ["visual.blocks.0.mlp"]),
    "gemma3": (SEES, ["encoder.layers.0.mlp"]),
    "gemma4": ((*WATCHES, "audio"), ["encoder.layers.0.mlp", "audio_tower.layers.0.feed_forward1"]),
    "mistral3": (SEES, ["transformer.layers.0.feed_forward"]),
    "llama4": (SEES, ["vision_model.model.layers.0.mlp"]),
    "glm4v": (WATCHES, ["visual.blocks.0.mlp"]),
    "llava_onevision": (WATCHES, ["encoder.layers.0.mlp"]),
}


@pytest.mark.parametrize("name", NAMED)
def test_it_passes_against_itself_and_a_fault_in_its_tower_fails(judge, miniature, tmp_path, name):
    modalities, weights = TAKES[name]
    faulty = miniatures.with_fault(
        miniature(name), tmp_path / "bad", scale=dict.fromkeys(weights, 1.5)
    )
    cases = cases_for(*modalities)
    results = judge(miniature(name), cases, Target("itself"), Target("faulty", model=str(faulty)))
    assert statuses(results, "itself") == dict.fromkeys(cases, "pass"), reasons(results)
    assert results.verdict_of("itself") == "pass", reasons(results)
    expected = {case: "pass" if case.startswith("text") else "fail" for case in cases}
    assert statuses(results, "faulty") == expected


def test_a_video_is_heard_along_with_its_frames(judge, miniature, tmp_path):
    model = miniature("qwen2_5_omni")
    deaf = miniatures.with_fault(model, tmp_path / "bad", scale={"audio_tower.layers.0.fc": 1.5})
    apart = {"prompt": "What happens?", "max_tokens": 12}
    apart["asset"] = [asset("ball.mp4", num_frames=8), asset("weather-16k.wav")]
    together = apart | {"processor_options": {"use_audio_in_video": True}}
    cases = {"apart": apart, "together": together, "batch": together | {"resize_factor": [1, 0.5]}}
    results = judge(model, cases, Target("itself"), Target("deaf", model=str(deaf)))
    assert statuses(results, "itself") == dict.fromkeys(cases, "pass"), reasons(results)
    assert statuses(results, "deaf") == dict.fromkeys(cases, "fail")
    assert len({case.text for case in results.cases if case.id != "batch"}) == 4


ON_VLLM = [name for name in NAMED]


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_VLLM)
def test_it_passes_on_vllm(judge, miniature, name):
    options = {"enforce_eager": True, "distributed_executor_backend": "uni", "max_model_len": 4096}
    env = VLLM_VARIABLES | VLLM_IN_ONE_PROCESS
    target = Target("vllm", "vllm", python=interpreter("vllm"), options=options, env=env)
    cases = cases_for(*TAKES[name][0])
    results = judge(miniature(name), cases, target)
    assert statuses(results, "vllm") == dict.fromkeys(cases, "pass"), reasons(results)
