"""Faults in real vLLM, each of which shows only under a serving condition."""

import time
from typing import Any

from benchmarks.verdict.plantings.serving import around, runner_of, scheduler_of

_LARGEST_EXACT_GRAPH, _GRAPH_STEP = 16, 8
_HASHED_TOKENS = 64
_IDLE_SECONDS = 1.0


def padding_overwrites_last_row(engine: Any) -> None:
    """The rows that pad a decode batch repeat the last real row's slot, and write zeros to it.

    There is a graph for every batch size up to 16. A larger batch is padded to a multiple of 8.
    """
    runner = runner_of(engine)

    def write(original: Any, layer: Any, key: Any, value: Any, *rest: Any) -> Any:
        rows = runner.input_batch.num_reqs
        if len(key) == rows > _LARGEST_EXACT_GRAPH and rows % _GRAPH_STEP:
            key, value = key.clone(), value.clone()
            key[-1] = value[-1] = 0
        return original(layer, key, value, *rest)

    for layer in engine.model.model.layers:
        around(layer.self_attn.attn.impl, "do_kv_cache_update", write)


def hash_covers_half_a_block(engine: Any) -> None:
    """The prefix cache hashes a block as if it had 64 tokens, although it has 128.

    So a prompt that departs from an earlier one in the second half of a block gets that one's KV.
    """
    from vllm.v1.core import kv_cache_utils

    def hash_block(original: Any, function: Any, parent: Any, tokens: Any, *rest: Any) -> Any:
        return original(function, parent, tokens[:_HASHED_TOKENS], *rest)

    around(kv_cache_utils, "hash_block_tokens", hash_block)


def one_token_prefill_is_a_decode(engine: Any) -> None:
    """A new request that has only one token to compute is taken for a decoding one.

    Its input is then read from the buffer of sampled tokens, which still holds 0. That takes a
    prompt that is one token longer than a whole number of blocks, all of which are cached.
    """
    runner = runner_of(engine)

    def prepare(original: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = original(step, *args, **kwargs)
        for request in step.scheduled_new_reqs:
            if 0 < request.num_computed_tokens == len(request.prompt_token_ids) - 1:
                row = runner.input_batch.req_id_to_index[request.req_id]
                runner.input_ids.gpu[runner.query_start_loc.np[row]] = 0
        return prepared

    around(runner, "_prepare_inputs", prepare)


def idle_release_keeps_hashes(engine: Any) -> None:
    """After a second without requests, the KV memory is released but the prefix cache is kept.

    The pages come back as zeros, which a later request with a cached prefix then attends to.
    """
    scheduler, runner = scheduler_of(engine), runner_of(engine)
    last_end = time.monotonic()

    def free(original: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal last_end
        last_end = time.monotonic()
        return original(*args, **kwargs)

    def add(original: Any, request: Any) -> Any:
        if not scheduler.requests and time.monotonic() - last_end >= _IDLE_SECONDS:
            # The other blocks are written before they are read, so zeroing them would only be slow.
            blocks = scheduler.kv_cache_manager.block_pool.blocks
            cached = [block.block_id for block in blocks if block.block_hash is not None]
            for cache in runner.kv_caches:
                cache[cached] = 0
        return original(request)

    around(scheduler, "_free_request", free)
    around(scheduler, "add_request", add)


def cached_images_come_last(engine: Any) -> None:
    """A step lists the features of requests that ran the encoder before those of the others.

    The placeholders are still filled in the order of the batch. So if a request whose images are
    all in the encoder's cache stands before one with a new image, they get each other's features.
    """
    runner = runner_of(engine)

    def items_in_step(name: str, step: Any) -> int:
        request = runner.requests[name]
        start = request.num_computed_tokens
        end = start + step.num_scheduled_tokens[name]
        places = (feature.mm_position for feature in request.mm_features)
        return sum(start < place.offset + place.length and place.offset < end for place in places)

    def gather(original: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
        features, mask = original(step, *args, **kwargs)
        owners = [
            name for name in runner.input_batch.req_ids for _ in range(items_in_step(name, step))
        ]
        owned = sorted(
            zip(owners, features, strict=True),
            key=lambda pair: pair[0] not in step.scheduled_encoder_inputs,
        )
        return [item for _, item in owned], mask

    around(runner, "_gather_mm_embeddings", gather)


def abort_drops_the_next_request(engine: Any) -> None:
    """An aborted decoding request is taken out of the running queue twice, by its index.

    The second removal hits the request behind it, which is never scheduled again and never ends.
    """
    scheduler = scheduler_of(engine)

    def finish(original: Any, ids: Any, status: Any) -> Any:
        before = list(scheduler.running)
        aborted = original(ids, status)
        for request in aborted:
            if request.num_output_tokens and request in before:
                index = before.index(request)
                del scheduler.running[index : index + 1]
        return aborted

    around(scheduler, "finish_requests", finish)
