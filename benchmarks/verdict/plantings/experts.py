"""Mistakes in a mixture of experts. `layer` is one layer's number, or None for all."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from benchmarks.verdict.engine import PlantedEngine, wrap
from mm_conformance.families.routers import expert_blocks


def one_too_few(engine: PlantedEngine, layer: int | None = None) -> None:
    for router in _routers(engine, layer):
        router.top_k -= 1


def not_renormalised(engine: PlantedEngine) -> None:
    """The softmax is over all experts, and not over those that are taken."""

    def forward(original: Any, states: Any) -> Any:
        logits, weights, ids = original(states)
        return logits, logits.softmax(-1).gather(1, ids).to(weights), ids

    for router in _routers(engine):
        wrap(router, "forward", forward)


def swapped(engine: PlantedEngine, one: int, other: int) -> None:
    for block in _blocks(engine):
        for weight in block.experts.parameters():
            weight.data[[one, other]] = weight.data[[other, one]]


def dropped(engine: PlantedEngine, expert: int) -> None:
    for block in _blocks(engine):
        block.experts.down_proj.data[expert] = 0


def gate_and_up_swapped(engine: PlantedEngine, layer: int) -> None:
    for block in _blocks(engine, layer):
        weight = block.experts.gate_up_proj.data
        weight.copy_(weight.roll(weight.shape[1] // 2, 1))


def ids_sorted_apart(engine: PlantedEngine) -> None:
    """The ids are sorted for a grouped kernel, and their weights are not."""
    _change_choice(engine, lambda ids, weights: (ids.sort(1).values, weights))


def over_capacity(engine: PlantedEngine, factor: float) -> None:
    """Each expert takes `factor` times its even share of a step's tokens, and drops the rest."""

    def limited(ids: Any, weights: Any) -> Any:
        taken = torch.nn.functional.one_hot(ids).sum(1).cumsum(0).gather(1, ids)
        return ids, weights * (taken <= max(4, factor * ids.numel() / (ids.max() + 1)))

    _change_choice(engine, limited)


def router_of_the_layer_before(engine: PlantedEngine, layer: int) -> None:
    ((before,), (router,)) = _routers(engine, layer - 1), _routers(engine, layer)
    router.weight = before.weight


def shared_lost(engine: PlantedEngine) -> None:
    for block in _blocks(engine):
        block.shared_experts.down_proj.weight.data.zero_()


def bias_ignored(engine: PlantedEngine, layer: int | None = None) -> None:
    for router in _routers(engine, layer):
        router.e_score_correction_bias.zero_()


def groups_ignored(engine: PlantedEngine) -> None:
    for router in _routers(engine):
        router.topk_group = router.num_group


def scale_lost(engine: PlantedEngine) -> None:
    for router in _routers(engine):
        router.routed_scaling_factor = 1.0


def routing_untold(engine: PlantedEngine) -> None:
    """No mistake: it makes the engine a black box."""

    def generate(original: Any, queries: Any) -> Any:
        return [replace(answer, routing=None) for answer in original(queries)]

    wrap(engine, "generate", generate)


def _blocks(engine: PlantedEngine, layer: int | None = None) -> list[Any]:
    return [block for n, block in expert_blocks(engine.model).items() if layer in (None, n)]


def _routers(engine: PlantedEngine, layer: int | None = None) -> list[Any]:
    return [getattr(block, "router", None) or block.gate for block in _blocks(engine, layer)]


def _change_choice(engine: PlantedEngine, change: Callable[[Any, Any], Any]) -> None:
    for block in _blocks(engine):
        wrap(block.experts, "forward", lambda run, states, *choice: run(states, *change(*choice)))
