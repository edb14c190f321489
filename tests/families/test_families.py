"""Every family's miniature, as target, reference and twin."""

import re

import pytest

from mm_conformance.errors import InputError
from mm_conformance.settings.target import Target
from testbed import miniatures
from testbed.components import VLLM_IN_ONE_PROCESS, VLLM_VARIABLES, interpreter
from testbed.families.catalogue import NAMED
from tests.families.cases import asset, cases_for, reasons, statuses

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
    "gemma4": (
        (*WATCHES, "audio"),
        [
            "encoder.layers.0.mlp.gate_proj",
            "encoder.layers.0.post_feedforward",
            "audio_tower.layers.0.feed_forward1",
        ],
    ),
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


# vLLM has no Florence-2, has Phi-4 only as remote code, and reads Voxtral only in Mistral's format.
ON_VLLM = [name for name in NAMED if name not in ("florence2", "phi4_multimodal", "voxtral")]

# What is truly wrong in the CPU build of vLLM 0.32: see docs/models.md.
WRONG_ON_VLLM = {
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5"), ("video",)),
    **dict.fromkeys(("gemma3", "gemma4", "paligemma"), ("image", "video")),
    "granite_speech": ("audio-batch",),
}


def vllm(dtype):
    options = {"enforce_eager": True, "distributed_executor_backend": "uni", "max_model_len": 4096}
    # With its caches, what goes wrong in a batch would reach the same request alone.
    options |= {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}
    env = VLLM_VARIABLES | VLLM_IN_ONE_PROCESS
    return Target("vllm", "vllm", dtype=dtype, python=interpreter("vllm"), options=options, env=env)


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_VLLM)
def test_on_vllm_it_fails_only_where_that_is_wrong(judge, miniature, name):
    cases, wrong = cases_for(*TAKES[name][0]), WRONG_ON_VLLM.get(name, ())
    # In bfloat16, what Gemma 3's miniature loses is near the limit.
    results = judge(miniature(name), cases, vllm("float32" if name == "gemma3" else "bfloat16"))
    expected = {case: "fail" if case.startswith(wrong) else "pass" for case in cases}
    expected |= {"audio": "error"} if name == "gemma4" else {}
    assert statuses(results, "vllm") == expected, reasons(results)


def test_a_model_with_no_end_token_is_refused_with_the_remedy(judge, tmp_path):
    model = miniatures.llava(tmp_path / "model")
    for path in model.glob("*config.json"):
        path.write_text(re.sub(r'("eos_token(_id)?": )(\d+|"[^"]*")', r"\1null", path.read_text()))
    with pytest.raises(InputError, match=r"--model: .* Set `eos_token_id` in its generation_"):
        judge(model, cases_for("text"))
