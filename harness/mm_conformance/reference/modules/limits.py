"""Measures a tensor of the target against the limits of the verdict on 4-bit activations."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from mm_conformance.protocol.deviations import Deviation, Stage
from mm_conformance.protocol.modules import WRONG
from mm_conformance.reference.modules.errors import rms, row_floors

# A row's error may be twice its floor. It may be four times its floor while that is under a tenth
# of the row, since engines differ more in a dtype's roundings. It may always be a fiftieth of the
# row, which is far less than 4-bit rounding adds.
_COARSE_TIMES, _FINE_UP_TO, _LEAST_ERROR = 2.0, 0.1, 0.02
_LEAST_SCALE_LIMIT, _STANDARD_ERRORS = 0.025, 6
# A few rows do not show how their scales spread. So this many more are assumed, which spread by
# this share of the floor.
_ASSUMED_ROWS, _ASSUMED_SPREAD = 3, 0.25


@dataclass(frozen=True)
class Rows:
    """The same rows of one tensor, as the target, the reference and its twin have them."""

    theirs: Any
    ours: Any
    twin: Any


def deviations_of(
    module: str,
    side: Literal["input", "output"],
    rows: Rows,
    groups: list[tuple[Stage | None, Any]],
    dtype: str,
) -> Iterator[Deviation]:
    """Yield the scale and the error of each group of rows, such as the prefill's.

    Each group has a stage and a mask of its rows. The twin's bias and spread are taken over all.
    """
    sizes = rows.ours.norm(dim=1)
    is_judged = (sizes > 0) & sizes.isfinite() & sum(mask for _, mask in groups).bool()  # type: ignore[union-attr]
    if not is_judged.any():
        return
    theirs, ours, twin, sizes = (
        each[is_judged] for each in (rows.theirs, rows.ours, rows.twin, sizes)
    )
    floors = row_floors(ours, twin, dtype) / sizes
    floors = floors.maximum(floors.median())
    allowed = (_COARSE_TIMES * floors).maximum((WRONG * floors).clamp(_LEAST_ERROR, _FINE_UP_TO))
    errors = ((theirs - ours).norm(dim=1) / sizes).nan_to_num(1e6, 1e6).clamp(max=1e6)
    scales, twins = (
        (((each - ours) * ours).sum(1) / sizes**2).nan_to_num(0).clamp(-1, 1)
        for each in (theirs, twin)
    )
    bias, assumed = float(twins.mean()), _ASSUMED_SPREAD * float(floors.median())
    squares = float((twins - bias).square().sum()) + _ASSUMED_ROWS * assumed**2
    spread = math.sqrt(squares / (len(twins) - 1 + _ASSUMED_ROWS))
    for stage, mask in groups:
        if count := int((is_in := mask[is_judged]).sum()):
            scale = float(scales[is_in].mean())
            # The twin's way to round may have a bias, and another correct way less or more of it.
            limit = _LEAST_SCALE_LIMIT + abs(bias) * (1.5 if bias * scale > 0 else 0.5)
            limit += spread * (0.5 + _STANDARD_ERRORS / math.sqrt(count))
            yield Deviation(module, side, "scale", scale, limit, stage)
            if error := rms(errors[is_in]):
                # One row alone may be twice as far off as many are on the whole.
                limit = error / rms((errors / allowed)[is_in]) * (1 + 1 / count)
                yield Deviation(module, side, "error", error, limit, stage)
