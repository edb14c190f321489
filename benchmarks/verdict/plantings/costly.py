"""Mistakes that only `@extended` and users' own requests trigger."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from benchmarks.verdict.engine import PlantedEngine, wrap
from mm_conformance.engines import Answer, Media, Query


def later_windows_silent(engine: PlantedEngine, seconds: int) -> None:
    def first_window(item: Media) -> Media:
        data = item.data.copy()
        data[:, int(seconds * item.rate) :] = 0
        return replace(item, data=data)

    engine.change_media(first_window)


def positions_restart(engine: PlantedEngine, chunk: int) -> None:
    """In each chunk of a prefill."""
    wrap(
        engine.decoder.rotary_emb,
        "forward",
        lambda rotary, x, position_ids: rotary(x, position_ids % chunk),
    )


def resumed_wrongly(engine: PlantedEngine, pool: int) -> None:
    """Once the batch outgrows the pool, its last request is computed again without its end."""

    def preempt(cache: Any, rows: int) -> None:
        if rows > 1 and rows * (cache.get_seq_length() - 1) <= pool < rows * cache.get_seq_length():
            for layer in cache.layers:
                layer.keys[-1, :, -16:], layer.values[-1, :, -16:] = 0, 0

    _after_each_step(engine, preempt)


def padding_writes_to_the_cache(engine: PlantedEngine) -> None:
    """Where a batch is padded to a power of two, the padding takes the last request's slot."""

    def overwrite(cache: Any, rows: int) -> None:
        if rows & (rows - 1):
            for layer in cache.layers:
                layer.values[-1, :, -1] = 0

    _after_each_step(engine, overwrite)


def key_without(engine: PlantedEngine, what: str) -> None:
    """A cache whose key leaves out the `shape`, `options`, `order` or `adapter`."""
    seen: dict[object, Query] = {}

    def cached(query: Query) -> Query:
        contents = [item.data.tobytes() for item in query.media]
        key = {
            "contents": tuple(sorted(contents)),
            "order": tuple(contents),
            "shape": tuple(sorted(item.data.shape for item in query.media)),
            "options": repr((query.processor_options, query.tiles)),
            "adapter": query.lora,
            "text": query.for_the_template + repr(query.messages),
        }
        first = seen.setdefault(tuple(part for name, part in key.items() if name != what), query)
        return replace(first, max_tokens=query.max_tokens, ignore_eos=query.ignore_eos)

    engine.change_queries(cached)


def adapter_stays_on(engine: PlantedEngine) -> None:
    engine.change_queries(lambda query: replace(query, lora=True))


def switches_ignored(engine: PlantedEngine) -> None:
    engine.change_queries(lambda query: replace(query, chat_template_kwargs={}))


def each_token_decoded_alone(engine: PlantedEngine) -> None:
    def spelt(answer: Answer) -> Answer:
        pieces = engine.prompter.tokenizer.batch_decode(
            [[t] for t in answer.tokens], skip_special_tokens=True
        )
        return replace(answer, text="".join(pieces))

    wrap(engine, "generate", lambda generate, queries: list(map(spelt, generate(queries))))


def _after_each_step(engine: PlantedEngine, change: Callable[[Any, int], None]) -> None:
    def after_step(_: Any, __: Any, kwargs: dict[str, Any], ___: Any) -> None:
        inputs = next(
            kwargs[n] for n in ("inputs_embeds", "input_ids") if torch.is_tensor(kwargs.get(n))
        )
        if inputs.shape[1] == 1:
            change(kwargs["cache"], len(inputs))

    engine.decoder.register_forward_hook(after_step, with_kwargs=True)
