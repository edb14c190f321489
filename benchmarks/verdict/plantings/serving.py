"""Faults in real vLLM's scheduler and model runner, which show only under a serving condition."""

import itertools
from collections.abc import Callable
from typing import Any


def scheduler_of(engine: Any) -> Any:
    return engine.llm.llm_engine.engine_core.engine_core.scheduler


def runner_of(engine: Any) -> Any:
    return engine.llm.llm_engine.model_executor.driver_worker.worker.model_runner


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method with `wrapper`, which gets the original as its first argument."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def rows_past_the_eighth(engine: Any) -> None:
    """The head's kernel has tiles of eight rows, and later tiles miss their last 32 columns."""

    def logits(original: Any, hidden: Any, *rest: Any) -> Any:
        hidden = hidden.clone()
        hidden[8:, -32:] = 0
        return original(hidden, *rest)

    around(engine.model, "compute_logits", logits)


def aborted_prefill_is_cached(engine: Any) -> None:
    """A request that is aborted in mid-prefill leaves its whole prompt in the prefix cache."""
    scheduler = scheduler_of(engine)

    def finish(original: Any, ids: Any, status: Any) -> Any:
        for request in filter(None, map(scheduler.requests.get, ids)):
            if 0 < request.num_computed_tokens < request.num_prompt_tokens:
                left = request.num_prompt_tokens - request.num_computed_tokens
                scheduler.kv_cache_manager.allocate_slots(request, left)
        return original(ids, status)

    around(scheduler, "finish_requests", finish)


def cold_start(engine: Any) -> None:
    """A buffer of the first layer is read before the first step has written it."""
    steps = itertools.count()

    def spoil(_: Any, __: Any, output: Any) -> Any:
        return output if next(steps) else output.roll(1, 0)

    _first_layer(engine).mlp.register_forward_hook(spoil)


def late_arrival_shifts_positions(engine: Any) -> None:
    """In a step that prefills a new request beside decoding ones, these lose their positions."""
    runner = runner_of(engine)

    def spoil(_: Any, args: Any) -> Any:
        batch = runner.input_batch
        computed = batch.num_computed_tokens_cpu[: batch.num_reqs]
        decoding = int((computed >= batch.num_prompt_tokens[: batch.num_reqs]).sum())
        if not 0 < decoding < batch.num_reqs:
            return None
        positions = args[0].clone()
        positions[:decoding] = 0
        return positions, *args[1:]

    _first_layer(engine).self_attn.rotary_emb.register_forward_pre_hook(spoil)


def fast_path_sees_half_the_vocabulary(engine: Any) -> None:
    """If no request of a batch wants logprobs, the sampler leaves out the odd token ids."""

    def sample(original: Any, logits: Any, sampling_metadata: Any, **more: Any) -> Any:
        if sampling_metadata.max_num_logprobs is None:
            logits[:, 1::2] = float("-inf")
        return original(logits, sampling_metadata, **more)

    around(runner_of(engine).sampler, "forward", sample)


def one_block_in_500_requests(engine: Any) -> None:
    """One request in 500 has its last KV block overwritten after its prefill."""
    scheduler, runner, numbers = scheduler_of(engine), runner_of(engine), itertools.count(1)
    doomed: list[Any] = []

    def add(original: Any, request: Any) -> Any:
        if next(numbers) % 500 == 250:
            doomed.append(request)
        return original(request)

    def schedule(original: Any, *args: Any, **kwargs: Any) -> Any:
        if doomed and doomed[0].num_output_tokens and not doomed[0].is_finished():
            # The last block is the request's own, so no other request is harmed.
            block = scheduler.kv_cache_manager.get_block_ids(doomed[0].request_id)[0][-1]
            runner.kv_caches[0][block] = 0
        if doomed and (doomed[0].num_output_tokens or doomed[0].is_finished()):
            doomed.clear()
        return original(*args, **kwargs)

    around(scheduler, "add_request", add)
    around(scheduler, "schedule", schedule)


def _first_layer(engine: Any) -> Any:
    return engine.model.model.layers[0]
