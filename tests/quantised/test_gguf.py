"""GGUF files as --model, and real llama.cpp on them."""

import numpy as np
import pytest

from mm_conformance.engines import Setup, SetupError
from mm_conformance.protocol.reference import Job
from mm_conformance.reference.transformers import TransformersReference
from testbed import miniatures
from testbed.components import llama_cpp
from testbed.quantised import checkpoints, gguf_writers
from tests.engines.running import TEXT, TEXT_BATCH, assert_passes, ladder, statuses_of
from tests.reference.test_plain_pass import IDS, TOKENS, query

pytestmark = pytest.mark.real
JOB = Job(query("Why do leaves change colour?"), TOKENS)
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SETTINGS = {
    "llama": {
        "rope_parameters": LLAMA_3 | {"rope_theta": 1e4, "original_max_position_embeddings": 16}
    },
    "granite": {
        "embedding_multiplier": 2.0,
        "residual_multiplier": 0.5,
        "attention_multiplier": 0.1,
    },
    "smollm3": {},
    "qwen2": {},
    "qwen3": {"head_dim": 128},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
}


def test_real_llama_cpp_passes_on_its_own_file_and_fails_on_wrong_scales(stored, sources, tmp_path):
    def server(file):
        program = llama_cpp() / "bin/llama-server"
        where = "--host", "127.0.0.1", "--port", "{port}"
        return {
            "options": {
                "command": [
                    program,
                    *where,
                    "--model",
                    file,
                    "--threads",
                    "1",
                    "--ctx-size",
                    "1024",
                ]
            }
        }

    file = stored["gguf-q4_k_m"] / "model.gguf"
    faulty = miniatures.with_fault(
        sources["gguf-q4_k_m"], tmp_path / "faulty", scale={"_proj": 7 / 8}
    )
    wrong = gguf_writers.convert(faulty, tmp_path / "whole.gguf")
    targets = {
        "healthy": server(file),
        "faulty": server(gguf_writers.quantise(wrong, tmp_path / "wrong.gguf", "Q4_K_M")),
    }
    cases = {"text": TEXT, "batch": TEXT_BATCH | {"ignore_eos": True}}
    outcome = ladder(
        tmp_path,
        file,
        targets,
        "--accept=no-prompt-ids",
        cases=cases,
        engine="openai",
        dtype="bfloat16",
    )
    assert_passes(outcome, "healthy")
    assert set(statuses_of(outcome, "faulty").values()) == {"fail"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", SETTINGS)
def test_each_architecture_gives_the_originals_scores_or_asks_for_its_config(kind, tmp_path):
    source = miniatures.text_model(tmp_path / "source", kind, **SETTINGS[kind])
    # As Qwen2, transformers would give the miniature a tokenizer that the converter does not know.
    disguise = {"model_type": "qwen3"} if kind == "qwen2" else {}
    copy = checkpoints.changed(source, tmp_path / "copy", config=lambda c: c.update(disguise))
    file = gguf_writers.convert(copy, tmp_path / "a.gguf")
    folder = gguf_writers.with_config(source, file, tmp_path / "gguf")
    exact = TransformersReference(Setup(str(source))).score(JOB, IDS)
    for model in (folder, folder / "model.gguf"):
        if model != folder and kind not in ("qwen2", "qwen3"):
            with pytest.raises(SetupError, match="folder with the original model's config"):
                TransformersReference(Setup(str(model)))
            continue
        ours = TransformersReference(Setup(str(model))).score(JOB, IDS)
        assert ours.prompt_ids == exact.prompt_ids
        assert np.abs(ours.logprobs - exact.logprobs).max() < 1e-4


@pytest.mark.parametrize("keeps", [0, 4000, pytest.param(5_000_000, marks=pytest.mark.slow)])
def test_a_file_that_is_cut_off_is_named(stored, tmp_path, keeps):
    folder = checkpoints.changed(stored["gguf-q4_k_m"], tmp_path)
    (file := folder / "model.gguf").write_bytes(file.read_bytes()[:keeps])
    for model in (folder, file):
        with pytest.raises(SetupError, match=r"model\.gguf"):
            TransformersReference(Setup(str(model)))
