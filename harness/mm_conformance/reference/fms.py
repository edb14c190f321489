"""The reference that runs on IBM's Foundation Model Stack (FMS)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mm_conformance.engines.fms.generation import generate
from mm_conformance.engines.fms.loading import (
    decoder_input,
    embedding_of,
    language_model,
    load_model,
)
from mm_conformance.engines.fms.target import FmsOptions, describe
from mm_conformance.families.loading import moved
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.engine import TOP_K, Answer, Refusal, Setup, SetupError, read_options
from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import Forecast, Job
from mm_conformance.reference.arithmetic import Arithmetic
from mm_conformance.reference.device import true_float32_device
from mm_conformance.reference.facts import model_facts
from mm_conformance.reference.forecast import seconds_of
from mm_conformance.reference.loading import plan_loading
from mm_conformance.reference.prompted import PromptedReference
from mm_conformance.reference.routing import RouterControl
from mm_conformance.reference.twin import build_twin


class FmsReference(PromptedReference):
    """Scores answers with an FMS model.

    It can neither stream weights nor take quantised weights.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        options, self._device = read_options(setup, FmsOptions), true_float32_device(setup.device)
        self.model = load_model(setup, self.prompter, options.head_dim).to(self._device)
        self.info = describe(self.model, self.prompter, setup)
        self.facts = model_facts(self.prompter, language_model(self.model).head.out_features)
        self._latest_twin = Precision(), self.model

    @staticmethod
    def forecast(setup: Setup, queries: Sequence[Query]) -> Forecast:
        read_options(setup, FmsOptions)
        loading = plan_loading(setup, Prompter(setup))
        if loading.stored or loading.sweep_bytes:
            problem = "is stored quantised" if loading.stored else "does not fit in memory"
            raise SetupError(f"{setup.model} {problem}. Use --reference transformers for it.")
        return Forecast(seconds_of(loading, queries), is_streamed=False)

    def generate(self, queries: Sequence[Query]) -> list[Answer]:
        return [generate(self.model, self.prompter, [query], TOP_K)[0] for query in queries]

    def logits(self, job: Job, inputs: dict[str, Any], routers: RouterControl | None) -> Any:
        if job.weights:
            raise Refusal("FMS cannot take the target's weights. Use --reference transformers")
        model, arithmetic = self._at(job.precision), Arithmetic(job.precision)
        inputs = moved(inputs, self._device, getattr(torch, job.precision.dtype))
        answer = torch.tensor([job.tokens], dtype=torch.int64, device=self._device)
        with arithmetic:
            # The prompt and the answer are embedded apart, since a placeholder token in the answer
            # must not be filled with an image.
            parts = (
                decoder_input(model, inputs["input_ids"], inputs),
                decoder_input(model, answer, {}),
            )
            arithmetic.in_language_model = True
            return model(torch.cat(parts, dim=1), last_n_tokens=len(job.tokens) + 1)[0]

    def embed(self, query: Query) -> dict[str, Array]:
        inputs = self.prompter.encode([query])
        placed = moved(inputs, self._device, torch.float32)
        embeddings = decoder_input(self.model, placed["input_ids"], placed)[0].cpu().numpy()
        slots = np.isin(inputs["input_ids"][0].numpy(), self.facts.placeholder_ids)
        return {"embeds": embeddings[slots]}

    def _at(self, precision: Precision) -> Any:
        """Return the model at this precision: the reference's own, or a twin.

        The latest twin is kept.
        """
        if precision == Precision():
            return self.model
        if self._latest_twin[0] != precision:
            self._latest_twin = precision, build_twin(_AsTransformers(self.model), precision).model
        return self._latest_twin[1]


class _AsTransformers(torch.nn.Module):  # type: ignore[misc]
    """Wraps an FMS model in the methods of a transformers model that `build_twin` calls."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.config = model, model.config

    def get_input_embeddings(self) -> Any:
        return embedding_of(self.model)

    def get_output_embeddings(self) -> Any:
        return language_model(self.model).head
