"""The figures that people quote for parity, each beside the twin's. No verdict uses them."""

from collections.abc import Iterable
from dataclasses import astuple

import numpy as np
from numpy.typing import NDArray

from mm_conformance.protocol.engine import Answer
from mm_conformance.recording.scores import BEST, CHOSEN, TOP, Scores
from mm_conformance.results.measures import Sums

_Table = NDArray[np.float64]


def sums_of(answer: Answer, scores: Scores) -> Sums:
    count = len(answer.tokens)
    reference = scores.reference[:count]
    twin = reference if scores.twin is None else scores.twin[:count]
    rows, best = np.arange(count), reference[:, BEST.start]
    choices = CHOSEN, twin.argmax(axis=1)
    agreeing = _pair(reference[rows, choice] >= best for choice in choices)
    if not answer.top_k:
        return Sums(count, agreeing)
    chosen = (answer.top_ids == np.array(answer.tokens)[:, None]).argmax(axis=1)
    sides, expected = (answer.top_logprobs, twin[:, TOP]), reference[:, TOP]
    with np.errstate(all="ignore"):
        difference = _pair(np.abs(side - expected)[rows, chosen] for side in sides)
        return Sums(count, agreeing, count, difference, _pair(_kl(expected, s) for s in sides))


def total(parts: Iterable[Sums]) -> Sums:
    steps, agreeing, measured, difference, kl = zip(*map(astuple, (Sums(), *parts)), strict=True)
    pairs = (_pair(zip(*each, strict=True)) for each in (agreeing, difference, kl))
    return Sums(sum(steps), next(pairs), sum(measured), *pairs)


def _kl(reference: _Table, other: _Table) -> _Table:
    """From the reference to the other side, with all unlisted tokens taken as one.

    That makes it a lower bound. A rest below the rounding of the logprobs counts as that much.
    """
    p, q = (
        np.hstack([np.exp(t), np.maximum(1 - np.exp(t).sum(axis=1, keepdims=True), 1e-6)])
        for t in (reference, other.astype(float))
    )
    # Each term is positive, whatever the rounding.
    terms = np.where(p > 0, p * np.log(p / q), 0) - p + q
    return np.asarray(terms.sum(axis=1))


def _pair(sides: Iterable[object]) -> tuple[float, float]:
    target, twin = (float(np.sum(side)) for side in sides)  # type: ignore[call-overload]
    return target, twin
