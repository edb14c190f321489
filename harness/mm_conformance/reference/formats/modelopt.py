"""Dequantises NVIDIA ModelOpt's FP8 and NVFP4, since its library reads no exported checkpoint."""

import functools
from dataclasses import replace
from typing import Any

from mm_conformance.protocol.precision import Storage
from mm_conformance.reference.formats.fp8 import fixed_if_stored, put_fp8
from mm_conformance.reference.formats.layers import (
    Checkpoint,
    Format,
    FormatError,
    require_quantised,
)
from mm_conformance.reference.formats.packing import unpacked_fp4
from mm_conformance.reference.rounding import FP8, Rounding

# By `quant_algo`, the bits that activations are rounded to.
_ACTIVATION_BITS = {"FP8": 8, "FP8_PER_CHANNEL_PER_TOKEN": 8, "NVFP4": 4, "W4A16_NVFP4": None}
_NVFP4 = Rounding(4, is_float=True, group=16, scale_format="fp8")


def format_of(settings: dict[str, Any]) -> Format:
    settings = settings.get("quantization") or settings
    layers = (settings.get("quantized_layers") or {}).values()
    algorithms = sorted({str(each["quant_algo"]).upper() for each in layers or [settings]})
    for name in algorithms:
        if name not in _ACTIVATION_BITS:
            raise FormatError(f"ModelOpt's {name} is none of {', '.join(_ACTIVATION_BITS)}")
    cache = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
    if isinstance(cache, dict):
        cache = f"{'FP' if cache['type'] == 'float' else 'INT'}{cache['num_bits']}"
    # ModelOpt spells "no quantisation" as null, or as a word.
    cache = None if str(cache).lower() in ("none", "null", "") else str(cache).upper()
    if cache not in (None, "FP8"):
        raise FormatError(f"its KV cache is {cache}, and only FP8 has a twin")
    bits = min(filter(None, map(_ACTIVATION_BITS.get, algorithms)), default=None)
    storage = Storage(f"ModelOpt {' and '.join(algorithms)}", bits, bool(cache))
    return Format(storage, functools.partial(_dequantise, all_round_inputs=algorithms == ["NVFP4"]))


def _dequantise(checkpoint: Checkpoint, *, all_round_inputs: bool) -> None:
    for name in checkpoint.layers_with("_scale_2"):
        if (
            all_round_inputs
            and f"{name.removesuffix('weight')}input_scale" not in checkpoint.tensors
        ):
            raise FormatError(f"it has no input_scale for {name}")
        _put_nvfp4(checkpoint, name)
    for name in filter(checkpoint.tensors.__contains__, checkpoint.layers_with("_scale")):
        inputs = fixed_if_stored(checkpoint, name, FP8)
        put_fp8(checkpoint, name, checkpoint.take(f"{name}_scale"), None, inputs)


def _put_nvfp4(checkpoint: Checkpoint, name: str) -> None:
    words, scales, unit = (checkpoint.take(name + end) for end in ("", "_scale", "_scale_2"))
    require_quantised(name, words)
    input_unit = fixed_if_stored(checkpoint, name, FP8).scale
    inputs = None if input_unit is None else replace(_NVFP4, scale_unit=input_unit or 1)

    def band(rows: slice) -> Any:
        factors = scales.read(rows).float() * unit.read().float().item()
        groups = unpacked_fp4(words.read(rows)).unflatten(1, (factors.shape[1], -1))
        return groups.mul_(factors[..., None]).flatten(1)

    checkpoint.put(name, (len(words), 2 * words.shape[1]), band, [scales, unit], inputs=inputs)
