"""What the noise check allows a black box with experts. docs/experts.md says how it was set.

Rounding flips a router that is nearly tied. That makes a spike at its token's step, and raises the
error at every later one. The reference has followed the flips that it could find.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mm_conformance.judge.noise import FIXED_FLOOR, Steps, Vector
from mm_conformance.protocol.engine import FEWEST_LOGPROBS, Answer
from mm_conformance.recording.scores import BEST, TOP, Routers

LEAST_ROUTER_NOISE = FIXED_FLOOR / 4
_NEAR_TIE = 6.0
"""In medians of a router's noise, which is four standard deviations."""
_SHARE, _FEW_TIES = 0.4, 8
"""Of the effect of all near-ties, what goes into the floor; and at how many, half of that."""
_SPIKE, _STEPS_A_SPIKE, _COUNTS_AS = 4.0, 6, 2.0
SHORT_ANSWER = 6
"""Up to this many steps, the spikes that are allowed for could be half of an answer."""


@dataclass(frozen=True)
class Flips:
    """What flips can do to one answer."""

    levels: tuple[float, ...] = ()
    """To each step, from earlier tokens."""
    spike: float = 0.0
    """To the step of the token that flips."""
    nearest: tuple[float, ...] = ()
    """For each row of a score: its token's nearest tie, in margins."""

    @property
    def at_the_end(self) -> float:
        """How far they can move the choice to stop."""
        return _SPIKE * self.spike if self.nearest and self.nearest[-1] < 2 else 0


def near_tie_margins(routers: Routers) -> Vector:
    """For each layer, how near to a tie its router must be for rounding to flip it."""
    noise = np.median(np.abs(np.nan_to_num(routers.noise.astype(float))), axis=0)
    return np.asarray(_NEAR_TIE * np.maximum(noise, LEAST_ROUTER_NOISE))


def near_ties(routers: Routers) -> NDArray[Any]:
    return np.asarray(np.abs(routers.leads) < near_tie_margins(routers))


def flips_of(answer: Answer, reference: Vector, routers: Routers | None) -> Flips:
    if routers is None or routers.flipped is None:
        return Flips()
    has_logprobs = answer.top_k >= FEWEST_LOGPROBS
    with np.errstate(all="ignore"):
        moved = np.nan_to_num(routers.flipped - reference, posinf=0, neginf=0)
    effects = moved[:-1, TOP if has_logprobs else BEST].std(axis=1)
    one_flip = moved[-1, BEST].std() / np.sqrt(routers.leads.shape[1])
    ties = int(near_ties(routers).sum())
    # Few near-ties have all been tried, if there were logprobs to try them on.
    share = _SHARE * ties / (ties + _FEW_TIES) if has_logprobs else 1
    gaps = np.abs(routers.leads[-len(reference) :]) / near_tie_margins(routers)
    levels = share * np.clip(effects, np.median(effects), 2 * np.median(effects))
    return Flips(tuple(levels), float(effects.max(initial=one_flip)), tuple(gaps.min(axis=1)))


def allowing_for(flips: Flips, steps: Steps, bound: float, *, is_strict: bool = False) -> Steps:
    """With their level as the least floor, and with a few spikes at near-ties cut down.

    If `is_strict`, most steps must stand as they are.
    """
    if not flips.spike:
        return steps
    usual = max(float(np.median(steps.floor)), FIXED_FLOOR)
    least = np.minimum(flips.levels, bound)
    level = max(usual, float(np.median(least)))
    floor = np.clip(steps.floor, least, 3 * level)
    size = np.max([steps.error, steps.gap / 2, steps.omitted / 2, steps.sparse_error], axis=0)
    # What is left of other flips reaches routers that rounding alone does not.
    reach = 2 * max(1, np.median(steps.error) / usual) if steps.error.any() else np.inf
    may_spike = (np.array(flips.nearest[:-1]) < reach) & (size <= _SPIKE * flips.spike)
    count = (len(steps) - 1) // 2 if is_strict else 2 + len(steps) // _STEPS_A_SPIKE
    worst = np.argsort(np.where(may_spike, -size, 0))[:count]
    most = np.full(len(steps), np.inf)
    most[worst[may_spike[worst]]] = _COUNTS_AS * level
    cut = {name: np.minimum(getattr(steps, name), most) for name in _CUT}
    return replace(steps, floor=floor, **cut)


_CUT = "error", "uncentred", "gap", "omitted", "sparse_error"
