"""Builds a twin: the reference's model at another precision, on the same float32 weights."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from mm_conformance.protocol.precision import Precision
from mm_conformance.reference import products
from mm_conformance.reference.formats.experts import has_inputs_first, is_experts
from mm_conformance.reference.handed_weights import handed_weights
from mm_conformance.reference.rounding import (
    E8M0_BLOCKS,
    Rounding,
    of_declared_inputs,
    of_declared_weights,
)
from mm_conformance.reference.weights import Scheme, Weight, held, rounded_as_used, scheme_of


def build_twin(model: Any, precision: Precision, weights_file: str | None = None) -> Any:
    """Return a copy of the model in `precision`'s dtype and quantisation, which shares the model's
    large tensors and rounds them as they are used.

    The rounding of activations, of the KV cache and to TF32 happens only if the copy runs in the
    `Arithmetic` mode. `weights_file` is an .npz file whose arrays replace the weights of the
    layers of the same names.
    """
    dtype, head = getattr(torch, precision.dtype), model.get_output_embeddings()
    linears = {name: m for name, m in model.named_modules() if type(m) is torch.nn.Linear}
    replacements = handed_weights(model, weights_file) if weights_file else {}
    stored = {name for name, weight in model.named_parameters() if scheme_of(weight)}

    def as_declared(name: str, weight: Any, *, is_head: bool, is_transposed: bool = False) -> Any:
        """Return a layer's weight, with the declared rounding if the target quantises that layer.

        With a weights file, exactly its layers are quantised, and their weights come from the file.
        Otherwise all layers are, but for those that `precision.keep` names and, without
        `precision.lm_head`, the head. If no weight bits are declared, a quantised checkpoint
        narrows that to the layers that it has a `Scheme` for.
        """
        is_kept = any(part in name for part in precision.keep) or (
            is_head and not precision.lm_head
        )
        if replacements:
            is_kept = name not in replacements
        elif stored and not precision.weight_bits:
            is_kept = is_kept or name not in stored
        weight = replacements.get(name, weight)
        if precision.e8m0_scales and (scheme := scheme_of(weight)) and scheme.is_in_blocks:
            weight = _rounded(weight, E8M0_BLOCKS, is_transposed)
        return weight if is_kept else _quantised(weight, name, precision, is_transposed)

    copies: dict[int, Any] = {id(model.config): model.config}
    embedding, table = model.get_input_embeddings(), _table(model, precision, replacements)
    for name, layer in linears.items():
        weight = as_declared(f"{name}.weight", layer.weight.detach(), is_head=layer is head)
        if table is not None and layer.weight is embedding.weight:
            is_own = f"{name}.weight" in replacements or (precision.lm_head and not replacements)
            weight = weight if is_own else table
        copies[id(layer)] = _RoundedLinear(layer, weight, dtype)
    if type(embedding) is torch.nn.Embedding:
        copies[id(embedding)] = _RoundedEmbedding(
            embedding.weight.data if table is None else table, dtype
        )
    for prefix, module in model.named_modules():
        own = () if id(module) in copies else module.named_parameters(prefix, recurse=False)
        for name, parameter in own:
            weight = parameter.detach()
            if module is embedding and table is not None:
                weight = table
            elif is_experts(name, weight):
                is_transposed = has_inputs_first(module)
                weight = as_declared(name, weight, is_head=False, is_transposed=is_transposed)
                # Rounded one by one as they are used, since they are most of the model.
                weight = (
                    weight if isinstance(weight, Weight) else rounded_as_used(weight, name, dtype)
                )
            elif name in replacements:  # Such as a router, which is no linear layer here.
                weight = replacements[name]
            copies[id(parameter)] = torch.nn.Parameter(weight.to(dtype), False)
    copies |= {id(buffer): buffer.to(dtype) for buffer in _stored_buffers(model)}
    return copy.deepcopy(model, copies)


def _table(model: Any, precision: Precision, replacements: dict[str, Weight]) -> Any:
    """Return the input embedding as the target has quantised it, or None if the target has not."""
    table = model.get_input_embeddings().weight
    name = next(name for name, weight in model.named_parameters() if weight is table)
    if replacements:
        return replacements.get(name)
    if not precision.embedding or not (rounding := of_declared_weights(precision, table.shape[1])):
        return None
    return _rounded(
        table.detach() if isinstance(table, Weight) else held(table.detach(), name), rounding, False
    )


def _rounded(weight: Weight, rounding: Rounding, is_transposed: bool) -> Weight:
    change = (lambda rows: rounding(rows.mT).mT) if is_transposed else rounding
    return weight.by_rows(rounding, change, weight.dtype)


def _stored_buffers(model: Any) -> list[Any]:
    """Return the buffers that transformers loads in the model's dtype, such as a batch norm's."""
    in_float32 = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    return [
        buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.is_floating_point()
        and name not in module._non_persistent_buffers_set
        and not any(part in f"{prefix}.{name}" for part in in_float32)
    ]


def _quantised(weight: Any, name: str, precision: Precision, is_transposed: bool) -> Any:
    """Return the weight with the declared rounding of its numbers and of its layer's inputs."""
    width = weight.shape[-2 if is_transposed else -1]
    rounding, inputs = of_declared_weights(precision, width), of_declared_inputs(precision, width)
    if (rounding or inputs) and not isinstance(weight, Weight):
        weight = held(weight, name)
    if rounding:
        weight = _rounded(weight, rounding, is_transposed)
    if inputs:
        weight = weight.with_scheme(replace(scheme_of(weight) or Scheme(), inputs=inputs))
    return weight


class _RoundedLinear(torch.nn.Module):  # type: ignore[misc]
    """A linear layer that keeps the reference's weight, and rounds it to `dtype` on each use."""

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
            # The weight is given in the dtype of the product, so that a sweep converts it only
            # once.
            return self.weight.to(products.operand_dtype(self._dtype))
        widened = self.weight.float()
        # Most checkpoints are stored in 16 bits, so there is nothing to round next time.
        self._is_exact = torch.equal(widened, self._weight)
        return widened


class _RoundedEmbedding(torch.nn.Module):  # type: ignore[misc]
    """An embedding that keeps the reference's table, and rounds the looked-up rows to `dtype`."""

    def __init__(self, table: Any, dtype: Any) -> None:
        super().__init__()
        self._table, self._dtype = table, dtype

    @property
    def weight(self) -> Any:
        return self._table.to(self._dtype)

    def forward(self, input: Any) -> Any:
        return functional.embedding(input, self._table).to(self._dtype)
