"""Mistakes that begin after the prefill."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.verdict.engine import PlantedEngine, wrap


def _change_positions(engine: PlantedEngine, change: Callable[[Any, int], Any]) -> None:
    prompt_length = 0

    def rotary(original: Any, states: Any, position_ids: Any) -> Any:
        nonlocal prompt_length
        if states.shape[1] > 1:
            prompt_length = states.shape[1]
            return original(states, position_ids)
        return original(states, change(position_ids, prompt_length))

    wrap(engine.decoder.rotary_emb, "forward", rotary)


def position_offset_lost(engine: PlantedEngine) -> None:
    _change_positions(engine, lambda positions, prompt_length: positions - prompt_length)


def position_shifted(engine: PlantedEngine, shift: int) -> None:
    _change_positions(engine, lambda positions, _: positions + shift)


def position_stuck(engine: PlantedEngine) -> None:
    """At the first decode step's, as when a captured graph's input is not renewed."""
    _change_positions(engine, lambda positions, prompt_length: positions.clamp(max=prompt_length))


def window(engine: PlantedEngine, tokens: int) -> None:
    """A decode step of a single request sees only the latest keys."""

    def narrow(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if kwargs["inputs_embeds"].shape[1] > 1:
            return None
        mask = torch.ones(1, kwargs["cache"].get_seq_length() + 1, dtype=torch.long)
        mask[:, :-tokens] = 0
        return args, {**kwargs, "attention_mask": mask}

    engine.decoder.register_forward_pre_hook(narrow, with_kwargs=True)


def stale_block_start(engine: PlantedEngine, block: int) -> None:
    """The first slot of each new block keeps what the block before had there."""

    def after_step(_: Any, __: Any, kwargs: dict[str, Any], ___: Any) -> None:
        cache = kwargs["cache"]
        last = cache.get_seq_length() - 1
        if kwargs["inputs_embeds"].shape[1] == 1 and last and last % block == 0:
            for layer in cache.layers:
                for store in (layer.keys, layer.values):
                    store[:, :, last] = store[:, :, last - block]

    engine.decoder.register_forward_hook(after_step, with_kwargs=True)


def cross_attention_lost(engine: PlantedEngine) -> None:
    def silence(_: Any, __: Any, output: Any) -> Any:
        return (torch.zeros_like(output[0]), *output[1:]) if output[0].shape[1] == 1 else None

    for layer in engine.decoder.layers:
        layer.encoder_attn.register_forward_hook(silence)
