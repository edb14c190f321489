"""Dequantises what AMD's Quark writes, without its library, which compiles code on import."""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from mm_conformance.protocol.precision import Storage
from mm_conformance.reference.formats import awq, scaled
from mm_conformance.reference.formats.layers import (
    Checkpoint,
    Format,
    FormatError,
    require_quantised,
)
from mm_conformance.reference.rounding import MXFP4, NVFP4, Rounding

_FP8 = "fp8_e4m3"
# By Quark's name for a type of numbers, its bits and whether they are floats.
_TYPES = {
    _FP8: (8, True),
    "fp4": (4, True),
    "int8": (8, False),
    "int4": (4, False),
    "uint4": (4, False),
}
_SCALE_RULES: dict[Any, Any] = {
    "even": "power-nearest",
    "floor": "power-below",
    "ceil": "power-above",
}
_AS_IT_RUNS = ("online_r1_rotation", "r3", "r4")


@dataclass(frozen=True)
class _Layers:
    """How the config says that some layers are quantised."""

    kind: str
    """Quark's name for the type of the weights' numbers, or empty if they are not quantised."""
    block: tuple[int, int] | None = None
    inputs: Rounding | None = None
    has_fixed_inputs: bool = False


def format_of(settings: dict[str, Any]) -> Format:
    _refuse_other_variants(settings)
    named = {**(settings.get("layer_quant_config") or {}), "*": settings["global_quant_config"]}
    groups = {pattern: _layers(own) for pattern, own in named.items()}
    is_reordered = (settings.get("export") or {}).get("pack_method", "reorder") == "reorder"

    def dequantise(checkpoint: Checkpoint) -> None:
        for name, scale in scaled.scaled_weights(checkpoint).items():
            layer = name.removesuffix(".weight")
            group = next(own for pattern, own in groups.items() if fnmatchcase(layer, pattern))
            _put(checkpoint, name, scale, group, is_reordered=is_reordered)
        # Quark keeps the attention's scales as those of the projections' outputs.
        for part in ("q_proj.", "k_proj.", "v_proj.", "prob_"):
            for attention in checkpoint.layers_with(f".{part}output_scale"):
                found = checkpoint.take(f"{attention}.{part}output_scale")
                checkpoint.tensors[f"{attention}.{part.partition('_')[0]}_scale"] = found

    kinds = sorted({group.kind for group in groups.values() if group.kind})
    bits = min((group.inputs.bits for group in groups.values() if group.inputs), default=None)
    has_cache = any(own.get("output_tensors") for own in _with_the_cache(settings).values())
    return Format(Storage(f"Quark {' and '.join(kinds)}", bits, has_cache), dequantise)


