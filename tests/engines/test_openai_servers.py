"""The `openai` engine on vLLM's and llama.cpp's real servers."""

import os

import psutil
import pytest

from testbed.components import SMOLVLM, WHISPER, missing, program
from tests.engines.contracts import check_engine
from tests.engines.running import (
    ASSETS,
    CASES,
    IMAGE,
    SPEECH,
    TEXT,
    assert_passes,
    assert_stopped,
    cases_of,
    described,
    ladder,
)
from tests.engines.servers import KEY, VLLM_ENV, serving, vllm_command

pytestmark = [pytest.mark.real, pytest.mark.slow]
ENV = {"OPENAI_API_KEY": KEY}
VIDEO = IMAGE | {"asset": {"path": str(ASSETS / "ball.mp4"), "num_frames": 4}}
NO_IDS = {"return_token_ids": None, "return_tokens_as_token_ids": None}


@pytest.fixture(scope="module")
def url(qwen2_vl, tmp_path_factory):
    command = vllm_command(qwen2_vl, "--dtype", "float32", "--skip-mm-profiling")
    with serving(command, tmp_path_factory.mktemp("server") / "log", VLLM_ENV) as url:
        yield url


@pytest.fixture(scope="module")
def outcome(url, qwen2_vl, tmp_path_factory):
    wrong = {"add_generation_prompt": False}
    targets = {
        "healthy": {},
        "faulty": {"options": {"extra_body": wrong}},
        "no-ids": {"options": {"extra_body": NO_IDS | {"stream": False}}},
        "wrong-key": {"env": {"OPENAI_API_KEY": KEY[::-1]}},
    }
    common = {"engine": "openai", "options": {"base_url": url}, "env": ENV}
    folder = tmp_path_factory.mktemp("run")
    return ladder(folder, qwen2_vl, targets, cases=CASES | {"video": VIDEO}, **common)


def test_vllm_passes_on_text_images_and_video(outcome):
    assert_passes(outcome, "healthy")
    assert described(outcome, "healthy")["device"] == "unknown"
    timing = cases_of(outcome, "healthy")["image"]["timing"]
    assert 0 < timing["first_token_seconds"] < timing["seconds"]


def test_a_wrong_prompt_fails(outcome):
    image = cases_of(outcome, "faulty")["image"]
    assert image["status"] == "fail"
    assert "the prompt has" in image["reason"]


def test_without_ids_the_evidence_is_weak(outcome):
    cases = cases_of(outcome, "no-ids")
    assert {case["status"] for case in cases.values()} == {"error"}
    assert "no-prompt-ids" in cases["image"]["weaknesses"]


def test_the_key_is_needed_and_appears_nowhere(outcome):
    assert_stopped(outcome, "wrong-key", "Set OPENAI_API_KEY")
    written = b"".join(path.read_bytes() for path in outcome.out.rglob("*") if path.is_file())
    for key in (KEY, KEY[::-1]):
        assert key.encode() not in written + outcome.output.encode()


def test_contract(url, qwen2_vl):
    modalities = "text", "image", "video"
    check_engine("openai", qwen2_vl, modalities=modalities, options={"base_url": url}, env=ENV)


def _started(folder, model, command, *flags, env=None, **more):
    env = ENV | (env or {}) | {"STARTED_FOR": str(folder)}
    target = {"engine": "openai", "options": {"command": command}, "env": env}
    outcome = ladder(folder, model, {"server": target}, *flags, **more)
    left = psutil.process_iter(["environ"])
    assert not [p for p in left if (p.info["environ"] or {}).get("STARTED_FOR") == str(folder)]
    return outcome


def test_vllm_is_started_and_stopped_for_smolvlm(tmp_path):
    command = vllm_command(SMOLVLM, "--dtype", "bfloat16", "--skip-mm-profiling")
    assert_passes(_started(tmp_path, SMOLVLM, command, env=VLLM_ENV, dtype="bfloat16"), "server")


def test_a_transcript_is_weak_evidence_until_that_is_accepted(tmp_path):
    command = vllm_command(WHISPER, "--dtype", "float32", "--max-num-batched-tokens", "2048")
    cases = {"whole": SPEECH | {"max_tokens": 48}, "cut": SPEECH | {"max_tokens": 5}}
    accepted = "--accept=tokens-only", "--accept=no-prompt-ids"
    outcome = _started(tmp_path, WHISPER, command, *accepted, env=VLLM_ENV, cases=cases)
    assert_passes(outcome, "server")
    for case in cases_of(outcome, "server").values():
        assert case["weaknesses"] == ["no-prompt-ids", "tokens-only"]


def test_llama_cpp_is_found_to_build_another_prompt(tmp_path):
    variable = "MMC_TEST_GGUF_DIR"
    files = os.environ.get(variable) or missing(f"{variable} names no folder")
    command = [
        *(program("llama-server"), "--host", "127.0.0.1", "--port", "{port}", "--ctx-size", "2048"),
        *("--model", f"{files}/model.gguf", "--mmproj", f"{files}/mmproj.gguf", "--threads", "1"),
    ]
    cases = {"text": TEXT, "image": IMAGE}
    outcome = _started(tmp_path, SMOLVLM, command, cases=cases, dtype="float16")
    image = cases_of(outcome, "server")["image"]
    assert image["status"] == "fail", outcome.output
    assert "the prompt has" in image["reason"]
