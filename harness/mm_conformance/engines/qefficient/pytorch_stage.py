"""The `pytorch` stage, which runs the PyTorch model as QEfficient has transformed it for export."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from QEfficient.utils import get_padding_shape_from_config

from mm_conformance.engines.qefficient.loading import text_config
from mm_conformance.engines.qefficient.program import Program, Shapes
from mm_conformance.protocol.codec import Array


def pytorch_program(model: Any, shapes: Shapes, *, kv_offload: bool) -> Program:
    """Wrap a loaded QEfficient model as a `Program` that runs on the CPU.

    `shapes` gives the size of its KV cache. With `kv_offload`, the vision encoder is a separate
    graph from the decoder.
    """
    whole = model.model
    dtype, config = next(whole.parameters()).dtype, text_config(whole.config)
    cache = {
        f"past_{kind}.{layer}": torch.zeros(shape, dtype=dtype)
        for layer, shape in enumerate(_cache_shapes(whole, shapes))
        for kind in ("key", "value")
    }
    encoder = None
    if kv_offload:
        names = whole.get_output_names(kv_offload=True)
        encoder = _Module(model.vision_model.model, names["vision"], {}, shapes)
        decoder = _Module(model.lang_model.model, names["lang"], cache, shapes)
    elif hasattr(whole, "get_output_names"):
        decoder = _Module(whole, whole.get_output_names(), cache, shapes)
    else:
        decoder = _Module(whole, ["logits", *(f"{n}_RetainedState" for n in cache)], cache, shapes)
    name = str(dtype).removeprefix("torch.")
    return Program(encoder, decoder, shapes, "cpu", name, config.num_hidden_layers)


class _Module:
    """Runs a PyTorch module with the export's input and output names, and keeps its KV cache."""

    def __init__(
        self, module: Any, outputs: list[str], cache: dict[str, Any], shapes: Shapes
    ) -> None:
        self._module, self._outputs, self._values = module.eval(), outputs, dict(cache)
        self._layers, self._dtype = len(cache) // 2, next(module.parameters()).dtype
        self._inputs = set(inspect.signature(module.forward).parameters)
        if not shapes.slots:
            self._inputs.discard("batch_index")

    def run(self, values: Mapping[str, Array]) -> dict[str, Array]:
        for name, value in values.items():
            tensor = torch.tensor(value)
            self._values[name] = tensor.to(self._dtype) if tensor.is_floating_point() else tensor
        arguments = {name: value for name, value in self._values.items() if name in self._inputs}
        if self._layers:
            arguments["past_key_values"] = [
                (self._values[f"past_key.{layer}"], self._values[f"past_value.{layer}"])
                for layer in range(self._layers)
            ]
        with torch.no_grad():
            outputs = dict(zip(self._outputs, _flattened(self._module(**arguments)), strict=True))
        for name in [name for name in outputs if name.endswith("_RetainedState")]:
            self._values[name.removesuffix("_RetainedState")] = outputs.pop(name)
        return {name: value.numpy() for name, value in outputs.items()}


def _flattened(value: Any) -> list[Any]:
    """Return the tensors in a module's nested output as a flat list, in their order.

    A KV cache gives each layer's keys and then its values, which is the order of the export's
    output names.
    """
    if torch.is_tensor(value):
        return [value]
    if hasattr(value, "layers"):
        return [tensor for layer in value.layers for tensor in (layer.keys, layer.values)]
    parts = value.values() if isinstance(value, Mapping) else value
    return [tensor for part in parts if part is not None for tensor in _flattened(part)]


def _cache_shapes(model: Any, shapes: Shapes) -> list[Any]:
    config, rows = text_config(model.config), shapes.slots or 1
    if hasattr(model, "get_dummy_pkv_cache"):  # Layers with a sliding window are shorter.
        return [pair[0].shape for pair in model.get_dummy_pkv_cache(config, rows, shapes.ctx_len)]
    found = [get_padding_shape_from_config(config, rows, shapes.ctx_len)] * config.num_hidden_layers
    for layer in getattr(config, "cross_attention_layers", ()):
        found[layer] = model.get_dummy_inputs()["past_key_values"][layer][0].shape
    return found
