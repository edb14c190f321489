import json
import shlex

import pytest

from testbed.components import ROOT, VLLM_VARIABLES, interpreter, program
from testbed.miniatures import with_fault
from testbed.podman import output_of
from tests.engines.contracts import check_engine
from tests.engines.running import (
    WRONG_PROJECTOR,
    assert_fails_on_images,
    assert_passes,
    assert_stopped,
    described,
    ladder,
)
from tests.real.running import answers

pytestmark = [pytest.mark.real, pytest.mark.slow]
# The plugin pads an image's chunk with uninitialised memory, and now and then answers with NaN.
# MALLOC_PERTURB_ makes that memory zero.
ENV = VLLM_VARIABLES | {"HF_HUB_OFFLINE": "1", "MALLOC_PERTURB_": "255"}
# Chunks are shorter than a prompt with an image, and there are fewer slots than requests.
OPTIONS = {"backend": "eager", "max_num_batched_tokens": 128, "max_num_seqs": 2}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """torch's MASTER_PORT listens on every interface, so the engine gets loopback alone."""
    script = tmp_path_factory.mktemp("spyre") / "python"
    inside = f'{program("ip")} link set lo up && exec "$0" "$@"'
    words = [
        program("unshare"),
        "--net",
        "--map-root-user",
        "sh",
        "-c",
        inside,
        interpreter("spyre"),
    ]
    script.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    script.chmod(0o755)
    return str(script)


@pytest.fixture(scope="module")
def outcome(python, granite_vision, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    targets = {
        "healthy": {},
        "faulty": {"model": with_fault(granite_vision, folder / "faulty", scale=WRONG_PROJECTOR)},
        "no-plugin": {"env": ENV | {"VLLM_PLUGINS": "another"}},
        "no-card": {"options": {"backend": "sendnn"}},
    }
    common = {"engine": "spyre", "python": python, "env": ENV, "options": OPTIONS}
    return ladder(folder, granite_vision, targets, "--top-k=20", **common)


def test_granite_vision_passes_with_chunked_prefill_and_continuous_batching(outcome):
    assert_passes(outcome, "healthy")
    assert described(outcome, "healthy")["device"] == "cpu"
    first = answers(outcome, "batch")[0]
    assert len(first.prompt_ids) > OPTIONS["max_num_batched_tokens"]
    assert first.top_k == 20


def test_a_fault_fails(outcome):
    assert_fails_on_images(outcome, "faulty")


def test_neither_the_plugin_nor_the_card_is_stood_in_for(outcome):
    assert_stopped(outcome, "no-plugin", "not on the Spyre plugin")
    assert_stopped(outcome, "no-card", "needs torch_sendnn")


def test_contract(python, granite_vision):
    check_engine("spyre", granite_vision, options=OPTIONS, env=ENV, python=python)


LISTED = """
import json, sys, transformers
from mm_conformance.engines.spyre import listed_limits
text = dict(model_type="granite", hidden_size=2048, num_hidden_layers=40, num_attention_heads=32,
            num_key_value_heads=8, vocab_size=49156, max_position_embeddings=131072)
tower = dict(num_hidden_layers=27, hidden_size=1152, num_attention_heads=16)
config = transformers.LlavaNextConfig(text_config=text, vision_config=tower)
print(json.dumps([listed_limits(config, options) for options in json.loads(sys.argv[1])]))
"""


def test_a_card_gets_the_limits_that_the_plugin_lists(python, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "harness"))
    printed = output_of(python, "-c", LISTED, json.dumps([{}, {"max_num_seqs": 3}]))
    assert json.loads(printed.splitlines()[-1]) == [{"max_model_len": 8192, "max_num_seqs": 16}, {}]
