"""Rounds numbers as 8-bit, 4-bit and TF32 arithmetic do."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch.nn import functional

from mm_conformance.protocol.precision import Precision

_LARGEST_FLOAT = {8: 448.0, 4: 6.0}
# From this mantissa on, a number is rounded up to the next power of two.
_CARRIES_FROM = {8: 1.9375, 4: 1.75}
_TINY = 1e-12


@dataclass(frozen=True)
class Rounding:
    """A way to round a tensor to the nearest values of 8 bits or fewer. Call it on the tensor.

    The result has the tensor's shape and magnitude, and is still in floats. The scales are worked
    out from the tensor's numbers, unless `scale` fixes a single scale.
    """

    bits: int
    is_float: bool = False
    group: int | Literal["all"] | None = None
    """How many numbers along the last dimension share a scale.

    None means a whole row, and `all` the whole tensor.
    """
    asymmetric: bool = False
    scale: float | None = None
    zero_point: float = 0
    scale_format: Literal["exact", "fp8", "power-above", "power-nearest", "power-below"] = "exact"
    """How a scale is rounded. Of the powers of two, only the one above never clips a number."""
    scale_unit: float = 1
    """The factor by which a scale is divided before it is rounded, if `scale_format` is `fp8`."""
    outliers: float | None = None
    """The magnitude from which a number is an outlier, as in LLM.int8.

    A column that holds an outlier is not rounded. None rounds all columns.
    """

    def widened_for(self, other: "Rounding") -> "Rounding":
        """Return whichever of this rounding and `other` has the larger fixed scale, with the larger
        of their `scale_unit`s. Engines round the inputs of layers that they fuse in that way."""
        widest = max(self, other, key=lambda each: each.scale or 0)
        return replace(widest, scale_unit=max(self.scale_unit, other.scale_unit))

    def __call__(self, values: Any) -> Any:
        if self.outliers:
            large = (values.abs() >= self.outliers).reshape(-1, values.shape[-1]).any(0)
            return values.where(large, replace(self, outliers=None)(values.where(~large, 0)))
        width = values.shape[-1]
        size = values.numel() if self.group == "all" else self.group or width
        if self.group != "all" and width % size:  # The last group is short.
            return self(functional.pad(values, (0, -width % size)))[..., :width]
        return self._of_rows(values.reshape(-1, size)).view(values.shape)

    def _of_rows(self, rows: Any) -> Any:
        half = 2 ** (self.bits - 1)
        if self.scale is None and self.asymmetric:
            low = rows.amin(-1, keepdim=True)
            step = ((rows.amax(-1, keepdim=True) - low) / (2 * half - 1)).clamp_min(_TINY)
            return (rows - low).div_(step).round_().mul_(step).add_(low)
        scale = self.scale or self._scales(rows)
        if self.is_float:
            return (as_fp8 if self.bits == 8 else _as_fp4)(rows / scale).mul_(scale)
        least = -half - self.zero_point
        return (rows / scale).round_().clamp_(least, least + 2 * half - 1).mul_(scale)

    def _scales(self, rows: Any) -> Any:
        largest = _LARGEST_FLOAT[self.bits] if self.is_float else 2 ** (self.bits - 1) - 1
        scales = rows.abs().amax(-1, keepdim=True) / largest
        if self.scale_format == "fp8":
            scales = as_fp8(scales / self.scale_unit) * self.scale_unit
        elif self.scale_format == "power-above":
            scales = scales.log2().ceil().exp2()
        elif self.scale_format != "exact":
            # The largest number keeps its exponent, unless its own rounding would raise that.
            carry = _CARRIES_FROM[self.bits] if self.scale_format == "power-nearest" else 2
            exponents = (scales * largest * 2 / carry).log2().floor()
            scales = (exponents - math.floor(math.log2(largest))).exp2()
        return scales.clamp_min(_TINY)


MX_GROUP = 32
FP8 = Rounding(8, is_float=True)
MXFP8 = Rounding(8, is_float=True, group=MX_GROUP, scale_format="power-above")
E8M0_BLOCKS = Rounding(8, is_float=True, group=128, scale_format="power-above")
"""How DeepGEMM has block-scaled FP8 weights rounded again. Any scale that is a power of 2 gives the
same mantissas, so a scale for each row of a block serves as well as one for the block."""
MXFP4 = Rounding(4, is_float=True, group=MX_GROUP, scale_format="power-below")
"""MXFP4 as its standard has it. Engines also take the other powers of two, which clip less."""
NVFP4 = Rounding(4, is_float=True, group=16, scale_format="fp8")


def of_declared_weights(precision: Precision, width: int) -> Rounding | None:
    """Return the rounding that `--declare` asks for, for a weight with `width` inputs.

    Return None if `precision` does not quantise weights.
    """
    if not precision.weight_bits:
        return None
    group = _whole_groups(precision, width)
    return Rounding(precision.weight_bits, precision.fp8_weights, group, precision.asymmetric)


def of_declared_inputs(precision: Precision, width: int) -> Rounding | None:
    """Return the rounding that `--declare` asks for, for a layer's `width` inputs.

    Return None if `precision` has neither int8 nor FP8 activations.
    """
    if not (precision.int8_activations or precision.fp8_activations):
        return None
    return Rounding(8, precision.fp8_activations, _whole_groups(precision, width))


def as_fp8(values: Any) -> Any:
    """Round the values to FP8 (E4M3), clamped to its range, and return them in float32."""
    return values.clamp(-_LARGEST_FLOAT[8], _LARGEST_FLOAT[8]).to(torch.float8_e4m3fn).float()


def as_tf32(values: Any) -> Any:
    """Round float32 values to TF32, which keeps 10 of the 23 bits of the mantissa."""
    return ((values.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def cut_to_tf32(values: Any) -> Any:
    """Truncate float32 values to TF32's 10 bits of mantissa, without rounding."""
    return (values.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32)


def _as_fp4(values: Any) -> Any:
    """Round the values to FP4 (E2M1), whose steps are a half up to 2, 1 up to 4, and 2 up to 6."""
    values = values.clamp(-_LARGEST_FLOAT[4], _LARGEST_FLOAT[4])
    step = values.abs().clamp_min(1).log2().floor().exp2() / 2
    return (values / step).round_().mul_(step)


def _whole_groups(precision: Precision, width: int) -> int | None:
    """Return the declared group size if it divides `width`, or else None for a whole row."""
    return precision.group if precision.group and width % precision.group == 0 else None
