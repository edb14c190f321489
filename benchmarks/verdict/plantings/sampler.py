"""Faults in real vLLM's sampler. They leave the model and its raw logprobs as they are."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from vllm.v1.sample import rejection_sampler
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

from benchmarks.verdict.plantings.serving import around, runner_of


def changing(engine: Any, change: Callable[[Any], dict[str, Any]]) -> None:
    """Have the sampler draw with other metadata in any batch that has a random request."""

    def sample(original: Any, logits: Any, metadata: Any, *rest: Any, **more: Any) -> Any:
        changed = metadata if metadata.all_greedy else replace(metadata, **change(metadata))
        return original(logits, changed, *rest, **more)

    around(runner_of(engine).sampler, "sample", sample)


def _heating(engine: Any, change: Callable[[Any], Any]) -> None:
    def changed(metadata: Any) -> dict[str, Any]:
        own = metadata.temperature
        return {"temperature": torch.where(own > 1e-5, change(own), own), "all_random": False}

    changing(engine, changed)


def mended_speculation(engine: Any) -> None:
    """Mend two real faults, which makes this the one planting that leaves vLLM healthy.

    On a CPU without Triton, vLLM 0.32.0 verifies drafts with a temperature, top_k and top_p that it
    reads from unwritten memory (vllm-project/vllm#55005). And its top_k crashes at a step that has
    no draft.
    """

    def expanded(values: Any, ends: Any, _: int, replace_from: int = 0, replace_to: int = 0) -> Any:
        values = torch.where(values == replace_from, replace_to, values).to(values.dtype)
        return values.repeat_interleave(ends.diff(prepend=ends.new_zeros(1)))

    def constrain(original: Any, logits: Any, *rest: Any) -> Any:
        return original(logits, *rest) if len(logits) else logits

    rejection_sampler.expand_batch_to_tokens = expanded
    around(rejection_sampler, "apply_sampling_constraints", constrain)


def greedy(engine: Any) -> None:
    _heating(engine, torch.zeros_like)


def temperature_ignored(engine: Any) -> None:
    _heating(engine, torch.ones_like)


def temperature_twice(engine: Any) -> None:
    _heating(engine, torch.square)


def a_tenth_colder(engine: Any) -> None:
    _heating(engine, lambda own: 0.9 * own)


def a_fifth_greedy(engine: Any) -> None:
    _heating(engine, lambda own: own * (torch.rand_like(own) > 0.2))


def top_p_ignored(engine: Any) -> None:
    changing(engine, lambda _: {"top_p": None})


def top_k_less_one(engine: Any) -> None:
    changing(engine, lambda m: {} if m.top_k is None else {"top_k": (m.top_k - 1).clamp(min=1)})


def _hidden_top_k(engine: Any, most: int) -> None:
    def changed(metadata: Any) -> dict[str, Any]:
        limit = torch.full_like(metadata.temperature, most, dtype=torch.int32)
        return {"top_k": limit if metadata.top_k is None else torch.minimum(metadata.top_k, limit)}

    changing(engine, changed)


def hidden_top_k_of_20(engine: Any) -> None:
    _hidden_top_k(engine, 20)


def hidden_top_k_of_50(engine: Any) -> None:
    _hidden_top_k(engine, 50)


def top_p_before_temperature(engine: Any) -> None:
    def sample(original: Any, logits: Any, metadata: Any, *rest: Any, **more: Any) -> Any:
        logits = apply_top_k_top_p(logits, metadata.top_k, metadata.top_p)
        return original(logits, replace(metadata, top_p=None), *rest, **more)

    around(runner_of(engine).sampler, "sample", sample)


def crossing_token_dropped(engine: Any) -> None:
    """top_p keeps the tokens whose own cumulative probability is within it, and the best one."""

    def draw(original: Any, logits: Any, generators: Any, top_k: Any, top_p: Any) -> Any:
        if top_p is not None:
            logits = apply_top_k_top_p(logits, top_k, None)
            ordered, order = logits.sort(descending=True)
            is_past = (ordered.softmax(-1).cumsum(-1) > top_p[:, None]) & (top_p[:, None] < 1)
            is_past[:, 0] = False
            logits = logits.scatter(1, order, ordered.masked_fill(is_past, float("-inf")))
        return original(logits, generators, top_k, None)

    around(runner_of(engine).sampler.topk_topp_sampler, "forward", draw)


def speculation_ignores_temperature(engine: Any) -> None:
    """Drafts are verified at the temperature 1. The other steps are right."""

    def constrain(original: Any, logits: Any, counts: Any, metadata: Any) -> Any:
        if not metadata.all_greedy:
            metadata = replace(metadata, temperature=(metadata.temperature > 0).float())
        return original(logits, counts, metadata)

    around(rejection_sampler, "apply_sampling_constraints", constrain)


def neighbours_penalties(engine: Any) -> None:
    """Each row of a batch is penalised with the numbers of the row before it."""

    def penalise(original: Any, logits: Any, metadata: Any, *rest: Any) -> Any:
        names = "presence_penalties", "frequency_penalties", "repetition_penalties"
        rolled = {name: getattr(metadata, name).roll(1) for name in names}
        return original(logits, replace(metadata, **rolled), *rest)

    around(runner_of(engine).sampler, "apply_penalties", penalise)


def one_stream_for_a_batch(engine: Any) -> None:
    """All rows without a seed get the same Gumbel noise at each step."""

    def draw(original: Any, logits: Any, generators: Any, top_k: Any, top_p: Any) -> Any:
        seed = int(torch.randint(2**31, ()))
        shared = {row: torch.Generator().manual_seed(seed) for row in range(len(logits))}
        return original(logits, shared | generators, top_k, top_p)

    around(runner_of(engine).sampler.topk_topp_sampler, "forward", draw)
