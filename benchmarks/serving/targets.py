"""Describes one run of the serving benchmark, and the real engines that such runs start."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.vllm_on_cpu import VLLM_ENV, VLLM_PYTHON
from mm_conformance import Target
from testbed.components import SMOLLM2

_IN_PROCESS = {"enforce_eager": True, "distributed_executor_backend": "uni"}
_ENV = VLLM_ENV | {"GLOO_SOCKET_IFNAME": "lo"}
_PROXY = Path(__file__).with_name("proxy.py")


@dataclass(frozen=True)
class Run:
    """One run of `stress`. `settings` are further fields of its `Config`."""

    name: str
    target: Target
    what: str = ""
    """The fault, or the engine's unusual settings, in words."""
    model: str = SMOLLM2
    layers: int | None = 2
    """The number of the real model's layers that are kept, to fit two cores. None keeps all."""
    settings: dict[str, Any] = field(default_factory=dict)
    needs: int | None = None
    """For a fault that always strikes under its condition, the requests that it should shrink to.

    That is 3, or the batch that the fault needs. It is None for a rare fault, and without a fault.
    """


def in_process(
    *, plant: str | None = None, env: dict[str, str] | None = None, **options: Any
) -> Target:
    """Return real vLLM in bfloat16 with these engine options.

    `plant` names a function of benchmarks/verdict/plantings, such as `serving.cold_start`, which
    gets the loaded `VllmEngine` and puts a fault into vLLM.
    """
    engine = "benchmarks.verdict.planted_vllm:PlantedVllm" if plant else "vllm"
    options = _IN_PROCESS | options | ({"plant": {plant: []}} if plant else {})
    return Target("vllm", engine, python=str(VLLM_PYTHON), options=options, env=_ENV | (env or {}))


def planted(module: str, name: str, what: str, needs: int | None = 3, **options: Any) -> Run:
    """Return a run of vLLM with these options, and a fault from this module of verdict/plantings.

    The fault is the function `name`, with underscores for its dashes.
    """
    target = in_process(plant=f"{module}.{name.replace('-', '_')}", **options)
    return Run(name, target, what, needs=needs)


def as_a_server(*flags: str, behind: str | None = None) -> Target:
    """Return vLLM's own server in bfloat16. `{model}` in its command stands for the run's model.

    `behind` names a class in a file beside this one, as `file:Class`. The server then stands behind
    a proxy with that class as its handler.
    """
    command = [str(VLLM_PYTHON), "-m", "vllm.entrypoints.openai.api_server", "--model", "{model}"]
    command += ["--host", "127.0.0.1", "--enforce-eager", "--dtype", "bfloat16"]
    command += ["--distributed-executor-backend", "uni", "--trust-request-mm-kwargs", *flags]
    if behind:
        command = [sys.executable, str(_PROXY), behind, "{port}", *command]
    else:
        command += ["--port", "{port}"]
    return Target("server", "openai", options={"command": command}, env=_ENV)
