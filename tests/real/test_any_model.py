"""The standard suite and the case format, on architectures that they were not written for."""

import json

import pytest

from testbed import miniatures
from testbed.components import SMOLLM2, vllm_flags
from tests.real.running import assert_conforms, run

pytestmark = [pytest.mark.real, pytest.mark.slow]

REMOTE_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.parametrize(
    ("build", "folder"), [(miniatures.qwen2_vl, "video"), (miniatures.qwen2_audio, "audio")]
)
def test_the_standard_suite_raises_no_alarm_on_vllm(tmp_path, build, folder):
    model = build(tmp_path / "model")
    outcome = run(tmp_path / "out", "@standard", f"--model={model}", *vllm_flags())
    assert outcome.code == 0, outcome.output
    assert {s for case, s in outcome.statuses.items() if case.startswith(folder)} == {"pass"}


def test_a_request_that_vllm_refuses_is_an_error_and_costs_no_restart(tmp_path):
    for name, words in (("long", 200), ("short", 5)):
        (tmp_path / f"{name}.json").write_text(json.dumps({"prompt": "Count on. " * words}))
    flags = [*vllm_flags(), f"--model={SMOLLM2}", "--engine-option=max_model_len=256"]
    outcome = run(tmp_path / "out", tmp_path, "--accept=no-media", *flags)
    assert (outcome.code, outcome.statuses) == (3, {"long": "error", "short": "pass"})
    assert "256" in outcome.cases["long"]["reason"]
    assert outcome.output.count("Starting vllm") == 1


def test_a_models_own_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    model, mark = miniatures.llama(tmp_path / "model"), tmp_path / "ran"
    (model / "own.py").write_text(REMOTE_CODE.format(mark=str(mark)))
    config = json.loads((model / "config.json").read_text())
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (model / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    flags = ["--only=text/*", f"--model={model}", "--accept=no-media"]

    refused = run(tmp_path / "out", *flags)
    assert refused.code == 2, refused.output
    assert "--trust-remote-code" in refused.output
    assert not mark.exists()
    assert_conforms(run(tmp_path / "out", *flags, "--trust-remote-code"), 1)
    assert mark.exists()
