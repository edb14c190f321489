"""Finds the real components that tests run against. In CI, a missing one is a failure."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from filelock import FileLock

ROOT = Path(__file__).parent.parent
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"

VLLM_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "2",
    # Even in eager mode vLLM compiles parts of its sampler, which takes half a minute.
    "TORCH_COMPILE_DISABLE": "1",
}
VLLM_IN_ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"{what}: CI must have every real component")
    pytest.skip(what)


def program(name):
    return shutil.which(name) or missing(f"{name} is not on PATH")


def interpreter(stack):
    """The Python of a stack's environment: named in a variable, or built by scripts/make-env."""
    variable = f"MMC_TEST_{stack.upper().replace('-', '_')}_PYTHON"
    python = Path(os.environ.get(variable, ROOT / ".venvs" / stack / "bin" / "python"))
    if variable not in os.environ and os.environ.get("MMC_TEST_BUILD"):
        _build(stack)
    if not python.exists():
        missing(f"no {stack} environment: use scripts/test, or set {variable}")
    return str(python)


@functools.cache
def _build(stack):
    # .ci/run may be building it already.
    with FileLock(ROOT / ".venvs" / f"{stack}.lock"):
        done = subprocess.run([ROOT / "scripts/make-env", stack], capture_output=True, text=True)
    if done.returncode:
        missing(f"the {stack} environment cannot be built:\n{done.stderr[-2000:]}")


def downloaded(model):
    """The model's folder in the Hugging Face cache."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"]))


def vllm_flags(*, one_process=True):
    """Flags for `mm-conformance run` that start real vLLM quickly on two cores."""
    variables = VLLM_VARIABLES | (VLLM_IN_ONE_PROCESS if one_process else {})
    options = ["enforce_eager=true"] + ["distributed_executor_backend=uni"] * one_process
    return [
        *("--engine=vllm", f"--engine-python={interpreter('vllm')}"),
        *(f"--engine-env={name}={value}" for name, value in variables.items()),
        *(f"--engine-option={option}" for option in options),
    ]


if __name__ == "__main__":
    # .ci/run fetches the models while it lints.
    for name in (SMOLVLM, SMOLVLM2, SMOLLM2, WHISPER):
        downloaded(name)
