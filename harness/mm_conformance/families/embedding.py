"""Captures the embeddings that a model's tower, its media encoder, gives the language model."""

import contextlib
from typing import Any

import numpy as np
import torch

from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.engine import Refusal


class _Embedded(Exception):
    """Raised by a hook to stop the forward pass once the language model's input is captured."""


def embeddings_of(model: Any, prompter: Prompter, inputs: dict[str, Any]) -> dict[str, Array]:
    """Run the model as far as its language model, and return one request's media embeddings.

    `embeds` has a row for each placeholder token in the prompt. `grid_thw`, the media's size in
    patches, is included if the processor gives it.
    """
    seen = []

    def intercept(_: Any, __: Any, kwargs: dict[str, Any]) -> None:
        if kwargs.get("deepstack_visual_embeds") is not None:
            raise Refusal(
                "this model's encoder also feeds later layers, and embeddings would leave that "
                "out. Send the media itself"
            )
        seen.append(kwargs["inputs_embeds"][0])
        raise _Embedded

    with (
        torch.no_grad(),
        contextlib.suppress(_Embedded),
        model.get_decoder().register_forward_pre_hook(intercept, with_kwargs=True),
    ):
        model(**inputs)
    slots = np.isin(inputs["input_ids"][0].cpu().numpy(), list(prompter.placeholder_ids.values()))
    embeddings = {"embeds": seen[0].float().cpu().numpy()[slots]}
    grid = next((value for name, value in inputs.items() if name.endswith("grid_thw")), None)
    return embeddings if grid is None else {**embeddings, "grid_thw": grid.cpu().numpy()}
