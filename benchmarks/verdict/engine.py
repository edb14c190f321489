"""The transformers engine, with faults or harmless differences planted in it as it loads."""

import gc
import importlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutputWithPooling

from benchmarks.verdict.kept import kept
from mm_conformance.engines import Media, Query, Setup
from mm_conformance.engines.transformers.target import TransformersEngine
from mm_conformance.reference import products


class PlantedEngine(TransformersEngine):
    """The option `plant` maps the name of each planting to its arguments."""

    def __init__(self, setup: Setup) -> None:
        gc.collect()
        options = dict(setup.options)
        plantings, remember = options.pop("plant", {}), options.pop("remember", False)
        super().__init__(replace(setup, options=options))
        self.info = replace(self.info, fixed=("plant", "remember"))
        self.quantised: dict[str, Any] = {}
        self._changes_to_encoder: list[object] = []
        _widen_slow_products(self.model)
        for name, arguments in plantings.items():
            module, function = name.split(".")
            self._planting = name, arguments
            module = f"benchmarks.verdict.plantings.{module}"
            getattr(importlib.import_module(module), function)(self, *arguments)
        if remember and hasattr(self.model.base_model, "vision_model"):
            label = [setup.model, setup.dtype, options, self._changes_to_encoder]
            _remember_tiles(self.model.base_model.vision_model, [label, torch.get_num_threads()])

    def weights(self) -> Iterator[tuple[str, Any]]:
        return ((name, weight.float().numpy()) for name, weight in self.quantised.items())

    @property
    def decoder(self) -> Any:
        return self.model.get_decoder()

    def encoder_to_change(self) -> Any:
        self._changes_to_encoder.append(self._planting)
        base = self.model.base_model
        return getattr(base, "vision_model", None) or getattr(base, "encoder", None)

    def change_queries(self, change: Callable[[Query], Query]) -> None:
        wrap(self, "generate", lambda generate, queries: generate(list(map(change, queries))))

    def change_media(self, change: Callable[[Media], Media]) -> None:
        self.change_queries(lambda query: replace(query, media=tuple(map(change, query.media))))

    def change_options(self, **changes: Any) -> None:
        def options(original: Any, query: Query) -> dict[str, Any]:
            return {**original(query), **(changes if query.media else {})}

        wrap(self.prompter, "options", options)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the original, and then its arguments."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _widen_slow_products(model: Any) -> None:
    """torch's 16-bit kernels sum in float32 too, but take ten times as long without hardware."""

    def forward(original: Any, inputs: Any) -> Any:
        layer = original.__self__
        if inputs.numel() <= 16 * inputs.shape[-1]:
            return original(inputs)
        return products.linear(inputs, layer.weight, layer.bias)

    for layer in model.modules():
        if type(layer) is torch.nn.Linear and layer.weight.dtype != torch.float32:
            wrap(layer, "forward", forward)


def _remember_tiles(tower: Any, label: object) -> None:
    def forward(original: Any, pixel_values: Any, patch_attention_mask: Any, **_: Any) -> Any:
        if tower.embeddings._forward_hooks:  # A diagnosis is tracing it.
            return original(pixel_values, patch_attention_mask)
        tiles = zip(pixel_values.split(1), patch_attention_mask.split(1), strict=True)
        states = [kept(label, t, lambda t=t: original(*t).last_hidden_state) for t in tiles]
        return BaseModelOutputWithPooling(last_hidden_state=torch.cat(states))

    wrap(tower, "forward", forward)
