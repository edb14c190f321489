"""Finds the real components that tests run against. In CI, a missing one is a failure."""

import functools
import os
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path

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
    import pytest  # Only here, since the accelerator check uses this module and has no pytest.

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


def llama_cpp():
    """The folder with llama.cpp's programs and its converter, built by scripts/make-llama-cpp."""
    if os.environ.get("MMC_TEST_BUILD"):
        _build("llama.cpp", "make-llama-cpp")
    folder = ROOT / ".venvs/llama.cpp"
    return folder if (folder / "converter").exists() else missing("no llama.cpp: use scripts/test")


@functools.cache
def _build(stack, script="make-env"):
    # .ci/run may be building it already.
    with FileLock(ROOT / ".venvs" / f"{stack}.lock"):
        done = subprocess.run([ROOT / "scripts" / script, stack], capture_output=True, text=True)
    if done.returncode:
        missing(f"the {stack} environment cannot be built:\n{done.stderr[-2000:]}")


@functools.cache
def downloaded(model):
    """The model's folder in the Hugging Face cache."""
    from huggingface_hub import hf_hub_download, model_info

    # By name, since a mirror may not list a model's tree before it has served a file of it.
    names = (file.rfilename for file in model_info(model).siblings)
    for name in (name for name in names if name.endswith((".json", ".txt", ".safetensors"))):
        hf_hub_download(model, name)
    return Path(hf_hub_download(model, "config.json")).parent


def sources_of(requirement):
    """The folder with the Python files of a release, such as `vllm==0.17.1`."""
    folder = ROOT / ".venvs/sources" / requirement.replace("==", "-")
    if not folder.exists():
        with tempfile.TemporaryDirectory() as downloads:
            command = [ROOT / ".venvs/uv/bin/pip", "download", "--no-deps", "--only-binary=:all:"]
            done = subprocess.run([*command, "--dest", downloads, requirement], capture_output=True)
            if done.returncode:
                missing(f"{requirement} cannot be downloaded:\n{done.stderr[-1000:]}")
            with zipfile.ZipFile(next(Path(downloads).iterdir())) as wheel:
                files = [name for name in wheel.namelist() if name.endswith(".py")]
                wheel.extractall(draft := folder.with_name(f"{folder.name}.part"), files)
            draft.rename(folder)
    return folder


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
