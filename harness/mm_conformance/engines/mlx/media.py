"""Loads and runs a model that takes media with mlx-vlm, whose own processor prepares the media."""

from collections.abc import Sequence

import mlx.core as mx
import mlx_vlm
import numpy as np
from mlx_vlm.generate import generate_step
from mlx_vlm.utils import prepare_inputs
from PIL import Image

from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.engine import Answer, Setup
from mm_conformance.protocol.greedy import Transcript
from mm_conformance.protocol.query import Query


class Library:
    """Answers requests one at a time with mlx-vlm's own generator."""

    def __init__(self, setup: Setup, prefill_step_size: int) -> None:
        self.model, self._processor = mlx_vlm.load(setup.model, **setup.hub_options)
        self._top_k, self._prefill_step_size = setup.top_k, prefill_step_size

    def generate(self, prompter: Prompter, queries: Sequence[Query]) -> list[Answer]:
        return [self._answer(prompter, query) for query in queries]

    def _answer(self, prompter: Prompter, query: Query) -> Answer:
        text = prompter.text(query)
        inputs = prepare_inputs(
            self._processor,
            images=[Image.fromarray(item.data) for item in query.media_of("image")] or None,
            prompts=text,
            image_token_index=getattr(self.model.config, "image_token_index", None),
            add_special_tokens=prompter.adds_special_tokens(text),
            **prompter.options(query),
        )
        ids, pixels, mask = (
            inputs.pop(name, None) for name in ("input_ids", "pixel_values", "attention_mask")
        )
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
