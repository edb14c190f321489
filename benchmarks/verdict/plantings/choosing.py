"""Faults in how real vLLM combines a request's parameters to choose its tokens and to end it.

They leave the model and its raw logprobs as they are.
"""

from dataclasses import replace
from typing import Any

import torch
from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer
from vllm.v1.sample.logits_processor import builtin
from vllm.v1.sample.ops import penalties
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker import gpu_model_runner

from benchmarks.verdict.plantings.more_sampler import processor_of
from benchmarks.verdict.plantings.sampler import changing
from benchmarks.verdict.plantings.serving import around, runner_of, scheduler_of


def penalties_count_the_prompt(_: Any) -> None:
    """presence_penalty and frequency_penalty count the prompt's tokens with the answer's."""

    def penalise(original: Any, logits: Any, prompts: Any, outputs: Any, *numbers: Any) -> Any:
        return original(logits, prompts, torch.cat([prompts, outputs], 1), *numbers)

    around(penalties, "apply_penalties", penalise)


def logit_bias_replaces_the_logit(engine: Any) -> None:
    """logit_bias is scattered into the logits, and not added to them."""
    processor = processor_of(engine, builtin.LogitBiasLogitsProcessor)

    def scatter(logits: Any) -> Any:
        if processor.biases:
            logits[processor.logits_slice] = processor.bias_tensor
        return logits

    processor.apply = scatter


def min_p_lost_beside_other_cuts(engine: Any) -> None:
    """A request with top_k or top_p goes to a fused kernel, which has no min_p."""

    def add(original: Any, request: Any) -> Any:
        parameters = request.sampling_params
        if parameters.top_k > 0 or parameters.top_p < 1:
            parameters.min_p = 0.0
        return original(request)

    around(scheduler_of(engine), "add_request", add)


def first_token_is_greedy(engine: Any) -> None:
    """The prefill returns its best token, and only the decode steps have a sampler."""
    batch = runner_of(engine).input_batch

    def change(metadata: Any) -> dict[str, Any]:
        is_first = torch.tensor([not tokens for tokens in batch.req_output_token_ids])
        return {"temperature": metadata.temperature.masked_fill(is_first, 0), "all_random": False}

    changing(engine, change)


def seed_zero_is_no_seed(engine: Any) -> None:
    """The seed is tested for its truth, so a request with the seed 0 gets no generator."""

    def add(original: Any, request: Any) -> Any:
        if not request.sampling_params.seed:
            request.generator = None
        return original(request)

    around(runner_of(engine).input_batch, "add_request", add)


def held_back_text_is_lost(_: Any) -> None:
    """The characters that might begin a stop string are held back, even when the answer ends.

    So the text of an answer that meets none of its stop strings lacks its last few characters.
    """

    def update(original: Any, detokenizer: Any, *args: Any, **kwargs: Any) -> Any:
        detokenizer.found = original(detokenizer, *args, **kwargs)
        return detokenizer.found

    def text(original: Any, detokenizer: Any, finished: bool, delta: bool) -> Any:
        return original(detokenizer, finished and bool(getattr(detokenizer, "found", "")), delta)

    around(BaseIncrementalDetokenizer, "update", update)
    around(BaseIncrementalDetokenizer, "get_next_output_text", text)


def grammar_after_the_cuts(engine: Any) -> None:
    """top_k and top_p cut the whole vocabulary, and the grammar's mask comes only after them.

    If that leaves nothing, the best token that the grammar allows is taken. The JSON stays valid,
    but has too little variety.
    """
    runner = runner_of(engine)
    before_and_masked: list[Any] = []

    def mask(original: Any, step: Any, grammars: Any, batch: Any, logits: Any) -> None:
        before = logits.to(torch.float32, copy=True)
        original(step, grammars, batch, logits)
        before_and_masked[:] = before, logits.isneginf()

    def sample(original: Any, logits: Any, metadata: Any, *rest: Any, **more: Any) -> Any:
        if before_and_masked and not metadata.all_greedy:
            before, is_masked = before_and_masked
            heat = torch.where(metadata.temperature > 0, metadata.temperature, 1)[:, None]
            whole = torch.where(is_masked, before, logits) / heat
            is_cut = apply_top_k_top_p(whole, metadata.top_k, metadata.top_p).isneginf()
            is_cut.scatter_(1, logits.argmax(1, keepdim=True), False)
            logits = logits.masked_fill(is_cut, float("-inf"))
            metadata = replace(metadata, top_k=None, top_p=None)
        before_and_masked.clear()
        return original(logits, metadata, *rest, **more)

    around(gpu_model_runner, "apply_grammar_bitmask", mask)
    around(runner.sampler, "sample", sample)


def stop_token_in_a_draft_missed(engine: Any) -> None:
    """Only the last token of a step can end an answer, so an accepted draft's stop token cannot."""
    scheduler = scheduler_of(engine)

    def update(original: Any, request: Any, tokens: list[int], *args: Any, **kwargs: Any) -> Any:
        longest = min(request.max_tokens, scheduler.max_model_len - request.num_prompt_tokens)
        del tokens[longest - request.num_output_tokens :]
        request.append_output_token_ids(tokens[:-1])
        _, has_stopped = original(request, tokens[-1:], *args, **kwargs)
        return tokens, has_stopped

    around(scheduler, "_update_request_with_output", update)
