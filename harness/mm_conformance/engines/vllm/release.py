"""What the installed vLLM offers. Vendors backport, so this asks it and not its version."""

import dataclasses
import importlib
import inspect
import re
from typing import Any

import vllm

from mm_conformance.protocol.engine import SetupError

_OLDEST = 0, 10


def refuse_if_too_old() -> None:
    found = tuple(map(int, re.findall(r"\d+", vllm.__version__)[:2]))
    # A build from a checkout with no tags calls itself 0.1.dev.
    if found < _OLDEST and "dev" not in vllm.__version__:
        raise SetupError(
            f"vLLM {vllm.__version__} is too old. Use 0.10 or newer, or its server with "
            "--engine openai."
        )


def offered(module: str, name: str) -> Any:
    """None if this release lacks it."""
    try:
        return getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError:
        return None


def options() -> set[str]:
    return {field.name for field in dataclasses.fields(vllm.EngineArgs)}


def takes(function: Any, argument: str) -> bool:
    return argument in inspect.signature(function).parameters


def rejection() -> type[Exception]:
    """What it raises for a request that it does not take."""
    return offered("vllm.exceptions", "VLLMClientError") or ValueError


def fits_the_context() -> bool:
    """Whether it takes a `max_model_len` of -1 as the longest that fits the card."""
    return offered("vllm.engine.arg_utils", "human_readable_int_or_auto") is not None
