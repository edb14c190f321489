"""Mistakes by which a request takes something over from its batch, or from an earlier request."""

from dataclasses import replace
from typing import Any

import torch

from benchmarks.verdict.engine import PlantedEngine, wrap
from mm_conformance.engines import Media

# Whisper cuts its spectrogram off 8 decades below the peak, and then divides it by 4.
_FEATURE_RANGE = 2.0


def longest_rows_position(engine: PlantedEngine) -> None:
    """A decode step has one position for the whole batch, which is that of its longest row."""

    def rotary(original: Any, states: Any, position_ids: Any) -> Any:
        if states.shape[1] == 1:
            position_ids = position_ids.max().expand_as(position_ids)
        return original(states, position_ids)

    wrap(engine.decoder.rotary_emb, "forward", rotary)


def loudest_clips_floor(engine: PlantedEngine) -> None:
    """Each spectrogram's floor is set by the peak of the whole batch, and not by its own."""

    def encode(original: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = original(*args, **kwargs)
        features = inputs["input_features"]
        return inputs | {"input_features": features.clamp(min=features.max() - _FEATURE_RANGE)}

    wrap(engine.prompter, "encode", encode)


def clip_cached_by_first_frame(engine: PlantedEngine) -> None:
    """The key of a cached clip has its shape, and the pixels of only its first frame."""
    seen: dict[object, Any] = {}

    def cached(item: Media) -> Media:
        key = item.data.shape, item.data[0].tobytes()
        return replace(item, data=seen.setdefault(key, item.data))

    engine.change_media(lambda item: cached(item) if item.modality == "video" else item)


def prefix_one_too_long(engine: PlantedEngine) -> None:
    """A lone request reuses the last prompt's KV up to and including the first token that differs.

    The model is given the tokens that this KV was computed from, which has the same effect.
    """
    asked: list[int] = []
    computed: list[int] = []

    def reuse(_: Any, arguments: Any) -> Any:
        (ids,) = arguments
        if len(ids) > 1 or ids.shape[1] == 1:
            return None
        prompt = ids[0].tolist()
        pairs = enumerate(zip(prompt, asked, strict=False))
        common = next((n for n, (new, old) in pairs if new != old), len(prompt))
        reused = min(common + 1, len(asked), len(prompt) - 1)
        asked[:], computed[:] = prompt, computed[:reused] + prompt[reused:]
        return (torch.tensor([computed]),)

    engine.model.get_input_embeddings().register_forward_pre_hook(reuse)
