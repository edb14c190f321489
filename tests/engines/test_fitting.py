"""A request's images, on a program that was compiled for one shape."""

import numpy as np
import pytest

from mm_conformance.engines import Refusal
from mm_conformance.engines.qefficient.fitting import fitted


def test_missing_tiles_are_blank():
    pixels = fitted(np.ones((3, 3, 8, 8), np.float16), [[13, 3, 8, 8]] * 2)
    assert (pixels.dtype, pixels.sum(axis=(1, 2, 3)).tolist()) == ("float16", [192] * 3 + [0] * 10)


@pytest.mark.parametrize(
    ("shape", "compiled"), [((2, 3, 8, 8), (1, 3, 8, 8)), ((1, 5, 3, 8, 8), (1, 10, 3, 8, 8))]
)
def test_what_cannot_be_filled_is_refused_with_both_shapes(shape, compiled):
    with pytest.raises(Refusal) as refusal:
        fitted(np.ones(shape), [compiled])
    assert str(shape) in str(refusal.value) and str(compiled) in str(refusal.value)
