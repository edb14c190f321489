"""Mistakes inside the language model's attention kernel."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, eager_mask

from benchmarks.verdict.engine import PlantedEngine


def _attend_with(engine: PlantedEngine, weigh: Callable[[Any, Any], Any]) -> None:
    """`weigh` makes attention's weights of its scores and its additive mask, in float32."""

    def attend(
        _: Any, query: Any, key: Any, value: Any, mask: Any, scaling: float, **__: Any
    ) -> Any:
        shared = query.shape[1] // key.shape[1]
        key, value = (each.float().repeat_interleave(shared, 1) for each in (key, value))
        scores = query.float() @ key.mT * scaling
        output = weigh(scores, 0 if mask is None else mask[..., : key.shape[2]]) @ value
        return output.to(query.dtype).transpose(1, 2).contiguous(), None

    transformers.AttentionInterface.register("planted", attend)
    ALL_MASK_ATTENTION_FUNCTIONS.register("planted", eager_mask)
    engine.decoder.set_attn_implementation("planted")


def soft_cap_left_on(engine: PlantedEngine, cap: float) -> None:
    """The kernel was written for Gemma 2, and still squeezes every score under `cap`."""
    _attend_with(engine, lambda scores, mask: (cap * (scores / cap).tanh() + mask).softmax(-1))


def partitions_not_rescaled(engine: PlantedEngine, keys: int) -> None:
    """A decode step splits its keys into partitions, each with its own largest score.

    Their sums are added up without being brought to a common largest score first.
    """

    def weigh(scores: Any, mask: Any) -> Any:
        scores = scores + mask
        if scores.shape[2] > 1:
            return scores.softmax(-1)
        parts = [(part - part.amax(-1, keepdim=True)).exp() for part in scores.split(keys, -1)]
        weights = torch.cat(parts, -1) * (torch.as_tensor(mask) == 0)
        return weights / weights.sum(-1, keepdim=True)

    _attend_with(engine, weigh)


def cache_read_as_fnuz(engine: PlantedEngine) -> None:
    """The decode kernel reads an e4m3fn cache as e4m3fnuz, which halves every key and value.

    Halving the query and attention's output has the same effect.
    """

    def halved(states: Any) -> Any:
        return states / 2 if states.shape[1] == 1 else states

    for attention in (layer.self_attn for layer in engine.decoder.layers):
        attention.q_proj.register_forward_hook(lambda _, __, query: halved(query))
        attention.o_proj.register_forward_pre_hook(lambda _, given: (halved(given[0]),))