def _with_the_cache(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of all layers by their patterns, with those for the KV cache."""
    named = (settings.get("layer_quant_config") or {}) | (
        settings.get("kv_cache_quant_config") or {}
    )
    return {"*": settings["global_quant_config"], **named}


def _refuse_other_variants(settings: dict[str, Any]) -> None:
    if settings.get("layer_type_quant_config"):
        raise FormatError("it chooses the layers' settings by their class")
    algorithms = settings.get("algo_config") or []
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
        if any(map(algorithm.get, _AS_IT_RUNS)):
            raise FormatError("it rotates activations as it runs")
    for pattern, own in _with_the_cache(settings).items():
        outputs = own.get("output_tensors")
        if outputs and not pattern.endswith(("q_proj", "k_proj", "v_proj")):
            raise FormatError("it quantises the outputs of layers, which the twin does not")
        if outputs and outputs["dtype"] != _FP8:
            raise FormatError(f"its KV cache is {outputs['dtype']}, and only FP8 has a twin")


def _layers(settings: dict[str, Any]) -> _Layers:
    if not settings.get("weight"):
        return _Layers("")
    weight = _first_stage(settings["weight"])
    block = weight.get("block_size") or ((1, wide) if (wide := weight.get("group_size")) else None)
    if weight["dtype"].endswith("int4") and weight["qscheme"] != "per_group":
        raise FormatError("its 4-bit integers are not in groups")
    if weight["dtype"] == "int8" and (block or not weight.get("symmetric", True)):
        raise FormatError("its 8-bit integers are in groups, or have zero points")
    layers = _Layers(weight["dtype"], block and (block[0], block[1]))
    if not (given := settings.get("input_tensors")):
        return layers
    spec = _first_stage(given)
    if isinstance(given, list):
        return replace(layers, inputs=NVFP4)
    size: Any = "all" if spec["qscheme"] == "per_tensor" else spec.get("group_size")
    inputs = Rounding(*_TYPES[spec["dtype"]], size, spec.get("symmetric") is False)
    if spec.get("scale_format") == "e8m0" and inputs.bits == 4:
        inputs = MXFP4
    elif spec.get("scale_format") == "e8m0":
        inputs = replace(
            inputs, scale_format=_SCALE_RULES[spec.get("scale_calculation_mode") or "even"]
        )
    if weight["dtype"].endswith("int4"):
        raise FormatError("it rounds the inputs of layers with 4-bit integers")
    return replace(layers, inputs=inputs, has_fixed_inputs=not spec["is_dynamic"])


def _first_stage(spec: Any) -> dict[str, Any]:
    """Return how a tensor's numbers are quantised. Only NVFP4 may have a second stage."""
    first, *others = spec if isinstance(spec, list) else [spec]
    kinds = [each["dtype"] for each in (first, *others)]
    if kinds[0] not in _TYPES or (others and (kinds != ["fp4", _FP8] or first["group_size"] != 16)):
        raise FormatError(
            f"Quark's {' with '.join(kinds)} is neither NVFP4 nor one of {', '.join(_TYPES)}"
        )
    return dict(first)


def _put(
    checkpoint: Checkpoint, name: str, scale: str, group: _Layers, *, is_reordered: bool
) -> None:
    require_quantised(name, checkpoint.tensors[name])
    scales = checkpoint.take(scale)
    if group.kind.endswith("int4"):
        words, zeros = checkpoint.take(name), checkpoint.take(f"{name}_zero_point")
        is_signed = group.kind == "int4"
        awq.put_by_outputs(
            checkpoint, name, words, zeros, scales, is_signed=is_signed, is_reordered=is_reordered
        )
        return
    if not group.kind:
        raise FormatError(f"{name} has a scale, though its settings say that it is not quantised")
    take = {_FP8: scaled.take_fp8, "fp4": scaled.take_fp4}.get(group.kind, Checkpoint.take)
    if (
        zeros_too := checkpoint.take_if_there(f"{name}_zero_point")
    ) is not None and zeros_too.read().float().any():
        raise FormatError(f"{name} has a zero_point, though its settings say that it is symmetric")
    numbers, unit = take(checkpoint, name), checkpoint.take_if_there(f"{scale}_2")
    inputs = _inputs(checkpoint, name, group)
    scaled.put_scaled(checkpoint, name, numbers, scales, group.block, inputs, unit)


def _inputs(checkpoint: Checkpoint, name: str, group: _Layers) -> Rounding | None:
    """Return how a layer's inputs are rounded, and take their scale out of the checkpoint."""
    if group.inputs == NVFP4:
        return replace(
            NVFP4, scale_unit=checkpoint.take_largest(scaled.beside(name, "input_scale_2")) or 1
        )
    if not group.inputs or not group.has_fixed_inputs:
        return group.inputs
    zero = checkpoint.take_if_there(scaled.beside(name, "input_zero_point"))
    point = 0 if zero is None else float(zero.read().float().max())
    return replace(
        group.inputs,
        scale=checkpoint.take_largest(scaled.beside(name, "input_scale")),
        zero_point=point,
    )
