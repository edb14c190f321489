"""Checks what this machine has for a run, and says how to get what it lacks. Loads no model."""

import functools
import json
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import docker
from docker.errors import DockerException

from mm_conformance.container.presets import PRESETS, missing_device, preset_for
from mm_conformance.errors import InputError
from mm_conformance.settings.config import SELF_REFERENCE, Config
from mm_conformance.settings.target import Target
from mm_conformance.worker.capacity import free_memory, usable_cores
from mm_conformance.worker.client import find_python
from mm_conformance.worker.registry import Role, find_adapter, installed

# The modules that each built-in adapter imports, and how to get them.
_NEEDS = {
    "transformers": (
        ("transformers", "torch", "torchvision"),
        "install mm-conformance with its [transformers] extra",
    ),
    "vllm": (("vllm",), "install the vLLM build for your device"),
    "onnxruntime": (("onnxruntime", "transformers"), "pip install onnxruntime transformers"),
    "openvino": (("openvino", "optimum", "transformers"), "pip install optimum-intel openvino"),
    "openai": (("transformers",), "pip install transformers"),
    "torchao": (("torchao", "transformers"), "pip install torchao transformers"),
    "fms": (("fms", "transformers"), "pip install ibm-fms transformers"),
    "mlx": (("mlx", "transformers"), "pip install mlx-lm mlx-vlm"),
    "spyre": (("sendnn_inference", "vllm"), "pip install sendnn-inference"),
    "qefficient": (("QEfficient",), "install Qualcomm's efficient-transformers"),
    "ipex-llm": (("ipex_llm", "transformers"), "pip install ipex-llm"),
}
_EVERY_WORKER = ("numpy", "PIL")
_PROBE_SECONDS, _DOCKER_SECONDS = 60, 5
_SMALLEST_MEMORY = 2e9
_ROOT = Path("/")


@dataclass(frozen=True)
class Observation:
    """One line of the output of `doctor`: whether something that a run may need is there."""

    subject: str
    ok: bool
    text: str
    """What was found, such as a version. If something is missing, the text ends with the remedy."""


def examine(config: Config, root: Path = _ROOT) -> dict[str, list[Observation]]:
    """Examine the engines, the devices and the machine, and return the observations by heading.

    The first heading holds what a run with this config needs. Device files are sought under `root`.
    """
    used = {target.engine_name for target in config.targets}
    python = config.targets[0].python
    return {
        "This run": list(_needs(config, root)),
        "Other engines": [
            _adapter(name, name, "engine", python) for name in sorted({*installed("engine")} - used)
        ],
        "This machine": [_devices(root), _memory(root), _cache(config.cache_path), _docker()],
    }


def accelerators(root: Path = _ROOT) -> list[str]:
    """Return the kinds of accelerator, such as "cuda", whose device files this machine has.

    The names are those of the container presets, and the files are sought under `root`. Some
    vendors use the same device files, so several names may stand for one card.
    """
    return [
        name
        for name, preset in PRESETS.items()
        if (preset.nodes or preset.signs) and not missing_device(name, root)
    ]


def _needs(config: Config, root: Path) -> Iterator[Observation]:
    for target in config.targets:
        yield _adapter(f"target {target.label}", target.engine_name, "engine", target.python)
        if target.device:
            yield _device(target, target.device, root)
    if config.reference != SELF_REFERENCE:
        name = config.reference
        yield _adapter(f"reference {name}", name, "reference", config.reference_python)


def _adapter(subject: str, name: str, role: Role, python: str | None) -> Observation:
    """Return a line for `doctor` on whether the adapter `name` exists and has its modules.

    The modules are sought in the interpreter `python`, or in the default one if that is None. For
    an adapter that is not built in, only NumPy and Pillow are sought. `subject` labels the line.
    """
    modules, remedy = _NEEDS.get(name, ((), "pip install numpy pillow"))
    try:
        find_adapter(name, role)
        python = find_python(python, role)
        found = _modules(python)
    except InputError as error:
        return Observation(subject, False, str(error))
    if lacking := [module for module in (*modules, *_EVERY_WORKER) if module not in found]:
        text = f"no {', '.join(lacking)} in {python}: {remedy}, or pass --{role}-python."
        return Observation(subject, False, text)
    versions = ", ".join(f"{module} {found[module]}" for module in modules)
    return Observation(subject, True, versions or "found; a run will show whether its imports work")


@functools.cache
def _modules(python: str) -> dict[str, str]:
    """Return the version of each module that a built-in adapter needs and `python` has, by name.

    `python` is an interpreter, which is run once to find out. Raise `InputError` if it fails.
    """
    wanted = sorted({*_EVERY_WORKER, *(name for names, _ in _NEEDS.values() for name in names)})
    command = [python, str(Path(__file__).with_name("probe.py")), *wanted]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_SECONDS
        )
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except (OSError, subprocess.TimeoutExpired, ValueError, TypeError, IndexError):
        raise InputError(f"{python} does not work as Python. Give Python 3.10 or newer.") from None


def _device(target: Target, device: str, root: Path) -> Observation:
    subject, preset = f"device {device}", preset_for(device)
    if preset is None:
        return Observation(
            subject, True, "this kind of device cannot be detected beforehand; a run will check it"
        )
    if lacking := missing_device(preset, root):
        remedy = "Install the driver, pass the device into the container, or change --device."
        return Observation(subject, False, f"there is no {lacking}. {remedy}")
    try:
        torch = _modules(find_python(target.python, "engine")).get("torch", "")
    except InputError:
        torch = ""
    if preset in ("cuda", "rocm", "xpu") and torch.endswith("+cpu"):
        text = f"torch {torch} is built for the CPU alone. Install the build for {device}."
        return Observation(subject, False, text)
    return Observation(subject, True, "found")


def _devices(root: Path) -> Observation:
    found = accelerators(root)
    others = f"device files for {', '.join(found)}" if found else "no accelerator"
    return Observation("devices", True, f"{usable_cores(root)} CPU cores; {others}")


def _memory(root: Path) -> Observation:
    free = free_memory(root)
    if free is None:
        return Observation("memory", True, "this system does not say how much is free")
    text = (
        f"{free / 1000000000.0:.1f} GB free; the reference needs 4.4 GB for each billion "
        "parameters, and otherwise streams its weights from disk"
    )
    if free < _SMALLEST_MEMORY:
        return Observation("memory", False, f"{text}. Use `record` here and `score` elsewhere.")
    return Observation("memory", True, text)


def _cache(folder: Path) -> Observation:
    nearest = next(
        path for path in (folder.absolute(), *folder.absolute().parents) if path.exists()
    )
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return Observation("cache", True, str(folder))
    return Observation("cache", False, f"{folder} cannot be written. Give another --cache-dir.")


def _docker() -> Observation:
    try:
        version = docker.from_env(timeout=_DOCKER_SECONDS).version().get("Version")
    except (DockerException, OSError) as error:
        denied = "Permission denied" in str(error)
        remedy = "add this user to the docker group" if denied else "start it, or set DOCKER_HOST"
        return Observation("Docker", False, f"no daemon answers. For `container`, {remedy}.")
    return Observation("Docker", True, str(version))
