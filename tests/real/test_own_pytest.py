"""Runs the example of docs/pytest.md as a team would: from a wheel, on real vLLM, offline."""

import os
import re
import subprocess
import sys

import pytest

from testbed import miniatures
from testbed.components import ROOT, VLLM_IN_ONE_PROCESS, VLLM_VARIABLES, interpreter, program
from testbed.podman import output_of

pytestmark = pytest.mark.real

EXAMPLE = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/pytest.md").read_text())[1]
# Without AVX-512, bfloat16 takes six times as long.
_QUICKER = EXAMPLE.replace("LLM(MODEL,", 'LLM(MODEL, dtype="float32",').replace(
    "(llm), MODEL)", '(llm), MODEL, only=["image/coffee"])'
)
_CHANGE_A_WEIGHT = """

def halve(model):
    # On a CPU, vLLM packs the linear modules' weights where they cannot be changed.
    model.get_submodule("model.text_model.layers.7.post_attention_layernorm").weight.data *= 0.5


def hooks_and_patches(worker):
    modules = list(worker.get_model().modules())
    hooks = sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in modules)
    return hooks, sorted(vars(worker)), sum(len(vars(module)) for module in modules)


def test_after_a_change(llm):
    llm.apply_model(halve)
    global BEFORE
    BEFORE = llm.collective_rpc(hooks_and_patches)
    assert_conforms(adapt(llm), MODEL, only=["image/coffee"])


def test_nothing_is_left_behind(llm):
    assert llm.collective_rpc(hooks_and_patches) == BEFORE
    assert not llm.llm_engine.has_unfinished_requests()
    assert llm.generate("Hello")[0].outputs[0].token_ids
"""
_UNDER_LOAD = """
import vllm
from mm_conformance.engines import adapt
from mm_conformance.testing import assert_conforms

llm = vllm.LLM("model", enforce_eager=True)
results = assert_conforms(adapt(llm), "model", "@serving", stress=True, requests=60)
assert results.serving and not llm.llm_engine.has_unfinished_requests()
"""
_ONLY_VLLM_IS_TOLD = """
from huggingface_hub import constants

constants.HF_HUB_OFFLINE = True
"""
_OFFLINE = 'ip link set lo up && exec "$@"'


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """A new environment that has the wheel and pytest, and takes vLLM from its own environment."""
    folder, uv = tmp_path_factory.mktemp("environment"), ROOT / ".venvs/uv/bin/uv"
    (stack,) = (ROOT / interpreter("vllm")).parents[1].glob("lib/*/site-packages")
    subprocess.run([uv, "build", "--quiet", "--wheel", "--out-dir", folder, ROOT], check=True)
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, folder / "env"], check=True)
    (numpy,) = (
        each.name.split("-")[1].removesuffix(".dist") for each in stack.glob("numpy-*.dist-info")
    )
    wanted = [*folder.glob("*.whl"), "pytest", f"numpy=={numpy}"]
    subprocess.run(
        [uv, "pip", "install", "--quiet", "--python", folder / "env", *wanted], check=True
    )
    (own,) = folder.glob("env/lib/*/site-packages")
    (own / "stack.pth").write_text(f"{stack}\n")
    return folder / "env/bin/python"


@pytest.mark.parametrize(
    ("example", "variables"),
    [
        (_QUICKER, VLLM_IN_ONE_PROCESS),
        pytest.param(EXAMPLE, {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}, marks=pytest.mark.slow),
    ],
    ids=["one-process", "several-processes"],
)
def test_it_passes_and_then_names_the_changed_layer(python, tmp_path, example, variables):
    (tmp_path / "test_port.py").write_text(example + _CHANGE_A_WEIGHT)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= VLLM_VARIABLES | variables | {"MM_CONFORMANCE_REFERENCE_PYTHON": sys.executable}
    subprocess.run(
        [python, "-m", "mm_conformance", "fetch", "--engine=vllm"],
        env=env,
        cwd=tmp_path,
        check=True,
    )
    offline = [program("unshare"), "--net", "--map-root-user", "sh", "-c", _OFFLINE, "sh"]
    # vLLM itself would wait for the hub. The harness gets no such hint.
    (tmp_path / "conftest.py").write_text(_ONLY_VLLM_IS_TOLD)
    program("ip")
    done = subprocess.run(
        [*offline, python, "-m", "pytest", "-rA", "-p", "no:cacheprovider"],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        text=True,
        timeout=1500,
    )
    assert "1 failed, 2 passed" in done.stdout, done.stdout[-20000:] + done.stderr[-3000:]
    assert "FAILED test_port.py::test_after_a_change" in done.stdout
    assert "`model.text_model.layers.7.post_attention_layernorm` is the first" in done.stdout
    assert "DEBUG    mm_conformance" not in done.stdout
    assert "ConformanceWarning: The Hugging Face hub could not be reached" in done.stdout
    assert done.stdout.count("Initializing a V1 LLM engine") == 1


@pytest.mark.slow
def test_a_loaded_vllm_passes_under_load_and_keeps_no_request(python, tmp_path):
    miniatures.smollm2_cut(tmp_path / "model")
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= VLLM_VARIABLES | VLLM_IN_ONE_PROCESS
    env["MM_CONFORMANCE_REFERENCE_PYTHON"] = sys.executable
    output_of(python, "-c", _UNDER_LOAD, cwd=tmp_path, env=env)
