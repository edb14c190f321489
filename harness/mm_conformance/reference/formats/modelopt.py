"""Dequantises NVIDIA ModelOpt's formats, since its library reads no exported checkpoint."""

from dataclasses import replace
from typing import Any

from mm_conformance.protocol.precision import Storage
from mm_conformance.reference.formats import scaled
from mm_conformance.reference.formats.layers import Checkpoint, Format, FormatError
from mm_conformance.reference.rounding import FP8, MX_GROUP, MXFP8, NVFP4, Rounding

_WEIGHTS_ONLY = "W4A16_NVFP4"
_BLOCK = 128
_BLOCK_INPUTS = replace(FP8, group=_BLOCK)
# By `quant_algo`, how a layer's inputs are rounded. In spite of the name of FP8_PB_WO, vLLM and
# TensorRT-LLM round the inputs of its layers.
_INPUTS: dict[str, Rounding | None] = {
    "FP8": FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8,
    "FP8_PB_WO": _BLOCK_INPUTS,
    "FP8_BLOCK_SCALES": _BLOCK_INPUTS,
    "MXFP8": MXFP8,
    "NVFP4": NVFP4,
    _WEIGHTS_ONLY: None,
}


def format_of(settings: dict[str, Any]) -> Format:
    settings = settings.get("quantization") or settings
    by_layer = _algorithms(settings)
    algorithms = sorted(set(by_layer.values()))
    for name in algorithms:
        if name not in _INPUTS:
            raise FormatError(f"ModelOpt's {name} is none of {', '.join(_INPUTS)}")
    cache = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
    if isinstance(cache, dict):
        cache = f"{'FP' if cache['type'] == 'float' else 'INT'}{cache['num_bits']}"
    # ModelOpt spells "no quantisation" as null, or as a word.
    cache = None if str(cache).lower() in ("none", "null", "") else str(cache).upper()
    if cache not in (None, "FP8"):
        raise FormatError(f"its KV cache is {cache}, and only FP8 has a twin")

    def dequantise(checkpoint: Checkpoint) -> None:
        for name, scale in scaled.scaled_weights(checkpoint).items():
            if f"{scale}_2" in checkpoint.tensors:
                _put_nvfp4(checkpoint, name, scale, by_layer)
            else:
                _put_fp8(checkpoint, name, scale)

    bits = min((each.bits for each in map(_INPUTS.get, algorithms) if each), default=None)
    return Format(Storage(f"ModelOpt {' and '.join(algorithms)}", bits, bool(cache)), dequantise)


def _algorithms(settings: dict[str, Any]) -> dict[str, str]:
    """Return the `quant_algo` of each layer or group of layers, or of all under an empty name."""
    if layers := settings.get("quantized_layers"):
        return {name: str(each["quant_algo"]).upper() for name, each in layers.items()}
    algorithm, groups = str(settings["quant_algo"]).upper(), settings.get("config_groups") or {}
    # Earlier releases say NVFP4 of weights alone too, and only their groups tell the difference.
    is_weights_only = groups and not any(each.get("input_activations") for each in groups.values())
    return {"": _WEIGHTS_ONLY if algorithm == "NVFP4" and is_weights_only else algorithm}


def _put_fp8(checkpoint: Checkpoint, name: str, scale: str) -> None:
    numbers, scales = scaled.take_fp8(checkpoint, name), checkpoint.take(scale)
    block, inputs = None, FP8
    # Blocks have their scales in two dimensions, with or without a dimension of 1 after each.
    grid = [*numbers.shape[:-2], *(-(-size // _BLOCK) for size in numbers.shape[-2:])]
    if scales.itemsize == 1:
        block, inputs = (1, MX_GROUP), MXFP8
    elif scales.numel() > 1 and [*scales.shape] in (grid, [*grid[:-1], 1, grid[-1], 1]):
        block, inputs = (_BLOCK, _BLOCK), _BLOCK_INPUTS
    inputs = scaled.fixed_if_stored(checkpoint, name, inputs)
    scaled.put_scaled(checkpoint, name, numbers, scales, block, inputs)


def _put_nvfp4(checkpoint: Checkpoint, name: str, scale: str, by_layer: dict[str, str]) -> None:
    """Replace an NVFP4 weight with a plain one, whose inputs are rounded if its algorithm says so.

    A layer with 16-bit inputs may still have an input scale, which calibration has left behind.
    """
    input_unit = scaled.fixed_if_stored(checkpoint, name, FP8).scale
    parts = name.split(".")
    holders = (".".join(parts[:count]) for count in range(len(parts), -1, -1))
    own = next((by_layer[each] for each in holders if each in by_layer), None)
    if own == "NVFP4" and input_unit is None:
        raise FormatError(f"it has no input_scale for {name}")
    rounds = input_unit is not None and own != _WEIGHTS_ONLY and "NVFP4" in by_layer.values()
    inputs = replace(NVFP4, scale_unit=input_unit or 1) if rounds else None
    scales, unit, words = (
        checkpoint.take(scale),
        checkpoint.take(f"{scale}_2"),
        checkpoint.tensors[name],
    )
    # The experts of Llama 4 and gpt-oss have their inputs first, and are packed along those.
    is_transposed = words.dim() == scales.dim() == 3 and words.shape[2] == scales.shape[2]
    if is_transposed:
        checkpoint.tensors[name], scales = words.transpose(1, 2), scales.transpose(1, 2)
    numbers = scaled.take_fp4(checkpoint, name)
    scaled.put_scaled(checkpoint, name, numbers, scales, (1, 16), inputs, unit)
    if is_transposed:
        checkpoint.tensors[name] = checkpoint.tensors[name].transpose(1, 2)
