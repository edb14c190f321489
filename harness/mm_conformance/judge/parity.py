"""Computes the parity figures: top-token agreement, logprob difference and KL divergence.

Each figure is computed for the target and for the twin. They are reported, and no verdict uses
them.
"""

import functools
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from mm_conformance.protocol.engine import Answer
from mm_conformance.recording.scores import BEST, CHOSEN, TOP, Scores
from mm_conformance.results.measures import Sums

_Table = NDArray[np.float64]


def sums_of(answer: Answer, scores: Scores) -> Sums:
    """Sum top-token agreement, logprob difference and KL divergence over one answer's steps.

    Each total compares the target, and also the twin, with the reference. If the target gives no
    logprobs, only the agreement is counted. In a sampled answer, the target's best listed token
    stands for its choice, and without logprobs nothing is counted. Nor is an answer under a
    `response_format`, which need not list the reference's best token.
    """
    count = len(answer.tokens)
    reference = scores.reference[:count]
    twin = reference if scores.twin is None else scores.twin[:count]
    rows, best = np.arange(count), reference[:, BEST.start]
    if answer.is_constrained or (answer.sampling and not answer.top_k):
        return Sums()
    chosen = (answer.top_ids == np.array(answer.tokens)[:, None]) if answer.top_k else None
    listed = answer.top_logprobs if answer.sampling else chosen
    column = 0 if listed is None else listed.argmax(axis=1)
    choices = TOP.start + column if answer.sampling else CHOSEN, twin.argmax(axis=1)
    agreeing = _pair(reference[rows, choice] >= best for choice in choices)
    if not answer.top_k:
        return Sums(count, agreeing)
    sides, expected = (answer.top_logprobs, twin[:, TOP]), reference[:, TOP]
    with np.errstate(all="ignore"):
        difference = _pair(np.abs(side - expected)[rows, column] for side in sides)
        return Sums(count, agreeing, count, difference, _pair(_kl(expected, s) for s in sides))


def total(parts: Iterable[Sums]) -> Sums:
    """Add up the totals of several answers."""
    return functools.reduce(added, parts, Sums())


def added(one: Sums, other: Sums) -> Sums:
    """Add up the totals of two answers."""

    def both(name: str) -> tuple[float, float]:
        ours, theirs = getattr(one, name), getattr(other, name)
        return ours[0] + theirs[0], ours[1] + theirs[1]

    steps, measured = one.steps + other.steps, one.measured_steps + other.measured_steps
    return Sums(steps, both("agreeing"), measured, both("difference"), both("kl"))


def _kl(reference: _Table, other: _Table) -> _Table:
    """Estimate KL(reference ‖ other) at each step, from two tables of logprobs of the same tokens.

    All unlisted tokens are taken as one token, so the estimate tends to be too low. That token gets
    a probability of at least 1e-6, since less is lost in the rounding of the logprobs.
    """
    p, q = (
        np.hstack([np.exp(t), np.maximum(1 - np.exp(t).sum(axis=1, keepdims=True), 1e-6)])
        for t in (reference, other.astype(float))
    )
    # Adding q - p keeps each term from being negative, however the logprobs were rounded.
    terms = np.where(p > 0, p * np.log(p / q), 0) - p + q
    return np.asarray(terms.sum(axis=1))


def _pair(sides: Iterable[object]) -> tuple[float, float]:
    target, twin = (float(np.sum(side)) for side in sides)  # type: ignore[call-overload]
    return target, twin
