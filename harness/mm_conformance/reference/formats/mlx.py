"""Dequantises what mlx-lm and mlx-vlm write, without MLX, which not every platform can install."""

from typing import Any

import torch

from mm_conformance.protocol.precision import Storage
from mm_conformance.reference.formats.layers import Checkpoint, Format, FormatError
from mm_conformance.reference.formats.names import as_in_transformers
from mm_conformance.reference.formats.packing import fp4_numbers, unpacked
from mm_conformance.reference.formats.scaled import put_scaled
from mm_conformance.reference.rounding import MXFP8, NVFP4, Rounding
from mm_conformance.reference.weights import Recipe, Weight

_MODES = ("affine", "mxfp4", "mxfp8", "nvfp4")
_INPUTS = {"mxfp8": MXFP8, "nvfp4": NVFP4}
# MLX's converter adds 1 to the weights of these norms, which transformers adds as it runs.
_NORMS_PLUS_ONE = ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm", "Qwen3NextRMSNorm")
# For these types of model it changes other weights, in ways that are not undone here.
_CHANGED = ("falcon_h1", "hunyuan", "step3p5", "step3p7")
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


def format_of(settings: dict[str, Any]) -> Format:
    mode = settings.get("mode", "affine")
    for each in (settings, *(own for own in settings.values() if isinstance(own, dict))):
        if each.get("mode", "affine") not in _MODES:
            raise FormatError(f"its mode, {each['mode']!r}, is none of {', '.join(_MODES)}")
    inputs = _INPUTS[mode] if settings.get("quantize_activations") else None

    def dequantise(checkpoint: Checkpoint) -> None:
        if (kind := checkpoint.outline.config.get_text_config().model_type) in _CHANGED:
            raise FormatError(f"MLX changes the weights of a {kind} model as it converts them")
        for layer in checkpoint.layers_with(".scales"):
            own = settings.get(layer)
            _put(checkpoint, layer, own if isinstance(own, dict) else settings, inputs)
        checkpoint.tensors = as_in_transformers(checkpoint.tensors, checkpoint.outline)
        _undo_conversion(checkpoint)

    name = f"MLX {settings['bits']}-bit" if mode == "affine" else f"MLX {mode.upper()}"
    return Format(Storage(name, inputs.bits if inputs else None), dequantise)


def _put(
    checkpoint: Checkpoint, layer: str, settings: dict[str, Any], inputs: Rounding | None
) -> None:
    name, mode = f"{layer}.weight", settings.get("mode", "affine")
    words, scales = checkpoint.take(name), checkpoint.take(f"{layer}.scales")
    bits, group = settings.get("bits", 0), settings.get("group_size", 0)
    if words.dtype != torch.uint32 or 32 * words.shape[-1] != bits * group * scales.shape[-1]:
        raise FormatError(
            f"{name} does not have the {bits} bits in groups of {group} that its config says"
        )
    shape = *words.shape[:-1], group * scales.shape[-1]
    if mode != "affine":
        as_fp8 = Recipe(
            name, (name, "fp8"), lambda rows: words.read(rows).view(torch.float8_e4m3fn)
        )
        numbers = Weight(shape, torch.float8_e4m3fn, as_fp8) if bits == 8 else fp4_numbers(words)
        if mode == "nvfp4":
            scales = scales.by_rows(
                "fp8", lambda rows: rows.view(torch.float8_e4m3fn), torch.float8_e4m3fn
            )
        put_scaled(checkpoint, name, numbers, scales, (1, group), inputs)
        return
    biases = checkpoint.take(f"{layer}.biases")

    def band(rows: slice) -> Any:
        groups = unpacked(words.read(rows), bits).unflatten(-1, (-1, group)).float()
        return (
            groups.mul_(scales.read(rows)[..., None]).add_(biases.read(rows)[..., None]).flatten(-2)
        )

    checkpoint.put(name, shape, band, [words, scales, biases])


def _undo_conversion(checkpoint: Checkpoint) -> None:
    """Put the channels of convolutions first again, and take 1 from the norms that MLX shifts."""
    for prefix, module in checkpoint.outline.named_modules():
        if (weight := checkpoint.tensors.get(name := f"{prefix}.weight")) is None:
            continue
        if isinstance(module, _CONVOLUTIONS):
            moved = weight.permute(0, -1, *range(1, weight.dim() - 1))
            checkpoint.tensors[name] = moved if moved.shape == module.weight.shape else weight
        elif type(module).__name__ in _NORMS_PLUS_ONE:
            checkpoint.tensors[name] = weight.by_rows(
                "less 1", lambda rows: rows.float() - 1, torch.float32
            )
