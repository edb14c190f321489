"""Mistakes in putting the prompt together."""

from dataclasses import replace
from typing import Any

import torch

from benchmarks.verdict.engine import PlantedEngine, wrap
from mm_conformance.engines import Message, Query


def start_doubled(engine: PlantedEngine) -> None:
    def encode(original: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = original(*args, **kwargs)
        for name in ("input_ids", "attention_mask"):
            inputs[name] = torch.cat([inputs[name][:, :1], inputs[name]], dim=1)
        return inputs

    wrap(engine.prompter, "encode", encode)


def images_first(engine: PlantedEngine) -> None:
    def moved(message: Message) -> Message:
        return replace(message, parts=tuple(sorted(message.parts, key=lambda p: type(p) is str)))

    engine.change_queries(lambda query: replace(query, messages=tuple(map(moved, query.messages))))


def images_reversed(engine: PlantedEngine) -> None:
    def reverse(query: Query) -> Query:
        return replace(query, media=query.media[::-1])

    engine.change_queries(reverse)
