"""Loads and runs a model that takes media with mlx-vlm, whose own processor prepares the media."""

import contextlib
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import mlx_vlm
import numpy as np
from mlx_vlm.generate import generate_step
from mlx_vlm.utils import prepare_inputs
from PIL import Image

from mm_conformance.engines.mlx import layers
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.engine import Answer, Setup
from mm_conformance.protocol.greedy import Transcript
from mm_conformance.protocol.query import Query

_POSITIONAL = ("input_ids", "pixel_values", "attention_mask")


class Library:
    """Answers requests one at a time with mlx-vlm's own generator."""

    def __init__(self, setup: Setup, prefill_step_size: int) -> None:
        self.model, self._processor = mlx_vlm.load(setup.model, **setup.hub_options)
        self._top_k, self._prefill_step_size = setup.top_k, prefill_step_size

    def generate(self, prompter: Prompter, queries: Sequence[Query]) -> list[Answer]:
        return [self._answer(prompter, query) for query in queries]

    def hidden_states(self, prompter: Prompter, query: Query, tokens: Sequence[int]) -> list[Array]:
        inputs = self._inputs(prompter, query)
        ids, pixels, mask = (inputs.pop(name, None) for name in _POSITIONAL)
        ids = mx.array([[*ids[0].tolist(), *tokens]], ids.dtype)
        mask = None if mask is None else mx.ones(ids.shape, mask.dtype)
        settings = {"max_tokens": 1, "temperature": 0, "prefill_step_size": self._prefill_step_size}
        steps = generate_step(ids, self.model, pixels, mask, **settings, **inputs)
        stack = self.model.language_model.layers
        return layers.hidden_states(stack, ids.shape[1], lambda: list(steps))

    def _answer(self, prompter: Prompter, query: Query) -> Answer:
        inputs = self._inputs(prompter, query)
        ids, pixels, mask = (inputs.pop(name, None) for name in _POSITIONAL)
        transcript = Transcript(query, ids[0].tolist(), prompter.end_ids, self._top_k)
        settings = {
            "max_tokens": query.max_tokens,
            "temperature": 0,
            "prefill_step_size": self._prefill_step_size,
        }
        for token, logprobs in generate_step(ids, self.model, pixels, mask, **settings, **inputs):
            transcript.add(np.array(logprobs.astype(mx.float32)), token)
            if transcript.stop:
                break
        return transcript.answer(batched=False)

    def _inputs(self, prompter: Prompter, query: Query) -> dict[str, Any]:
        """Return the model's inputs as mlx-vlm prepares them.

        Its processors drop most options of a single call, so those are set on the image processor.
        """
        text, options = prompter.text(query), prompter.options(query)
        options |= options.pop("images_kwargs", {})
        scaler = getattr(self._processor, "image_processor", None)
        with contextlib.ExitStack() as settings:
            for name in (name for name in options if hasattr(scaler, name)):
                settings.enter_context(patch.object(scaler, name, options[name]))
            inputs = prepare_inputs(
                self._processor,
                images=[Image.fromarray(item.data) for item in query.media_of("image")] or None,
                prompts=text,
                image_token_index=getattr(self.model.config, "image_token_index", None),
                add_special_tokens=prompter.adds_special_tokens(text),
                **options,
            )
        return dict(inputs)
