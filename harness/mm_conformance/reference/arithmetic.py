"""Computes the matrix products, convolutions and attention of the reference and its twins.

Every operation rounds its result to the pass's dtype, which for a twin is the target's. Products
are summed in float32, as accelerators sum them, so the twin stays quick on a CPU that has no 16-bit
arithmetic.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from mm_conformance.protocol.precision import Precision
from mm_conformance.reference import products
from mm_conformance.reference.rounding import as_fp8, as_tf32, cut_to_tf32
from mm_conformance.reference.sweep import for_each_block
from mm_conformance.reference.weights import Weight

_MATRIX_PRODUCTS = {torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__}
_SUMS_OF_PRODUCTS = {
    functional.linear,
    functional.conv1d,
    functional.conv2d,
    functional.conv3d,
    functional.scaled_dot_product_attention,
    torch.bmm,
    *_MATRIX_PRODUCTS,
}
_SPLITS = 4


class Arithmetic(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A torch mode in which matrix products, convolutions and attention follow a `Precision`.

    Their operands are rounded as the precision says, such as to TF32 or for an FP8 KV cache. The
    sums are made in float32, and the result is rounded to the input's dtype.

    The mode is active while the reference or a twin runs. The caller sets `in_language_model` when
    the pass reaches the language model, since only that part has a KV cache.
    """

    def __init__(self, precision: Precision, *, is_attention_fused: bool = True) -> None:
        super().__init__()
        self._precision, self._is_attention_fused = precision, is_attention_fused
        self._kv_scales, self._next_cached = (1.0, 1.0), itertools.cycle((0, 1))
        self.in_language_model = False

    def __torch_function__(
        self, function: Any, _: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function not in _SUMS_OF_PRODUCTS:
            return function(*args, **kwargs)
        dtype = args[0].dtype
        attends = function is functional.scaled_dot_product_attention
        if self._precision.fp8_kv and self.in_language_model:
            args = self._with_cache_rounded(function, args)
        if len(args) > 1 and isinstance(args[1], Weight):
            args = (self._by_its_scheme(*args[:2]), *args[1:])
        if self._precision.tf32 and dtype == torch.float32:
            # Triton's attention cuts its operands off, where cuBLAS rounds them.
            narrow, operands = (cut_to_tf32, 3) if attends else (_as_tf32, 2)
            args = (*map(narrow, args[:operands]), *args[operands:])
        if len(args) > 1 and args[1].dim() == 2 and dtype.is_floating_point and not kwargs:
            if function is functional.linear:
                return self._linear(*args)
            if function in _MATRIX_PRODUCTS:
                return self._linear(args[0], args[1].t())
        if function is torch.bmm and isinstance(args[1], Weight) and not kwargs:
            return self._by_expert(*args)
        named = {name: _widened(value) for name, value in kwargs.items()}
        multiply = products.attention if attends else function
        return multiply(*map(_widened, args), **named).to(dtype)

    def _with_cache_rounded(self, function: Any, args: Any) -> Any:
        """Return the arguments with attention's keys and values rounded as in an FP8 KV cache.

        The queries are rounded too, with the keys' scale, as kernels that multiply in FP8 do.
        `args` are those of a call of the torch `function`, and come back unchanged unless that call
        is part of attention.
        """

        def rounded(tensor: Any, scale: float) -> Any:
            return as_fp8(tensor.float() / scale) * scale

        scales = self._kv_scales[0], *self._kv_scales
        if function is functional.scaled_dot_product_attention:
            return *map(rounded, args[:3], scales), *args[3:]
        # Unfused attention multiplies by the keys and then by the values. The product that makes
        # the positions is an outer product, and is left alone.
        is_of_heads = function in _MATRIX_PRODUCTS and args[1].dim() == 4 and args[1].shape[2] > 1
        if is_of_heads and not self._is_attention_fused:
            is_values = next(self._next_cached)
            left = args[0] if is_values else rounded(args[0], scales[0])
            return left, rounded(args[1], self._kv_scales[is_values])
        return args

    def _by_its_scheme(self, inputs: Any, weight: Weight) -> Any:
        """Return a layer's inputs, rounded if the weight's `Scheme` and the precision say so.

        Also remember the scheme's KV cache scales, for the attention that follows.
        """
        if not (scheme := weight.recipe.scheme):
            return inputs
        self._kv_scales = scheme.kv_scales or self._kv_scales
        if scheme.inputs and self._precision.rounds_activations and inputs.numel():
            return scheme.inputs(inputs.float()).to(inputs.dtype)
        return inputs

    def _by_expert(self, inputs: Any, weights: Weight) -> Any:
        """Multiply each expert's inputs by its weight, as Llama 4 does, reading one at a time.

        That model gives every expert all tokens, but as zeros unless they were routed to it.
        """
        outputs = inputs.new_zeros(*inputs.shape[:2], weights.shape[2])
        for expert, rows in enumerate(inputs):
            if (is_routed := rows.ne(0).any(1)).any():
                outputs[expert, is_routed] = self._linear(rows[is_routed], weights[expert].t())
        return outputs

    def _linear(self, inputs: Any, weight: Any, bias: Any = None) -> Any:
        """Apply a linear layer, a block of the weight's rows at a time."""
        if not inputs.numel():
            return inputs.new_empty(*inputs.shape[:-1], len(weight))
        bias = bias.read() if isinstance(bias, Weight) else bias
        if isinstance(weight, Weight) and weight.recipe.wider is not None:
            weight = weight.recipe.wider
        multiply = _in_parts if self._precision.split_sums else products.linear
        parts = []

        def use(block: Any, rows: slice) -> None:
            parts.append(multiply(inputs, block, None if bias is None else bias[rows]))

        for_each_block(weight, use, in_language_model=self.in_language_model)
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


@contextlib.contextmanager
def computing_at(model: Any, precision: Precision) -> Iterator[None]:
    """Make matrix products, convolutions and attention follow `precision`, inside the `with` block.

    Their operands are rounded as it says, such as to TF32 or for an FP8 KV cache, and are summed in
    float32. The model's dtype is not changed.
    """
    decoder = model.get_decoder()
    is_fused = getattr(decoder, "config", model.config)._attn_implementation != "eager"
    arithmetic = Arithmetic(precision, is_attention_fused=is_fused)
    with (
        decoder.register_forward_pre_hook(
            lambda *_: setattr(arithmetic, "in_language_model", True)
        ),
        arithmetic,
    ):
        yield


def _in_parts(inputs: Any, weight: Any, bias: Any) -> Any:
    """Apply a linear layer as partial sums that are added in the inputs' dtype, as split-K does."""
    pairs = zip(inputs.chunk(_SPLITS, -1), weight.chunk(_SPLITS, -1), strict=True)
    total = sum(products.linear(some.contiguous(), rows.contiguous()) for some, rows in pairs)
    return total if bias is None else total + bias.to(inputs.dtype)


def _as_tf32(tensor: Any) -> Any:
    if isinstance(tensor, Weight):
        return tensor.by_rows("tf32", as_tf32, tensor.dtype)
    return as_tf32(tensor)


def _widened(value: Any) -> Any:
    return value.float() if torch.is_tensor(value) and value.is_floating_point() else value
