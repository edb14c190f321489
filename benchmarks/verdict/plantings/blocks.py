"""Faults in how real vLLM keeps KV blocks and buffers, which show only under load."""

import copy
from typing import Any

from vllm.v1.core.kv_cache_utils import get_block_hash

from benchmarks.verdict.plantings.serving import around, runner_of, scheduler_of

_WORKSPACE_TOKENS = 1024
# vLLM's own conditions for cascade attention on a GPU.
_CASCADE_REQUESTS, _CASCADE_TOKENS = 8, 256


def moved_row_loses_last_block(engine: Any) -> None:
    """A request that is moved into the row of a finished one takes all its blocks but the last.

    It goes on with whatever block the row's table had in that place.
    """
    (table,) = runner_of(engine).input_batch.block_table.block_tables

    def move(original: Any, source: int, target: int) -> None:
        last = table.num_blocks_per_row[source] - 1
        stale = table.block_table.np[target, last]
        original(source, target)
        table.block_table.np[target, last] = stale

    around(table, "move_row", move)


def evicted_block_stays_listed(engine: Any) -> None:
    """A cached block that is given to another request can still be found by its old hash.

    So once the pool has been used up, a prompt that comes again gets another prompt's KV.
    """
    pool = scheduler_of(engine).kv_cache_manager.block_pool
    stale: dict[Any, Any] = {}

    def evict(original: Any, block: Any) -> Any:
        if block.block_hash is not None:
            stale[get_block_hash(block.block_hash)] = block
        return original(block)

    def find(original: Any, block_hash: Any, *args: Any, **kwargs: Any) -> Any:
        if found := original(block_hash, *args, **kwargs):
            return found
        # A block that is being filled has no hash, and vLLM's own checks would stop at it.
        block = stale.get(block_hash)
        return [block] if block and block.block_hash is not None else None

    def reset(original: Any, *args: Any, **kwargs: Any) -> Any:
        stale.clear()
        return original(*args, **kwargs)

    around(pool, "_maybe_evict_cached_block", evict)
    around(pool, "get_cached_block", find)
    around(pool, "reset_prefix_cache", reset)


def workspace_wraps_around(engine: Any) -> None:
    """An MLP's workspace has 1,024 rows, so a step's later tokens get the first ones' results."""

    def wrap_around(_: Any, __: Any, output: Any) -> None:
        for rows in output.split(_WORKSPACE_TOKENS)[1:]:
            rows.copy_(output[: len(rows)])

    for layer in engine.model.model.layers:
        layer.mlp.register_forward_hook(wrap_around)


def abort_wipes_shared_blocks(engine: Any) -> None:
    """An aborted request's blocks are zeroed and uncached, even those that others still read."""
    scheduler, runner = scheduler_of(engine), runner_of(engine)
    manager = scheduler.kv_cache_manager

    def finish(original: Any, ids: Any, status: Any) -> Any:
        for request in scheduler.running:
            if request.request_id in ids:
                (blocks,) = manager.get_block_ids(request.request_id)
                manager.block_pool.evict_blocks(set(blocks))
                for cache in runner.kv_caches:
                    cache[blocks] = 0
        return original(ids, status)

    around(scheduler, "finish_requests", finish)


def cascade_drops_the_prefix(engine: Any) -> None:
    """Cascade attention splits off the blocks that a whole batch shares, and never merges them in.

    It is used in a decode step of at least 8 requests that share at least 256 tokens.
    """
    runner = runner_of(engine)
    size = runner.cache_config.block_size

    def build(original: Any, common_prefix_len: int, common_attn_metadata: Any, **more: Any) -> Any:
        step = copy.copy(common_attn_metadata)
        if step.num_reqs >= _CASCADE_REQUESTS and step.max_query_len == 1:
            table = step.block_table_tensor[:, : (int(step.seq_lens.min()) - 1) // size]
            shared = int((table == table[0]).all(0).cumprod(0).sum())
            if shared * size >= _CASCADE_TOKENS:
                step.block_table_tensor = step.block_table_tensor.roll(-shared, 1)
                step.seq_lens = step.seq_lens - shared * size
        return original(common_prefix_len, step, **more)

    around(runner.attn_groups[0][0].get_metadata_builder(), "build", build)
