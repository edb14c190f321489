"""Runs IBM's Foundation Model Stack (FMS) as the engine under test."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mm_conformance.engines.fms.generation import generate
from mm_conformance.engines.fms.loading import embedding_of, language_model, load_model
from mm_conformance.families.devices import allow_tf32, devices_of, find_device
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.engine import Answer, EngineInfo, Setup, read_options, versions_of
from mm_conformance.protocol.query import Query


@dataclass(frozen=True)
class FmsOptions:
    """The options of FMS, both as the engine under test and as the reference."""

    head_dim: int | None = None
    """The size to which Granite's attention heads are padded with zeros, as IBM's Spyre card needs.
    None leaves the heads as they are."""


class FmsEngine:
    def __init__(self, setup: Setup) -> None:
        options, device = read_options(setup, FmsOptions), find_device(setup.device)
        allow_tf32(setup.precision.tf32)
        self._top_k, self._prompter = setup.top_k, Prompter(setup)
        self._model = load_model(setup, self._prompter, options.head_dim).to(device)
        self.info = describe(self._model, self._prompter, setup)

    def generate(self, queries: Sequence[Query]) -> list[Answer]:
        return generate(self._model, self._prompter, queries, self._top_k)


def describe(model: Any, prompter: Prompter, setup: Setup) -> EngineInfo:
    """Return the `EngineInfo` of a loaded FMS model, such as its device, dtype and versions.

    It has a note if the setup's `head_dim` option has padded the attention heads.
    """
    notes: tuple[str, ...] = ()
    if setup.options.get("head_dim"):
        size = language_model(model).config.head_dim
        notes = (f"FMS's attention heads were expanded to {size}.",)
    return EngineInfo(
        device=devices_of(model),
        dtype=str(embedding_of(model).weight.dtype).removeprefix("torch."),
        versions=versions_of("ibm-fms", "transformers", "torch"),
        resizer=prompter.resizer,
        layers=setup.layers,
        notes=notes,
    )
