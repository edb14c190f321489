"""The reference's model again, at another precision and on the same float32 weights.

Every operation rounds its result as the target's dtype does. Products are summed in float32, as
accelerators sum them, so the twin is as quick on a CPU that has no 16-bit arithmetic.
"""

import copy
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch.nn import functional

from mm_conformance.protocol.precision import Precision
from mm_conformance.reference import products
from mm_conformance.reference.sweep import block_of
from mm_conformance.reference.weights import Weight

_SUMS_OF_PRODUCTS = {
    functional.linear,
    functional.conv1d,
    functional.conv2d,
    functional.conv3d,
    functional.scaled_dot_product_attention,
    torch.matmul,
    torch.bmm,
    torch.Tensor.matmul,
    torch.Tensor.__matmul__,
}
_FP8_LARGEST = 448.0
_BLOCK_NUMBERS = 1 << 25


def build_twin(model: Any, precision: Precision, weights: Mapping[str, Any] | None = None) -> Any:
    """A copy that shares the large tensors. `weights` replace linear layers, by name."""
    dtype = getattr(torch, precision.dtype)
    head = model.get_output_embeddings()
    linears = {name: m for name, m in model.named_modules() if type(m) is torch.nn.Linear}
    replacements = _match_names(list(linears), weights or {})
    copies: dict[int, Any] = {id(model.config): model.config}
    for name, layer in linears.items():
        kept = any(part in name for part in precision.keep) or (
            layer is head and not precision.lm_head
        )
        own = precision.without_quantised_weights() if kept else precision
        copies[id(layer)] = _RoundedLinear(layer, own, replacements.get(name))
    if type(embedding := model.get_input_embeddings()) is torch.nn.Embedding:
        copies[id(embedding)] = _RoundedEmbedding(embedding, dtype)
    for module in model.modules():
        if id(module) not in copies:
            for parameter in module.parameters(recurse=False):
                copies[id(parameter)] = torch.nn.Parameter(parameter.to(dtype), False)
    return copy.deepcopy(model, copies)


def quantised(weight: Any, precision: Precision) -> Any:
    """Round to nearest, with one scale for each group."""
    assert precision.weight_bits is not None
    width = weight.shape[-1]
    size = precision.group if precision.group and width % precision.group == 0 else width
    groups = weight.reshape(-1, size)
    levels = 2**precision.weight_bits
    if precision.asymmetric:
        low = groups.amin(-1, keepdim=True)
        scale = ((groups.amax(-1, keepdim=True) - low) / (levels - 1)).clamp_min(1e-12)
        return (groups - low).div_(scale).round_().mul_(scale).add_(low).view_as(weight)
    scale = (groups.abs().amax(-1, keepdim=True) / (levels // 2 - 1)).clamp_min(1e-12)
    return (groups / scale).round_().mul_(scale).view_as(weight)


class Arithmetic(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Active while the reference or a twin runs."""

    def __init__(self, precision: Precision) -> None:
        super().__init__()
        self._precision = precision
        self.in_language_model = False

    def __torch_function__(
        self, function: Any, _: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function not in _SUMS_OF_PRODUCTS:
            return function(*args, **kwargs)
        dtype = args[0].dtype
        attends = function is functional.scaled_dot_product_attention
        if attends and self._precision.fp8_kv and self.in_language_model:
            args = (args[0], _as_fp8(args[1]), _as_fp8(args[2]), *args[3:])
        if self._precision.tf32 and dtype == torch.float32 and not attends:
            args = (*(_by_rows(each, "tf32", _as_tf32) for each in args[:2]), *args[2:])
        if function is functional.linear and not kwargs and args[1].dim() == 2:
            return self._linear(*args)
        named = {name: _widened(value) for name, value in kwargs.items()}
        multiply = products.attention if attends else function
        return multiply(*map(_widened, args), **named).to(dtype)

    def _linear(self, inputs: Any, weight: Any, bias: Any = None) -> Any:
        """A block of rows at a time, streamed or not, so that both give the same sums."""
        bias = bias.read() if isinstance(bias, Weight) else bias
        step, parts = max(1, _BLOCK_NUMBERS // weight.shape[1]), []
        for start in range(0, len(weight), step):
            rows = slice(start, min(start + step, len(weight)))
            block = block_of(weight, rows, in_language_model=self.in_language_model)
            parts.append(products.linear(inputs, block, None if bias is None else bias[rows]))
            del block  # Or this pass would hold it while it waits for the next.
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


class _RoundedLinear(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, layer: Any, precision: Precision, load: Callable[[], Any] | None) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self._precision, self._dtype = precision, getattr(torch, precision.dtype)
        self._load = load or (lambda: layer.weight.data)
        self._is_exact = False
        self._rounds_inputs = precision.int8_activations and bool(precision.weight_bits or load)
        self.bias = None if layer.bias is None else layer.bias.data.to(self._dtype)

    @property
    def weight(self) -> Any:
        return self._rounded_weight().to(self._dtype)

    def forward(self, inputs: Any) -> Any:
        if self._rounds_inputs:
            int8 = Precision(weight_bits=8, group=self._precision.group)
            inputs = quantised(inputs.float().contiguous(), int8).to(inputs.dtype)
        return functional.linear(inputs, self._rounded_weight(), self.bias)

    def _rounded_weight(self) -> Any:
        weight = self._load()
        if self._precision.weight_bits:
            rounding = functools.partial(quantised, precision=self._precision)
            weight = _by_rows(weight, self._precision, rounding)
        if self._precision.weight_bits or isinstance(weight, Weight):
            # In the form that the product takes, so that a sweep converts it only once.
            return weight.to(self._dtype).to(products.operand_dtype(self._dtype))
        if self._is_exact:
            return weight
        rounded = weight.to(self._dtype).float()
        # Most checkpoints are stored in 16 bits, so there is nothing to round next time.
        self._is_exact = torch.equal(rounded, weight)
        return rounded


class _RoundedEmbedding(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, layer: Any, dtype: Any) -> None:
        super().__init__()
        self._table, self._dtype = layer.weight.data, dtype

    @property
    def weight(self) -> Any:
        return self._table.to(self._dtype)

    def forward(self, ids: Any) -> Any:
        return functional.embedding(ids, self._table).to(self._dtype)


def _match_names(names: list[str], weights: Mapping[str, Any]) -> dict[str, Callable[[], Any]]:
    """Versions of transformers nest the same layers differently."""

    def essence(name: str) -> tuple[str, ...]:
        wrappers = ("model", "language_model", "text_model", "weight")
        return tuple(part for part in name.split(".") if part not in wrappers)

    def loader(name: str) -> Callable[[], Any]:
        return lambda: torch.from_numpy(weights[name]).float()

    ours = {essence(name): name for name in names}
    if strays := [name for name in weights if essence(name) not in ours]:
        raise ValueError(f"the target's layer {strays[0]} has no counterpart in the reference")
    return {ours[essence(name)]: loader(name) for name in weights}


def _by_rows(tensor: Any, step: Hashable, change: Callable[[Any], Any]) -> Any:
    if isinstance(tensor, Weight):
        return tensor.by_rows(step, change, tensor.dtype)
    return change(tensor)


def _widened(value: Any) -> Any:
    return value.float() if torch.is_tensor(value) and value.is_floating_point() else value


def _as_fp8(values: Any) -> Any:
    return values.clamp(-_FP8_LARGEST, _FP8_LARGEST).to(torch.float8_e4m3fn).float()


def _as_tf32(values: Any) -> Any:
    """Keeps 10 of the 23 bits of the mantissa."""
    return ((values.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
