"""Measures how far a tensor of the target is from the reference's, relative to the tensor's size or
as a multiple of the twin's distance."""

from typing import Any

import torch

from mm_conformance.protocol.modules import NOT_FINITE

# The least noise floor in each dtype, as a share of a row's norm. It is the error of one rounding,
# or in float32 the error of a long sum.
_RESOLUTION = {"bfloat16": 2.0**-9, "float16": 2.0**-12, "float32": 2e-5}


def distance(theirs: Any, ours: Any) -> float:
    """Return how far the target's tensor is from the reference's, between 0 and 1.

    It is the mean over the rows of the difference's norm, as a share of the reference's norm. A row
    counts as at most 1, also if the target's row is not finite.
    """
    ours = ours.detach().float().cpu().reshape(-1, ours.shape[-1])
    shares = _differences(theirs.reshape(ours.shape), ours) / ours.norm(dim=1).clamp(min=1e-30)
    return float(shares.nan_to_num(1, 1).clamp(max=1).mean())


def row_floors(ours: Any, twin: Any, dtype: str) -> Any:
    """Return each row's noise floor, from the distance between the twin's row and the reference's.

    Each row has its own floor, since a few tokens hold numbers thousands of times the usual size.
    No floor is below the median of the rows' distances, or below the error that `dtype`'s
    resolution alone gives a row of that size.
    """
    floors = (twin - ours).norm(dim=1).nan_to_num(0, 0)
    least = (_RESOLUTION[dtype] * ours.norm(dim=1)).nan_to_num(0, 0)
    return floors.maximum(floors.median()).maximum(least).clamp(min=1e-30)


def row_ratios(theirs: Any, ours: Any, floors: Any) -> Any:
    """Return each row's distance between target and reference, divided by the row's floor."""
    return (_differences(theirs.reshape(ours.shape), ours) / floors).clamp(max=NOT_FINITE)


def rms(values: Any) -> float:
    return float(values.double().square().mean().sqrt()) if len(values) else 0.0


def _differences(theirs: Any, ours: Any) -> Any:
    """Return the norm of each row's difference, or infinity if the target's row is not finite.

    A row that is not finite on the reference's side gives 0. The reference was given such a row, so
    the row shows nothing.
    """
    differences = (theirs - ours).norm(dim=1, dtype=torch.float64).nan_to_num(torch.inf, torch.inf)
    return differences.where(ours.isfinite().all(1), 0)
