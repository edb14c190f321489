from pathlib import Path

import pytest

from mm_conformance.worker.registry import installed
from testbed.components import VLLM_IN_ONE_PROCESS, VLLM_VARIABLES, interpreter
from tests.engines.contracts import PASSED, check_engine

CARELESS = f"{Path(__file__).with_name('careless.py')}:Engine"
# scripts/test-stacks runs these, and CI the others.
SLOW = ("ipex-llm", "openai", "openvino", "qefficient", "spyre", "vllm")


def test_a_correct_adapter_passes():
    assert check_engine(CARELESS, "none").device == "cpu"


@pytest.mark.parametrize(
    ("mistake", "breach"),
    [
        ("any-option", "accepts an unknown option"),
        ("echo", "repeats the device"),
        ("dtype", "info.dtype is 'float16'"),
        ("reversed", "out of order"),
        ("first-only", "1 answers to 2 requests"),
        ("takes-all", "answers a request with audio"),
        ("leak", "affect each other"),
        ("blind", "do not depend on the request's image"),
        ("one-more", "over its limit"),
        ("logits", "add up to more than 1"),
        ("no-stop", "with no reason"),
        ("clock", "first_token_seconds"),
    ],
)
def test_each_mistake_is_named(mistake, breach):
    with pytest.raises(AssertionError, match=breach):
        check_engine(CARELESS, "none", env={"MISTAKE": mistake})


@pytest.mark.last
@pytest.mark.parametrize(
    "engine",
    [pytest.param(e, marks=[pytest.mark.slow] * (e in SLOW)) for e in sorted(installed("engine"))],
)
def test_the_contract_test_has_run_and_passed(engine, request):
    if not request.config.getoption("--contracts"):
        pytest.skip("pass --contracts when all of tests/engines runs")
    assert engine in PASSED


@pytest.mark.real
def test_transformers(qwen2_vl):
    check_engine("transformers", qwen2_vl, modalities=("text", "image", "video"))


@pytest.mark.real
@pytest.mark.slow
def test_vllm(llava):
    options = {"enforce_eager": True, "distributed_executor_backend": "uni"}
    env = VLLM_VARIABLES | VLLM_IN_ONE_PROCESS
    check_engine("vllm", llava, options=options, env=env, python=interpreter("vllm"))
