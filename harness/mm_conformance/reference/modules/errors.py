"""How far a tensor of the target is from the reference's, as a multiple of the twin's distance."""

from typing import Any

import torch

from mm_conformance.protocol.modules import NOT_FINITE

# The least floor, as a share of a row's length: one rounding, or in float32 a long sum's.
_RESOLUTION = {"bfloat16": 2.0**-9, "float16": 2.0**-12, "float32": 2e-5}


def distance(theirs: Any, ours: Any) -> float:
    """The rows' mean difference, as a share of their length."""
    ours = ours.detach().float().cpu().reshape(-1, ours.shape[-1])
    shares = _differences(theirs.reshape(ours.shape), ours) / ours.norm(dim=1).clamp(min=1e-30)
    return float(shares.nan_to_num(1, 1).clamp(max=1).mean())


def row_floors(ours: Any, twin: Any, dtype: str) -> Any:
    """Each row has its own, since a few tokens hold numbers thousands of times the usual."""
    floors = (twin - ours).norm(dim=1).nan_to_num(0, 0)
    least = (_RESOLUTION[dtype] * ours.norm(dim=1)).nan_to_num(0, 0)
    return floors.maximum(floors.median()).maximum(least).clamp(min=1e-30)


def row_ratios(theirs: Any, ours: Any, floors: Any) -> Any:
    return (_differences(theirs.reshape(ours.shape), ours) / floors).clamp(max=NOT_FINITE)


def rms(values: Any) -> float:
    return float(values.double().square().mean().sqrt()) if len(values) else 0.0


def _differences(theirs: Any, ours: Any) -> Any:
    """A row that is not finite on the reference's side was given so, and shows nothing."""
    differences = (theirs - ours).norm(dim=1, dtype=torch.float64).nan_to_num(torch.inf, torch.inf)
    return differences.where(ours.isfinite().all(1), 0)
