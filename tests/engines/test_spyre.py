import shlex

import pytest

from mm_conformance.testing import check_engine
from tests.components import VLLM_VARIABLES, interpreter, program
from tests.engines.running import (
    WRONG_PROJECTOR,
    assert_fails_on_images,
    assert_passes,
    assert_stopped,
    described,
    ladder,
)
from tests.miniatures import with_fault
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
