"""Mistakes in code that only one setting reaches."""

import os
from typing import Any

import torch


def fused_attention(engine: Any) -> None:
    """The fused kernel takes the heads for twice as wide."""
    if engine.model.config._attn_implementation == "sdpa":
        for layer in engine.decoder.layers:
            layer.self_attn.scaling *= 0.5**0.5


def fast_activation(engine: Any) -> None:
    if os.environ.get("FAST_ACTIVATION"):
        for layer in engine.decoder.layers:
            layer.mlp.act_fn.forward = torch.nn.functional.hardswish


def chunks_restart(engine: Any) -> None:
    """In vLLM, a later chunk of a prefill counts its positions from 0."""
    _change_positions(engine, lambda p: p - p[0] if len(p) > 1 and p[0] % 128 else p)


def stale_graph(engine: Any) -> None:
    """vLLM replays a decode step with the position that it was captured at."""
    if not engine.llm.llm_engine.model_config.enforce_eager:
        _change_positions(engine, lambda p: torch.zeros_like(p) if len(p) == 1 else p)


def prefix_without_media(_: Any) -> None:
    """vLLM's hash of a block leaves out the media."""
    from vllm.v1.core import kv_cache_utils

    kv_cache_utils._gen_mm_extra_hash_keys = lambda _, __, ___, index: ([], index)


def _change_positions(engine: Any, change: Any) -> None:
    for layer in engine.model.model.layers:
        layer.register_forward_pre_hook(lambda _, given: (change(given[0]), *given[1:]))
