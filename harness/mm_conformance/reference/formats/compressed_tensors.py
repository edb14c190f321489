"""Dequantises compressed-tensors checkpoints, as llm-compressor writes them.

The format's library unpacks and scales the weights. The config is read here, since each release of
the library rejects the fields of some other releases. The steps are put together here too, since
the library's own sequence rounds FP4 weights to bfloat16.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, dequantize
from compressed_tensors.utils.match import match_name

from mm_conformance.protocol.precision import Storage
from mm_conformance.reference.formats.layers import (
    Checkpoint,
    Format,
    FormatError,
    require_quantised,
)
from mm_conformance.reference.rounding import MXFP4, Rounding
from mm_conformance.reference.weights import Weight

_LAYOUTS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
    "dense",  # Where only the KV cache is quantised.
)
_ARGUMENTS = ("num_bits", "type", "symmetric", "group_size", "strategy", "block_structure")
# Rotations at these places are part of the stored weights. The others happen as the model runs.
_FUSED_TRANSFORMS = ("weight_input", "weight_output")
_WORD_BITS = 32
# A config's targets name a layer as it was in memory, where transformers nests it differently than
# on disk. So a layer's name is tried with each of these prefixes.
_WRAPPERS = ("model.", "model.language_model.", "language_model.model.", "")


@dataclass(frozen=True)
class _Group:
    """One of the config's groups: the layers that it targets, and how they are quantised."""

    targets: list[str]
    weights: Any
    inputs: Rounding | None
    has_fixed_inputs: bool


def format_of(settings: dict[str, Any]) -> Format:
    schemes = list((settings.get("config_groups") or {}).values())
    _refuse_other_variants(settings, schemes)
    groups = [_group(scheme) for scheme in schemes if scheme.get("weights")]
    # A scheme without weights describes an attention's KV cache.
    caches = [scheme["input_activations"] for scheme in schemes if not scheme.get("weights")]
    caches = list(filter(None, [settings.get("kv_cache_scheme"), *caches]))
    for name in {_name(cache["type"], cache["num_bits"]) for cache in caches}:
        if name != "FP8":
            raise FormatError(f"its KV cache is {name}, and only FP8 has a twin")

    def dequantise(checkpoint: Checkpoint) -> None:
        for layer, group in _groups_of(checkpoint.layers_with(".weight_scale"), groups).items():
            _put(checkpoint, layer, group)

    names = sorted({_name(group.weights.type, group.weights.num_bits) for group in groups})
    bits = min((group.inputs.bits for group in groups if group.inputs), default=None)
    name = f"compressed-tensors {' and '.join(names)}".strip()
    return Format(Storage(name, bits, bool(caches)), dequantise)


def _refuse_other_variants(settings: dict[str, Any], schemes: list[dict[str, Any]]) -> None:
    for layout in (each.get("format") for each in (settings, *schemes)):
        if layout and layout not in _LAYOUTS:
            raise FormatError(f"its layout, {layout!r}, is none of {', '.join(_LAYOUTS)}")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise FormatError("its weights are stored sparse")
    for transform in (settings.get("transform_config") or {}).get("config_groups", {}).values():
        if any(each["location"] not in _FUSED_TRANSFORMS for each in transform["apply"]):
            raise FormatError("it rotates activations as it runs")
    if any(scheme.get("output_activations") for scheme in schemes):
        raise FormatError("it quantises the outputs of layers, which the twin does not")


def _group(scheme: dict[str, Any]) -> _Group:
    weights = QuantizationArgs(**{n: v for n, v in scheme["weights"].items() if n in _ARGUMENTS})
    if not (given := scheme.get("input_activations")):
        return _Group(scheme["targets"], weights, None, False)
    strategy, is_float = given.get("strategy"), given["type"] == "float"
    if given["num_bits"] not in (4, 8):
        raise FormatError(f"its activations have {given['num_bits']} bits, and not 4 or 8")
    size: Any = "all" if strategy == "tensor" else given.get("group_size")
    inputs = Rounding(given["num_bits"], is_float, size, not given.get("symmetric", True))
    if strategy == "tensor_group":
        inputs = replace(inputs, scale_format="fp8")
    elif "uint8" in str(given.get("scale_dtype")):
        inputs = MXFP4 if inputs.bits == 4 else replace(inputs, scale_format="power-nearest")
    return _Group(scheme["targets"], weights, inputs, not given.get("dynamic"))


def _groups_of(layers: list[str], groups: list[_Group]) -> dict[str, _Group]:
    found = {layer: _group_of(layer, groups) for layer in layers}
    # If a group matches no layer, its layers have silently gone to another group.
    for group in groups:
        if not any(group is used for used in found.values()):
            targets = ", ".join(group.targets[:3])
            raise FormatError(f"its group for {targets} has no quantised layer")
    return found


