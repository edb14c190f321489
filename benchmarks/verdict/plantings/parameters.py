"""Faults in how real vLLM's sampler reads a request's parameters, and in how it draws.

They leave the model and its raw logprobs as they are.
"""

from dataclasses import replace
from typing import Any

import torch
from vllm.v1.engine import detokenizer
from vllm.v1.sample.logits_processor import builtin
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

from benchmarks.verdict.plantings.more_sampler import processor_of
from benchmarks.verdict.plantings.serving import around, runner_of


def presence_and_frequency_swapped(engine: Any) -> None:
    """The kernel gets presence_penalty and frequency_penalty in each other's places."""

    def penalise(original: Any, logits: Any, metadata: Any, *rest: Any) -> Any:
        swapped = replace(
            metadata,
            presence_penalties=metadata.frequency_penalties,
            frequency_penalties=metadata.presence_penalties,
        )
        return original(logits, swapped, *rest)

    around(runner_of(engine).sampler, "apply_penalties", penalise)


def logit_bias_after_temperature(engine: Any) -> None:
    """A random request's logit_bias is added after the temperature, and so is not divided by it."""
    batch = runner_of(engine).input_batch
    processor = processor_of(engine, builtin.LogitBiasLogitsProcessor)

    def add(logits: Any) -> Any:
        if processor.biases:
            rows, _ = processor.logits_slice
            temperatures = batch.temperature_cpu_tensor[rows]
            scales = torch.where(temperatures > 1e-5, temperatures, 1.0)
            logits[processor.logits_slice] += processor.bias_tensor * scales
        return logits

    processor.apply = add


def min_tokens_counts_the_end(engine: Any) -> None:
    """min_tokens counts the token that is being drawn, so an answer can end one token early."""

    def add(original: Any, *arguments: Any) -> Any:
        if (state := original(*arguments)) is None:
            return None
        least, *rest = state
        return least - 1, *rest

    around(processor_of(engine, builtin.MinTokensLogitsProcessor), "add_request", add)


def largest_top_k_of_the_batch(engine: Any) -> None:
    """The kernel takes one top_k, so all rows that have any get the largest of them."""

    def draw(original: Any, logits: Any, generators: Any, top_k: Any, top_p: Any) -> Any:
        if top_k is not None and (has_one := top_k < logits.shape[1]).any():
            top_k = torch.where(has_one, top_k[has_one].max(), top_k)
        return original(logits, generators, top_k, top_p)

    around(runner_of(engine).sampler.topk_topp_sampler, "forward", draw)


def noise_multiplied(engine: Any) -> None:
    """The probabilities are multiplied by exponential noise, and not divided by it.

    That is Gumbel noise with the wrong sign. It is right for two tokens, but among more it draws
    the unlikely ones too rarely.
    """

    def draw(logits: Any, generators: Any, top_k: Any, top_p: Any) -> Any:
        noise = torch.empty_like(logits).exponential_()
        for row, generator in generators.items():
            noise[row].exponential_(generator=generator)
        return (apply_top_k_top_p(logits, top_k, top_p).softmax(-1) * noise).argmax(-1), None

    runner_of(engine).sampler.topk_topp_sampler.forward = draw


def stop_string_left_in_text(engine: Any) -> None:
    """An answer ends at its stop string, but its text is cut after the string and not before it."""

    def search(original: Any, **arguments: Any) -> Any:
        return original(**arguments | {"include_in_output": True})

    around(detokenizer, "check_stop_strings", search)
