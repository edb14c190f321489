"""The reference's model again, at another precision and on the same float32 weights."""

import copy
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from mm_conformance.protocol.precision import Precision
from mm_conformance.reference import products
from mm_conformance.reference.rounding import of_declared_inputs, of_declared_weights
from mm_conformance.reference.weights import Recipe, Scheme, Weight, held, rounded


def build_twin(model: Any, precision: Precision, weights_file: str | None = None) -> Any:
    """A copy that shares the large tensors. Those in the file replace linear layers, by name."""
    dtype, head = getattr(torch, precision.dtype), model.get_output_embeddings()
    linears = {name: m for name, m in model.named_modules() if type(m) is torch.nn.Linear}
    replacements = _replacements(linears, weights_file) if weights_file else {}
    stored = {name for name, weight in model.named_parameters() if _scheme_of(weight)}

    def as_declared(name: str, weight: Any, *, is_head: bool, is_transposed: bool = False) -> Any:
        """What was declared goes for the layers that the target or its checkpoint has quantised."""
        is_kept = any(part in name for part in precision.keep) or (
            is_head and not precision.lm_head
        )
        if replacements:
            is_kept = name not in replacements
        elif stored and not precision.weight_bits:
            is_kept = is_kept or name not in stored
        weight = replacements.get(name, weight)
        return weight if is_kept else _quantised(weight, name, precision, is_transposed)

    copies: dict[int, Any] = {id(model.config): model.config}
    for name, layer in linears.items():
        weight = as_declared(f"{name}.weight", layer.weight.detach(), is_head=layer is head)
        copies[id(layer)] = _RoundedLinear(layer, weight, dtype)
    if type(embedding := model.get_input_embeddings()) is torch.nn.Embedding:
        copies[id(embedding)] = _RoundedEmbedding(embedding, dtype)
    for prefix, module in model.named_modules():
        own = () if id(module) in copies else module.named_parameters(prefix, recurse=False)
        for name, parameter in own:
            weight = parameter.detach()
            if is_experts(name, weight):
                is_transposed = getattr(module, "is_transposed", False)
                weight = as_declared(name, weight, is_head=False, is_transposed=is_transposed)
                # Rounded one by one as they are used, since they are most of the model.
                weight = weight if isinstance(weight, Weight) else rounded(weight, name, dtype)
            copies[id(parameter)] = torch.nn.Parameter(weight.to(dtype), False)
    copies |= {id(buffer): buffer.to(dtype) for buffer in _stored_buffers(model)}
    return copy.deepcopy(model, copies)


def _stored_buffers(model: Any) -> list[Any]:
    """Those that transformers loads in the model's dtype, such as a batch norm's statistics."""
    in_float32 = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    return [
        buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.is_floating_point()
        and name not in module._non_persistent_buffers_set
        and not any(part in f"{prefix}.{name}" for part in in_float32)
    ]


def is_experts(name: str, parameter: Any) -> bool:
    """Whether it is a stack of linear layers."""
    return parameter.dim() == 3 and ("expert" in name or "moe" in name)


def _quantised(weight: Any, name: str, precision: Precision, is_transposed: bool) -> Any:
    width = weight.shape[-2 if is_transposed else -1]
    rounding, inputs = of_declared_weights(precision, width), of_declared_inputs(precision, width)
    if (rounding or inputs) and not isinstance(weight, Weight):
        weight = held(weight, name)
    if rounding:
        change = (lambda rows: rounding(rows.mT).mT) if is_transposed else rounding
        weight = weight.by_rows(rounding, change, weight.dtype)
    if inputs:
        weight = weight.with_scheme(replace(_scheme_of(weight) or Scheme(), inputs=inputs))
    return weight


def _scheme_of(weight: Any) -> Scheme | None:
    return weight.recipe.scheme if isinstance(weight, Weight) else None


class _RoundedLinear(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, layer: Any, weight: Any, dtype: Any) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self._weight, self._dtype, self._is_exact = weight, dtype, False
        self.bias = None if layer.bias is None else layer.bias.data.to(dtype)

    @property
    def weight(self) -> Any:
        return self._weight.to(self._dtype)

    def forward(self, input: Any) -> Any:  # Named as torch's, so that traces agree.
        return functional.linear(input, self._rounded_weight(), self.bias)

    def _rounded_weight(self) -> Any:
        if self._is_exact:
            return self._weight
        if isinstance(self._weight, Weight):
            # In the form that the product takes, so that a sweep converts it only once.
            return self.weight.to(products.operand_dtype(self._dtype))
        widened = self.weight.float()
        # Most checkpoints are stored in 16 bits, so there is nothing to round next time.
        self._is_exact = torch.equal(widened, self._weight)
        return widened


class _RoundedEmbedding(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, layer: Any, dtype: Any) -> None:
        super().__init__()
        self._table, self._dtype = layer.weight.data, dtype

    @property
    def weight(self) -> Any:
        return self._table.to(self._dtype)

    def forward(self, input: Any) -> Any:
        return functional.embedding(input, self._table).to(self._dtype)


def essence(name: str) -> tuple[str, ...]:
    """Of a layer's name. Versions of transformers nest the same layers differently."""
    wrappers = ("model", "language_model", "text_model", "weight")
    return tuple(part for part in name.split(".") if part not in wrappers)


def _replacements(linears: Mapping[str, Any], file: str) -> dict[str, Weight]:
    weights = np.load(file, allow_pickle=False)

    def rows(name: str, wanted: slice) -> Any:
        return torch.from_numpy(weights[name][wanted]).float()

    ours, found = {essence(name): name for name in linears}, {}
    for theirs in weights:
        if not (name := ours.get(essence(theirs))):
            raise ValueError(f"the target's layer {theirs} has no counterpart in the reference")
        plain, recipe = (
            linears[name].weight,
            Recipe(name, (file, name), functools.partial(rows, theirs)),
        )
        found[f"{name}.weight"] = Weight(plain.shape, torch.float32, recipe, plain.device)
    return found
