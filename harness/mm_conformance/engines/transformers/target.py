"""Runs a Hugging Face transformers model as the engine under test."""

import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import transformers

from mm_conformance.families.devices import (
    allow_tf32,
    devices_of,
    dtype_of,
    find_device,
)
from mm_conformance.families.embedding import embeddings_of
from mm_conformance.families.generation import generate, in_batches
from mm_conformance.families.loading import load_model, moved, transformers_version
from mm_conformance.families.prompting import Prompter
from mm_conformance.families.sampling import SAMPLER
from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.engine import (
    Answer,
    EngineInfo,
    Setup,
    SetupError,
    Switch,
    versions_of,
)
from mm_conformance.protocol.query import Query


class TransformersEngine:
    """Answers queries with transformers' `generate`. Engine options go to `from_pretrained`."""

    takes_kernels = True
    """Whether engine options can choose transformers' attention and expert kernels. If so, a
    diagnosis may switch those kernels to `eager`."""

    def __init__(self, setup: Setup) -> None:
        if transformers_version() < (4, 46):
            raise SetupError(f"transformers {transformers.__version__} is too old. Install 4.46+.")
        device = find_device(setup.device)
        allow_tf32(setup.precision.tf32)
        self.setup = setup
        self.prompter = Prompter(setup)
        self.model = self.load(device)
        if setup.lora:
            _load_adapter(self.model, setup)
        self.info = self._described()

    def _described(self) -> EngineInfo:
        setup = self.setup
        return EngineInfo(
            device=devices_of(self.model),
            dtype=dtype_of(self.model),
            versions=versions_of("transformers", "torch", "torchvision"),
            takes_embeddings=True,
            gives_embeddings=True,
            audio_rate=self.prompter.audio_rate,
            resizer=self.prompter.resizer,
            layers=setup.layers,
            lora=bool(setup.lora),
            switches=tuple(self._switches()),
            fixed=("device_map", "max_memory"),
            sampler=SAMPLER,
        )

    def _switches(self) -> Iterator[Switch]:
        for name in ("attn_implementation", "experts_implementation"):
            is_used = name == "attn_implementation" or self.prompter.active_experts
            kernel = getattr(self.model.config.get_text_config(), f"_{name}", None) or "eager"
            if self.takes_kernels and is_used and kernel != "eager":
                yield Switch(name, "eager")

    def load(self, device: Any) -> Any:
        """Load the model and return it, on `device` unless the `device_map` option places it.

        Subclasses override this method to quantise the model.
        """
        model = load_model(self.setup, self.prompter, **self.setup.options)
        return model if "device_map" in self.setup.options else model.to(device)

    def generate(self, queries: Sequence[Query]) -> list[Answer]:
        return in_batches(self.prompter, queries, self._batch)

    def _batch(self, queries: Sequence[Query]) -> list[Answer]:
        self._switch_adapter(queries[0])
        return generate(self.model, self.prompter, queries, self.setup.top_k)

    def _switch_adapter(self, query: Query) -> None:
        if self.setup.lora:
            (self.model.enable_adapters if query.lora else self.model.disable_adapters)()

    def embed(self, query: Query) -> dict[str, Array]:
        """Return the embeddings that the model's media encoder gives for the query's media."""
        self._switch_adapter(query)
        weight = self.model.get_input_embeddings().weight
        inputs = moved(self.prompter.encode([query]), weight.device, weight.dtype)
        return embeddings_of(self.model, self.prompter, inputs)


def _load_adapter(model: Any, setup: Setup) -> None:
    importlib.import_module("peft")  # If peft is missing, the error then names it.
    try:
        model.load_adapter(setup.lora)
    except (OSError, ValueError, RuntimeError) as error:
        problem = " ".join(str(error).split())[:300]
        raise SetupError(f"--lora: {problem} Give a LoRA for this model.") from error
    model.eval()
