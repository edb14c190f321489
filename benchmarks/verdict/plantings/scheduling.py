"""Mistakes in batches and caches."""

from dataclasses import replace
from typing import Any

import torch

from benchmarks.verdict.engine import PlantedEngine, wrap
from mm_conformance.engines import Media, Query


def padding_unmasked(engine: PlantedEngine) -> None:
    def unmask(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, {**kwargs, "attention_mask": None}

    engine.decoder.register_forward_pre_hook(unmask, with_kwargs=True)


def features_leak(engine: PlantedEngine, tokens: int) -> None:
    """The last features of each image in a batch are its neighbour's."""

    def leak(_: Any, __: Any, features: Any) -> None:
        features[:, -tokens:] = features[:, -tokens:].roll(1, dims=0)

    engine.model.base_model.connector.register_forward_hook(leak)


def features_restart_at_chunks(engine: PlantedEngine, budget: int) -> None:
    """A batch shares `budget` tokens a step, and each chunk takes features from the start."""

    def merge(original: Any, input_ids: Any, **kwargs: Any) -> Any:
        merged = original(input_ids=input_ids, **kwargs)
        chunks = (torch.arange(input_ids.numel()) // budget).view_as(input_ids)
        slots = input_ids == engine.model.config.image_token_id
        for row, own, chunk_of in zip(merged, slots, chunks, strict=True):
            features = row[own]
            for chunk in chunk_of[own].unique():
                here = own & (chunk_of == chunk)
                row[here] = features[: int(here.sum())]
        return merged

    wrap(engine.model.base_model, "inputs_merger", merge)


def block_shared(engine: PlantedEngine, block: int) -> None:
    """After the prefill, the prompt's last block is the first request's for the whole batch."""

    def share(_: Any, __: Any, kwargs: dict[str, Any], ___: Any) -> None:
        if kwargs["inputs_embeds"].shape[1] > 1:
            for layer in kwargs["cache"].layers:
                for store in (layer.keys, layer.values):
                    store[1:, :, -block:] = store[:1, :, -block:]

    engine.decoder.register_forward_hook(share, with_kwargs=True)


def media_one_behind(engine: PlantedEngine) -> None:
    """A buffer for each size, which is read before it is written."""
    buffers: dict[object, Media] = {}

    def swap(item: Media) -> Media:
        held, buffers[item.data.shape] = buffers.get(item.data.shape, item), item
        return held

    engine.change_media(swap)


def media_cached_by_size(engine: PlantedEngine) -> None:
    seen: dict[object, Media] = {}
    engine.change_media(lambda item: seen.setdefault(item.data.shape, item))


def prefix_cached_without_media(engine: PlantedEngine) -> None:
    seen: dict[object, tuple[Media, ...]] = {}

    def cached(query: Query) -> Query:
        return replace(query, media=seen.setdefault(query.messages, query.media))

    engine.change_queries(cached)
