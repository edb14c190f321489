"""Starts `vllm.LLM` on the card that was asked for, and names an option that it rejects."""

import dataclasses
import inspect
import multiprocessing.connection
import os
import threading
from typing import Any

import vllm
from vllm.platforms import current_platform

from mm_conformance.engines.vllm import release
from mm_conformance.protocol.engine import SetupError

_LISTS_OF_CARDS = ("VISIBLE_DEVICES", "VISIBLE_CHIPS", "VISIBLE_MODULES", "AFFINITY_MASK")
# Time for vLLM to raise an error of its own, which says more.
_GRACE_SECONDS = 3


def choose_cards(first: str, options: dict[str, Any]) -> None:
    """Hides those before `first`, since vLLM takes no index and begins with card 0."""
    variable = str(current_platform.device_control_env_var)
    if not first.isdecimal() or not variable.endswith(_LISTS_OF_CARDS):
        raise SetupError(
            f"--device: this vLLM cannot be given card {first}. Leave the index out, and choose "
            "with the vendor's variable in --engine-env."
        )
    count = 1
    for kind in ("tensor", "pipeline", "data"):
        count *= int(options.get(f"{kind}_parallel_size", 1))
    wanted = range(int(first), int(first) + count)
    visible = (os.environ.get(variable) or ",".join(map(str, range(wanted.stop)))).split(",")
    if wanted.stop > len(visible):
        raise SetupError(
            f"--device: {variable} has no card {wanted[-1]}. Count from 0 among those."
        )
    # On ROCm, vLLM wants the two to agree.
    for name in {variable, *{"HIP_VISIBLE_DEVICES"} & set(os.environ)}:
        os.environ[name] = ",".join(visible[index] for index in wanted)


def start(arguments: dict[str, Any]) -> Any:
    try:
        return vllm.LLM(**arguments)
    except (TypeError, ValueError, release.rejection()) as error:
        known = {*release.options(), *inspect.signature(vllm.LLM.__init__).parameters}
        if unknown := [name for name in arguments if name not in known and name in str(error)]:
            raise SetupError(
                f"--engine-option: vLLM {vllm.__version__} does not know {unknown[0]!r}. "
                "Give an argument of vllm.LLM."
            ) from error
        if isinstance(error, TypeError) and (wrong := _not_numbers(arguments)):
            raise SetupError(
                f"--engine-option: vLLM takes a number for {wrong[0]!r}. Give one."
            ) from error
        if not type(error).__name__.endswith("ValidationError"):
            raise
        raise SetupError(f"--engine-option: vLLM rejects its options. {error}") from error


def end_with_the_core(closing: threading.Event) -> None:
    """Ends this process when vLLM's core dies, for whose answer vLLM would wait for ever."""
    cores = {p.sentinel: p for p in multiprocessing.active_children() if "EngineCore" in p.name}

    def watch() -> None:
        dead = cores[multiprocessing.connection.wait(list(cores))[0]]  # type: ignore[index]
        if not closing.wait(_GRACE_SECONDS):
            print(f"vLLM's {dead.name} has died, with exit code {dead.exitcode}.", flush=True)
            os._exit(1)

    if cores:
        threading.Thread(target=watch, daemon=True).start()


def _not_numbers(arguments: dict[str, Any]) -> list[str]:
    """vLLM computes with some options before it validates them."""
    fields = dataclasses.fields(vllm.EngineArgs)
    numeric = [f.name for f in fields if f.type in (int, float, int | None, float | None)]
    return [name for name in numeric if not isinstance(arguments.get(name), int | float | None)]