def _group_of(layer: str, groups: list[_Group]) -> _Group:
    """Return the config group that targets this layer.

    A group selects layers by name, by pattern or by class, which take precedence in that order. If
    the config has only one group, every layer gets that group. Raise a `FormatError` if no group
    fits.
    """
    targets = sorted(
        ((target, group) for group in groups for target in group.targets),
        key=lambda pair: pair[0].startswith("re:"),
    )
    bare = re.sub(r"^((model|language_model)\.)+", "", layer)
    for name in (layer, *(wrapper + bare for wrapper in _WRAPPERS)):
        for target, group in targets:
            if match_name(name, target):
                return group
    kind = "Embedding" if "embed" in layer.rpartition(".")[2] else "Linear"
    for group in groups:
        if kind in group.targets or len(groups) == 1:
            return group
    raise FormatError(f"no group of its quantization_config names {layer}")


def _put(checkpoint: Checkpoint, layer: str, group: _Group) -> None:
    args, prefix = group.weights, f"{layer}.weight"
    is_packed = f"{prefix}_packed" in checkpoint.tensors
    stored = checkpoint.take(f"{prefix}_packed" if is_packed else prefix)
    require_quantised(prefix, stored)
    scales, order = checkpoint.take(f"{prefix}_scale"), checkpoint.take_if_there(f"{prefix}_g_idx")
    zeros = None if args.symmetric else checkpoint.take(f"{prefix}_zero_point")
    unit = checkpoint.take(f"{prefix}_global_scale") if args.strategy == "tensor_group" else None
    # Earlier releases store zeros here.
    needless = checkpoint.take_if_there(f"{prefix}_zero_point")
    if needless is not None and needless.read().float().any():
        raise FormatError(f"{layer} has a zero_point, though its group says that it is symmetric")
    height, width = _shape(checkpoint, prefix, stored, args.num_bits)
    tall = args.block_structure[0] if args.strategy == "block" else 1

    def of_rows(tensor: Any, rows: slice) -> Any:
        is_shared = args.strategy == "tensor"
        return tensor if is_shared else tensor[rows.start // tall : -(-rows.stop // tall)]

    def band(rows: slice) -> Any:
        levels = _levels(stored.read(rows), args.num_bits, width, is_packed)
        factors, points = scales.read(), None if zeros is None else zeros.read()
        if points is not None and points.dtype == torch.int32 and args.strategy != "tensor":
            points = unpack_from_int32(points, args.num_bits, factors.shape, packed_dim=0)
        factors = of_rows(factors, rows)
        factors = (
            decompress_mx_scale(factors) if factors.dtype == torch.uint8 else factors
        ).float()
        # With activation ordering, a group's columns lie apart.
        columns = None if order is None else order.read().argsort(stable=True)
        plain = dequantize(
            levels if columns is None else levels[:, columns],
            factors,
            None if points is None else of_rows(points, rows),
            args,
            global_scale=None if unit is None else unit.read().float(),
        )
        return plain if columns is None else plain[:, columns.argsort()]

    if args.group_size and args.group_size > 0 and scales.shape[-1] * args.group_size != width:
        raise FormatError(f"the scales of {layer} are not for groups of {args.group_size}")
    inputs = _inputs(checkpoint, layer, group)
    is_in_blocks = args.strategy == "block" and stored.is_floating_point()
    checkpoint.put(
        prefix,
        (height, width),
        band,
        [scales, zeros],
        multiple=tall,
        inputs=inputs,
        is_in_blocks=is_in_blocks,
    )


def _shape(checkpoint: Checkpoint, prefix: str, stored: Weight, bits: int) -> tuple[int, int]:
    noted = checkpoint.take_if_there(f"{prefix}_shape")
    if stored.dim() != 2:
        raise FormatError(f"{prefix} has {stored.dim()} dimensions, and not 2")
    height, words = stored.shape
    if stored.dtype != torch.int32:
        return height, words * (2 if stored.dtype == torch.uint8 else 1)
    width = words * _WORD_BITS // bits
    if noted is not None and checkpoint.has_numbers:
        width = int(noted.read()[1])
    if -(-width * bits // _WORD_BITS) != words:
        raise FormatError(f"{prefix} does not have the {bits} bits that its group says")
    return height, width


def _levels(stored: Any, bits: int, width: int, is_packed: bool) -> Any:
    if stored.dtype == torch.int32:
        return unpack_from_int32(stored, bits, torch.Size([len(stored), width]))
    if is_packed:
        return unpack_fp4_from_uint8(stored, len(stored), width, dtype=torch.float32)
    return stored.float()


def _inputs(checkpoint: Checkpoint, layer: str, group: _Group) -> Rounding | None:
    """Return how a layer's inputs are rounded, or None if they are not rounded.

    Any stored input scale or zero point that the rounding uses is taken out of the checkpoint.
    """
    inputs, prefix = group.inputs, f"{layer}.input"
    if inputs and inputs.scale_format == "fp8":
        # An expert that calibration never reached has 0 here.
        return replace(
            inputs, scale_unit=1 / (checkpoint.take_largest(f"{prefix}_global_scale") or 1)
        )
    if inputs and group.has_fixed_inputs:
        zero = checkpoint.take_if_there(f"{prefix}_zero_point")
        point = 0 if zero is None else float(zero.read().float().max())
        return replace(inputs, scale=checkpoint.take_largest(f"{prefix}_scale"), zero_point=point)
    return inputs


def _name(kind: str, bits: int) -> str:
    return f"{'FP' if kind == 'float' else 'int'}{bits}"
