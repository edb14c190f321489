"""Mistakes of a port that misses a convention of the model's template, tokenizer or encoder."""

import re
from typing import Any

import torch

from benchmarks.verdict.engine import PlantedEngine, wrap
from mm_conformance.engines import Query

_SYSTEM_TURN = re.compile(r"^<\|im_start\|>system\n.*?<\|im_end\|>\n", re.DOTALL)


def default_system_turn_lost(engine: PlantedEngine) -> None:
    """A built-in ChatML template replaces the model's, which has a default system turn."""

    def text(original: Any, query: Query) -> str:
        is_given = any(message.role == "system" for message in query.messages)
        return str(original(query)) if is_given else _SYSTEM_TURN.sub("", original(query))

    wrap(engine.prompter, "text", text)


def token_spelt_out(engine: PlantedEngine, token: str) -> None:
    """The tokenizer lacks this added token, and so cuts its text into ordinary pieces."""
    tokenizer = engine.prompter.tokenizer
    whole = tokenizer.convert_tokens_to_ids(token)
    pieces = [tokenizer.encode(part, add_special_tokens=False) for part in (token[0], token[1:])]
    spelling = [piece for part in pieces for piece in part]

    def encode(original: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = original(*args, **kwargs)
        rows = [
            [piece for each in ids[mask.bool()].tolist() for piece in spell(each)]
            for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
        ]
        return inputs | dict(tokenizer.pad({"input_ids": rows}, return_tensors="pt"))

    def spell(token_id: int) -> list[int]:
        return spelling if token_id == whole else [token_id]

    wrap(engine.prompter, "encode", encode)


def patch_positions_rounded_down(engine: PlantedEngine) -> None:
    """Each patch's coordinate falls just short of its bucket, so rows and columns go 0, 0, 1, 2."""
    embeddings = engine.encoder_to_change().embeddings
    side = embeddings.num_patches_per_side

    def forward(embed: Any, ids: Any) -> Any:
        return embed((ids // side - 1).clamp(min=0) * side + (ids % side - 1).clamp(min=0))

    wrap(embeddings.position_embedding, "forward", forward)


def layers_sorted_as_text(engine: PlantedEngine) -> None:
    """The tower's weights are loaded in the order of their names, which is 0, 1, 10, 11, 2."""
    layers = engine.encoder_to_change().encoder.layers
    weights = [[weight.data for weight in layer.parameters()] for layer in layers]
    for layer, source in zip(layers, sorted(range(len(layers)), key=str), strict=True):
        for weight, data in zip(layer.parameters(), weights[source], strict=True):
            weight.data = data


def sinusoids_interleaved(engine: PlantedEngine) -> None:
    """The audio encoder's positions alternate sines and cosines. All sines belong first."""
    table = engine.encoder_to_change().embed_positions.weight
    table.data = torch.stack(table.data.chunk(2, dim=1), dim=2).flatten(1)
