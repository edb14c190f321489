"""Starts `vllm.LLM` on the requested card, explains rejected options, and watches vLLM's core."""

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
# After its core dies, vLLM gets this long to raise its own error, which is more informative.
_GRACE_SECONDS = 3


def choose_cards(first: str, options: dict[str, Any]) -> None:
    """Make only the cards that vLLM needs visible, starting at the card with the index `first`.

    vLLM takes no device index and always begins with card 0, so this sets a variable such as
    `CUDA_VISIBLE_DEVICES`. If the variable is set already, `first` counts among the cards that it
    lists. The parallel sizes in `options` give the number of cards. Raise `SetupError` if the
    variable lists too few cards, or the platform has no such variable.
    """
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
            f"--device: {variable} has no card {wanted[-1]}. The index counts from 0 among the "
            "cards that this variable lists."
        )
    # On ROCm, vLLM requires HIP_VISIBLE_DEVICES to agree with the platform's variable.
    for name in {variable, *{"HIP_VISIBLE_DEVICES"} & set(os.environ)}:
        os.environ[name] = ",".join(visible[index] for index in wanted)


def start(arguments: dict[str, Any]) -> Any:
    """Return `vllm.LLM(**arguments)`, which starts vLLM and loads the model.

    An unknown argument, a number of the wrong type or a failed validation raises `SetupError`.
    Other errors pass unchanged.
    """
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


def exit_when_core_dies(closing: threading.Event) -> None:
    """Start a thread that exits this process if vLLM's engine core process dies.

    vLLM would otherwise wait for the core's answer for ever. Nothing is started if the core is no
    child process. Set `closing` before a normal shutdown.
    """
    cores = {p.sentinel: p for p in multiprocessing.active_children() if "EngineCore" in p.name}

    def watch() -> None:
        dead = cores[multiprocessing.connection.wait(list(cores))[0]]  # type: ignore[index]
        if not closing.wait(_GRACE_SECONDS):
            print(f"vLLM's {dead.name} has died, with exit code {dead.exitcode}.", flush=True)
            os._exit(1)

    if cores:
        threading.Thread(target=watch, daemon=True).start()


def _not_numbers(arguments: dict[str, Any]) -> list[str]:
    """Return the names of the arguments that vLLM declares as numbers but that have other values.

    vLLM computes with some arguments before it validates them, so its error does not name them.
    """
    fields = dataclasses.fields(vllm.EngineArgs)
    numeric = [f.name for f in fields if f.type in (int, float, int | None, float | None)]
    return [name for name in numeric if not isinstance(arguments.get(name), int | float | None)]
