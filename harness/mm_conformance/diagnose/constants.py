"""Searches for the value that a target has in place of one of the model's constants.

The usual wrong values are tried first. Between two values that were tried, the differences of the
logprobs change nearly in a straight line, which tells the next value to try.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mm_conformance.protocol.engine import Answer
from mm_conformance.recording.scores import TOP, Scores

Differences = NDArray[np.float64]

# A further value is tried only if it promises to leave at most this share of the error.
_WORTH_TRYING = 0.9
# A rounder value is preferred if it promises at most this multiple of the least error.
_AS_GOOD = 1.05
_MOST_DIGITS = 6


@dataclass(frozen=True)
class Constant:
    """A number of the language model, such as the RoPE base, that ports often get wrong."""

    usual: Callable[[float], Iterable[float]]
    """Gives the wrong values to try first, from the model's own value."""
    is_logarithmic: bool = True
    """Whether the logprobs follow the value's logarithm more closely than the value itself."""


def differences(answer: Answer, scores: Scores) -> Differences:
    """Return how far each of the answer's top logprobs is from the scores, less its step's mean."""
    gaps = answer.top_logprobs - scores.reference[: len(answer.tokens), TOP]
    gaps = gaps[np.isfinite(gaps).all(1)]
    return np.asarray((gaps - gaps.mean(1, keepdims=True)).ravel(), np.float64)


def best_value(tried: Mapping[float, Differences]) -> float:
    return min(tried, key=lambda value: float(np.linalg.norm(tried[value])))


def next_value(constant: Constant, tried: Mapping[float, Differences]) -> float | None:
    """Return a value beside the best one so far that should fit clearly better, or None."""
    best, values = best_value(tried), sorted(tried)
    place, error = values.index(best), float(np.linalg.norm(tried[best]))
    neighbours = [each for each in values[max(0, place - 1) : place + 2] if each != best]
    guesses = filter(None, (_guess(constant, tried, best, each) for each in neighbours))
    promised, value = min(guesses, default=(error, None))
    return value if promised < _WORTH_TRYING * error else None


def spelt(value: float) -> str:
    """Write a value as a config file would, such as `10000`, `0.125` or `1e-06`."""
    return f"{value:.0f}" if value >= 1000 else f"{value:.5g}"


def _guess(
    constant: Constant, tried: Mapping[float, Differences], best: float, other: float
) -> tuple[float, float] | None:
    """Return the least error on the line through two tried values, and a round value that has it.

    Return None if that value has been tried.
    """
    to_axis, from_axis = (math.log, math.exp) if constant.is_logarithmic else (float, float)
    slope, span = tried[other] - tried[best], to_axis(other) - to_axis(best)
    if not slope.any():
        return None

    def error_at(share: float) -> float:
        return float(np.linalg.norm(tried[best] + share * slope))

    share = float(np.clip(-(tried[best] @ slope) / (slope @ slope), -1, 1))
    exact = from_axis(to_axis(best) + share * span)
    for digits in range(1, _MOST_DIGITS + 1) if exact > 0 else ():
        value = float(f"{exact:.{digits}g}")
        error = error_at((to_axis(value) - to_axis(best)) / span)
        if value not in tried and (error <= _AS_GOOD * error_at(share) or digits == _MOST_DIGITS):
            return error, value
    return None
