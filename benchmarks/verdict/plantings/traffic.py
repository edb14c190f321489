"""Faults in real vLLM that show when requests follow, overlap or displace each other."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from vllm.v1.sample import rejection_sampler

from benchmarks.verdict.plantings.serving import around, runner_of, scheduler_of

_BUCKET_TOKENS = 256


def _change_steps(engine: Any, change: Callable[[Any], None]) -> None:
    """`change` replaces fields in a copy of what attention is told about each step."""

    def build(original: Any, common_prefix_len: int, common_attn_metadata: Any, **more: Any) -> Any:
        change(step := copy.copy(common_attn_metadata))
        return original(common_prefix_len, step, **more)

    around(runner_of(engine).attn_groups[0][0].get_metadata_builder(), "build", build)


def causal_mask_starts_top_left(engine: Any) -> None:
    """The prefill kernel aligns its causal mask with the first key, and not with the last.

    That is right for a whole prompt. The rest of one that is partly cached sees only its start.
    """

    def change(step: Any) -> None:
        new = step.query_start_loc.diff()
        step.seq_lens = torch.where(new > 1, new, step.seq_lens)

    _change_steps(engine, change)


def prefix_read_before_written(engine: Any) -> None:
    """A request finds blocks in the prefix cache that another one fills only in this very step.

    Nothing makes it wait, so it reads them empty. A burst that shares a new prefix does that.
    """
    runner = runner_of(engine)
    size = runner.cache_config.block_size
    empty = scheduler_of(engine).kv_cache_manager.block_pool.null_block.block_id
    for cache in runner.kv_caches:
        cache[empty] = 0

    def change(step: Any) -> None:
        table = step.block_table_tensor
        cached = (step.seq_lens - step.query_start_loc.diff()) // size
        is_cached = torch.arange(table.shape[1]) < cached[:, None]
        is_unwritten = torch.isin(table, step.slot_mapping // size)
        step.block_table_tensor = table.masked_fill(is_cached & is_unwritten, empty)

    _change_steps(engine, change)


def first_row_chooses_the_bucket(engine: Any) -> None:
    """A decode step runs the graph for its first row's length, rounded up to 256 tokens.

    It should be the longest row's. A longer request then attends to none of its later tokens.
    """

    def change(step: Any) -> None:
        if step.max_query_len == 1:
            buckets = -(-int(step.seq_lens[0]) // _BUCKET_TOKENS)
            step.seq_lens = step.seq_lens.clamp(max=buckets * _BUCKET_TOKENS)

    _change_steps(engine, change)


def answer_is_cached_unwritten(engine: Any) -> None:
    """Decoding keeps its KV in a buffer of its own, which is never copied to the request's blocks.

    The prefix cache lists those all the same, so the next turn of a conversation reads them empty.
    The blocks are zeroed as the request ends, which has the same effect.
    """
    scheduler, runner = scheduler_of(engine), runner_of(engine)
    size = runner.cache_config.block_size

    def free(original: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        (blocks,) = scheduler.kv_cache_manager.get_block_ids(request.request_id)
        decoded = blocks[-(-request.num_prompt_tokens // size) :]
        for cache in runner.kv_caches:
            cache[decoded] = 0
        return original(request, *args, **kwargs)

    around(scheduler, "_free_request", free)


def preempted_answer_starts_again(engine: Any) -> None:
    """A preempted request is queued again with only its prompt.

    Its client already has the start of the answer, and gets the whole answer after that.
    """
    size = runner_of(engine).cache_config.block_size

    def preempt(original: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        original(request, *args, **kwargs)
        request._output_token_ids.clear()
        del request._all_token_ids[request.num_prompt_tokens :]
        del request.block_hashes[request.num_prompt_tokens // size :]

    around(scheduler_of(engine), "_preempt_request", preempt)


def logprobs_of_the_first_rows(engine: Any) -> None:
    """If only some requests of a batch want logprobs, they get those of its first rows."""
    runner = runner_of(engine)
    batch = runner.input_batch

    def sample(original: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        if output.logprobs_tensors is not None:
            rows = [row for row, name in enumerate(batch.req_ids) if name in batch.num_logprobs]
            for table in output.logprobs_tensors[:3]:
                table[rows] = table[: len(rows)].clone()
        return output

    around(runner.sampler, "forward", sample)


def bonus_token_of_another_row(_: Any) -> None:
    """The token after a wholly accepted draft is looked up by the draft's number, not by its row.

    The two differ once a request without a draft stands before one that has a draft.
    """

    def verify(original: Any, drafts: Any, counts: list[int], *rest: Any, **more: Any) -> Any:
        *before, bonus, metadata = rest
        rows, taken = [row for row, count in enumerate(counts) if count], bonus.clone()
        taken[rows] = bonus[: len(rows)]
        return original(drafts, counts, *before, taken, metadata, **more)

    around(rejection_sampler, "rejection_sample", verify)
