"""Translates `--lora` into vLLM's arguments and requests."""

import json
from pathlib import Path
from typing import Any

from vllm.lora.request import LoRARequest

from mm_conformance.protocol.engine import Setup, SetupError
from mm_conformance.protocol.query import Query

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def arguments_for(setup: Setup) -> dict[str, Any]:
    """Return the `vllm.LLM` arguments that enable the setup's LoRA adapter, if there is one.

    The result is empty without an adapter. Raise `SetupError` if the adapter's config cannot be
    read.
    """
    if not setup.lora:
        return {}
    try:
        config = json.loads(Path(setup.lora, "adapter_config.json").read_bytes())
        rank = max([config["r"], *(config.get("rank_pattern") or {}).values()])
    except (OSError, ValueError, KeyError) as error:
        raise SetupError(f"--lora: {error}. Give an adapter as PEFT saves one.") from error
    return {"enable_lora": True, "max_lora_rank": next((r for r in _RANKS if r >= rank), rank)}


def request_for(setup: Setup, query: Query) -> Any:
    """Return the `LoRARequest` for the setup's LoRA adapter, or None if `query.lora` is false."""
    return LoRARequest("adapter", 1, setup.lora) if query.lora else None
