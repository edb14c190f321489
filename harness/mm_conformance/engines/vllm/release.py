"""Finds out which features the installed vLLM has.

Vendors backport features, so this module inspects vLLM's code. The version number serves only to
refuse a release that is too old.
"""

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
    """Return the attribute `name` of a vLLM module, or None if this release lacks either."""
    try:
        return getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError:
        return None


def options() -> set[str]:
    """Return the names of the engine arguments that the installed vLLM accepts."""
    return {field.name for field in dataclasses.fields(vllm.EngineArgs)}


def takes(function: Any, argument: str) -> bool:
    """Return whether a function or class has a parameter called `argument`."""
    return argument in inspect.signature(function).parameters


def rejection() -> type[Exception]:
    """Return the exception class that the installed vLLM raises for a request that it rejects."""
    return offered("vllm.exceptions", "VLLMClientError") or ValueError


def can_fit_context() -> bool:
    """Return whether vLLM reads `max_model_len=-1` as the longest context that fits in memory."""
    return offered("vllm.engine.arg_utils", "human_readable_int_or_auto") is not None
