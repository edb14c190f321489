"""What a model's tower gives its language model for one piece of media."""

import contextlib
from typing import Any

import numpy as np
import torch

from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.codec import Array


class _Embedded(Exception):
    """Ends the pass before the language model."""


def embeddings_of(model: Any, prompter: Prompter, inputs: dict[str, Any]) -> dict[str, Array]:
    seen = []

    def intercept(_: Any, __: Any, kwargs: dict[str, Any]) -> None:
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
