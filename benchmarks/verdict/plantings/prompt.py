"""Mistakes in putting the prompt together."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from benchmarks.verdict.engine import PlantedEngine, wrap
from mm_conformance.engines import Message, Query


def _change_ids(engine: PlantedEngine, change: Callable[[Any], Any]) -> None:
    def encode(original: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = original(*args, **kwargs)
        for name in ("input_ids", "attention_mask"):
            inputs[name] = change(inputs[name])
        return inputs

    wrap(engine.prompter, "encode", encode)


def start_doubled(engine: PlantedEngine) -> None:
    _change_ids(engine, lambda ids: torch.cat([ids[:, :1], ids], dim=1))


def end_lost(engine: PlantedEngine, tokens: int) -> None:
    _change_ids(engine, lambda ids: ids[:, :-tokens])


def newline_added(engine: PlantedEngine) -> None:
    """Before each text, as when parts are joined by lines."""

    def joined(message: Message) -> Message:
        parts = (f"\n{part}" if isinstance(part, str) else part for part in message.parts)
        return replace(message, parts=tuple(parts))

    engine.change_queries(lambda query: replace(query, messages=tuple(map(joined, query.messages))))


def images_first(engine: PlantedEngine) -> None:
    def moved(message: Message) -> Message:
        return replace(message, parts=tuple(sorted(message.parts, key=lambda p: type(p) is str)))

    engine.change_queries(lambda query: replace(query, messages=tuple(map(moved, query.messages))))


def images_reversed(engine: PlantedEngine) -> None:
    def reverse(query: Query) -> Query:
        return replace(query, media=query.media[::-1])

    engine.change_queries(reverse)
