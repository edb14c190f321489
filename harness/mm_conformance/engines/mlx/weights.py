"""Casts and quantises a loaded MLX model, and reads its quantised weights back."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_flatten, tree_map_with_path

from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.engine import SetupError
from mm_conformance.protocol.precision import Precision

_DEFAULT_GROUP = 64


def dtype_of(model: Any) -> str:
    """Return the dtype of most of the model's floating-point numbers."""
    sizes = Counter[str]()
    for _, array in tree_flatten(model.parameters()):
        if mx.issubdtype(array.dtype, mx.floating):
            sizes[str(array.dtype).rpartition(".")[2]] += array.size
    return sizes.most_common(1)[0][0]


def prepare(model: Any, precision: Precision) -> None:
    """Cast the model to the precision's dtype, and quantise it as declared unless it is quantised.

    A quantised model is not cast from one 16-bit dtype to the other, since that would round its
    scales. It then reports its own dtype, and the run stops and says which to pass.
    """
    is_quantised = any(_quantised_modules(model))
    if dtype_of(model) != precision.dtype and (not is_quantised or precision.dtype == "float32"):
        may_cast = getattr(model, "cast_predicate", lambda _: True)

        def cast(name: str, array: Any) -> Any:
            is_cast = may_cast(name) and mx.issubdtype(array.dtype, mx.floating)
            return array.astype(getattr(mx, precision.dtype)) if is_cast else array

        model.update(tree_map_with_path(cast, model.parameters()))
    if precision.weight_bits and not is_quantised:
        _quantise(model, precision)
    mx.eval(model.parameters())


def dequantised(model: Any) -> Iterator[tuple[str, Array]]:
    """Yield the name and the float32 weight of each quantised module."""
    for name, module in _quantised_modules(model):
        stored = module.scales, module.get("biases")
        wide = (each.astype(mx.float32) if module.mode == "affine" else each for each in stored)
        settings = {"group_size": module.group_size, "bits": module.bits, "mode": module.mode}
        yield name, np.array(mx.dequantize(module.weight, *wide, **settings, dtype=mx.float32))


def _quantised_modules(model: Any) -> Iterator[tuple[str, Any]]:
    return ((name, module) for name, module in model.named_modules() if "scales" in module)


def _quantise(model: Any, precision: Precision) -> None:
    group = precision.group or _DEFAULT_GROUP
    if precision.fp8_weights:
        raise SetupError("--declare: MLX quantises to integers as it loads. Declare int8 or int4.")

    def converts(name: str, module: Any) -> bool:
        if not hasattr(module, "to_quantized") or module.weight.shape[-1] % group:
            return False
        if isinstance(module, nn.Embedding):
            return precision.embedding and "position" not in name
        is_kept = any(part in name for part in precision.keep)
        return not is_kept and (precision.lm_head or not name.endswith("lm_head"))

    try:
        nn.quantize(model, group, precision.weight_bits, class_predicate=converts)
    except ValueError as error:
        raise SetupError(f"--declare: {str(error).rstrip('.')}. Declare that.") from error
