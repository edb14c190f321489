"""Reads from a loaded torch model which coarser arithmetic its engine has chosen by itself."""

from typing import Any

import torch

_BLOCK_SCALES = ("weight_scale_inv", "weight_scale", "w13_weight_scale_inv", "w13_weight_scale")


def roundings_of(model: Any, dtype: str) -> list[str]:
    """Return the words of `--declare` that hold for one of vLLM's models, as it has loaded."""
    modules = list(model.modules())
    found = {
        "fp8-kv": any(is_e4m3(str(getattr(m, "kv_cache_dtype", ""))) for m in modules),
        "e8m0-scales": any(map(_has_e8m0_scales, modules)),
        "split-sums": has_split_sums(dtype),
    }
    return [word for word, holds in found.items() if holds]


def is_e4m3(cache_dtype: str) -> bool:
    """Return whether vLLM's name for a cache's dtype means the FP8 that the twin rounds to."""
    return cache_dtype.startswith("fp8") and "e5m2" not in cache_dtype


def has_split_sums(dtype: str) -> bool:
    """Return whether this process uses an NVIDIA card, and lets cuBLAS add partial sums in `dtype`.

    torch allows that by default, for both 16-bit dtypes.
    """
    short = {"bfloat16": "bf16", "float16": "fp16"}.get(dtype)
    if not short or not torch.cuda.is_initialized() or torch.version.hip:
        return False
    return bool(getattr(torch.backends.cuda.matmul, f"allow_{short}_reduced_precision_reduction"))


def _has_e8m0_scales(module: Any) -> bool:
    """Return whether the module has block-scaled weights, and all their scales are powers of 2.

    DeepGEMM keeps such scales as floats, or on Blackwell as four exponents in each int32.
    """
    if not getattr(module, "weight_block_size", None):
        return False
    stored = (getattr(module, name, None) for name in _BLOCK_SCALES)
    if (scales := next((each for each in stored if torch.is_tensor(each)), None)) is None:
        return False
    if scales.dtype == torch.int32:
        return True
    return scales.dtype == torch.float32 and bool((scales.frexp().mantissa == 0.5).all())
