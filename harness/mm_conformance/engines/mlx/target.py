"""Runs MLX as the engine under test."""

import importlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import mlx.core as mx

from mm_conformance.engines.mlx import weights
from mm_conformance.families.files import load_config
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.engine import (
    Answer,
    EngineInfo,
    Setup,
    SetupError,
    read_options,
    versions_of,
)
from mm_conformance.protocol.query import Query

_MODULES = {"mlx-lm": "text", "mlx-vlm": "media"}
_TOWERS = ("vision_config", "audio_config")


@dataclass(frozen=True)
class MlxOptions:
    """The `--engine-option`s of the `mlx` engine."""

    library: Literal["mlx-lm", "mlx-vlm"] | None = None
    """The library that loads the model. None takes mlx-vlm for a model with an encoder of media."""
    prefill_step_size: int = 2048
    """The most prompt tokens that are computed in one step."""


class MlxEngine:
    def __init__(self, setup: Setup) -> None:
        options, device = read_options(setup, MlxOptions), _chosen_device(setup.device)
        if options.prefill_step_size < 1:
            raise SetupError("--engine-option: prefill_step_size must be at least 1. Correct it.")
        config = load_config(setup)
        has_tower = any(getattr(config, name, None) for name in _TOWERS)
        name = options.library or ("mlx-vlm" if has_tower else "mlx-lm")
        module = importlib.import_module(f"{__package__}.{_MODULES[name]}")
        self._library = module.Library(setup, options.prefill_step_size)
        # Loading has let mlx-vlm give transformers its processors, which need no torch.
        self._prompter = Prompter(setup)
        weights.prepare(self._library.model, setup.precision)
        takes = {"text", "image"} if name == "mlx-vlm" else {"text"}
        self.info = EngineInfo(
            device=device,
            dtype=weights.dtype_of(self._library.model),
            versions=versions_of("mlx", name, "transformers"),
            lacks={
                each: f"the mlx engine sends no {each} to {name}"
                for each in {"image", "video", "audio"} - takes
            },
            fixed=("library",),
            prefill_chunk=options.prefill_step_size,
        )

    def generate(self, queries: Sequence[Query]) -> list[Answer]:
        answers: list[Answer] = self._library.generate(self._prompter, queries)
        mx.synchronize()
        return answers

    def hidden_states(self, query: Query, tokens: Sequence[int]) -> list[Array]:
        states: list[Array] = self._library.hidden_states(self._prompter, query, tokens)
        return states

    def weights(self) -> Iterator[tuple[str, Array]]:
        return weights.dequantised(self._library.model)


def _chosen_device(asked: str | None) -> str:
    """Make MLX compute on the device that was asked for, and return the name of its device.

    This must come before mlx-lm and mlx-vlm are imported, since they then make their streams.
    """
    if asked == "cpu":
        mx.set_default_device(mx.cpu)
    if mx.default_device() == mx.cpu:
        return "cpu"
    return "mps" if mx.metal.is_available() else "cuda"
