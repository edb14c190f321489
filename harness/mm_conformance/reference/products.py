"""Linear layers and attention, summed in float32 by the kernel that should be quickest here.

The kernel is chosen from the CPU and the shapes, never from a timing, so that scores repeat.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional

# With fewer rows than this, laying the weights out for oneDNN costs more than it saves.
_FEWEST_ROWS = 16
_ATTENDING_ROWS = 512


def linear(inputs: Any, weight: Any, bias: Any = None) -> Any:
    """Apply a linear layer with sums in float32, and return the result in the dtype of `inputs`.

    That dtype must be able to hold `weight` and `bias` exactly.
    """
    dtype = inputs.dtype
    if inputs.is_cpu and operand_dtype(dtype) == torch.bfloat16:
        # The inputs are flattened, since for a slice of a batch torch would copy the weight.
        rows = inputs.flatten(0, -2) if inputs.dim() > 2 else inputs
        product = functional.linear(
            rows, weight.to(dtype), None if bias is None else bias.to(dtype)
        )
        return product.view(*inputs.shape[:-1], -1)
    operands = inputs.float(), weight.float(), None if bias is None else bias.float()
    if inputs.numel() >= _FEWEST_ROWS * inputs.shape[-1] and inputs.is_cpu and _has_onednn():
        # torch's default for float32 is MKL, which runs at half this speed on AMD's CPUs.
        return torch.ops.mkldnn._linear_pointwise(*operands, "none", [], "").to(dtype)
    return functional.linear(*operands).to(dtype)


def operand_dtype(dtype: Any) -> Any:
    """Return the dtype that `linear` multiplies in, for inputs of this dtype.

    It is float32, except for bfloat16 on a CPU that has instructions for bfloat16.
    """
    is_native = dtype == torch.bfloat16 and _features().get("avx512_bf16")
    return dtype if is_native else torch.float32


def attention(query: Any, key: Any, value: Any, *more: Any, **named: Any) -> Any:
    """Compute `scaled_dot_product_attention` on float32 tensors.

    Long attention without a mask, as in an encoder, uses oneDNN's products on a CPU with AVX-512.
    """
    plain = not more and not any(
        torch.is_tensor(setting) or setting for name, setting in named.items() if name != "scale"
    )
    long = query.shape[-2] >= _ATTENDING_ROWS and query.shape == key.shape == value.shape
    # torch's fused kernel would always be quicker, if MKL used AVX-512 on AMD's CPUs.
    if not (plain and long and query.is_cpu and _has_onednn() and _features().get("avx512_f")):
        return functional.scaled_dot_product_attention(query, key, value, *more, **named)
    scaled = query * (named.get("scale") or query.shape[-1] ** -0.5)
    heads = (each.contiguous().flatten(0, -3) for each in (scaled, key, value.mT))
    parts = [
        linear(linear(rows, keys).softmax(-1), values)
        for queries, keys, values in zip(*heads, strict=True)
        for rows in queries.split(_ATTENDING_ROWS)
    ]
    return torch.cat(parts).view(query.shape)


@functools.cache
def _features() -> Mapping[str, Any]:
    return dict(getattr(torch.cpu, "get_capabilities", dict)())


@functools.cache
def _has_onednn() -> bool:
    usable = _features().get("avx2") and torch.backends.mkldnn.is_available()
    return bool(usable) and hasattr(torch.ops.mkldnn, "_linear_pointwise")
