"""transformers as the engine under test."""

from collections.abc import Sequence
from typing import Any

import transformers

from mm_conformance.families.devices import (
    allow_tf32,
    devices_of,
    dtype_of,
    find_device,
)
from mm_conformance.families.generation import generate
from mm_conformance.families.loading import load_model, transformers_version
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.engine import Answer, EngineInfo, Setup, SetupError, versions_of
from mm_conformance.protocol.query import Query


class TransformersEngine:
    """Options go to `from_pretrained`."""

    def __init__(self, setup: Setup) -> None:
        if transformers_version() < (4, 46):
            raise SetupError(f"transformers {transformers.__version__} is too old. Install 4.46+.")
        device = find_device(setup.device)
        allow_tf32(setup.precision.tf32)
        self.setup = setup
        self.prompter = Prompter(setup)
        self.model = self.load(device)
        self.info = EngineInfo(
            device=devices_of(self.model),
            dtype=dtype_of(self.model),
            versions=versions_of("transformers", "torch", "torchvision"),
            takes_embeddings=True,
            audio_rate=self.prompter.audio_rate,
            resizer=self.prompter.resizer,
            layers=setup.layers,
        )

    def load(self, device: Any) -> Any:
        model = load_model(self.setup, self.prompter, **self.setup.options)
        return model if "device_map" in self.setup.options else model.to(device)

    def generate(self, queries: Sequence[Query]) -> list[Answer]:
        return generate(self.model, self.prompter, queries, self.setup.top_k)
