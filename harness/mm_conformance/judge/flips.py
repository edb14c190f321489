"""Widens the noise check for a mixture of experts whose target does not report its routing.

Rounding can flip a router that is nearly tied between two experts. That makes a spike of error at
its token's step, and raises the error at every later step. The reference has already followed the
flips that it could find. docs/experts.md says how the numbers were set.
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
"""The distance from a tie within which a router may flip, in medians of the router's noise.

Six medians are four standard deviations.
"""
_SHARE_OF_EFFECT = 0.4
"""The largest share of the effect of flipping all near-ties that goes into the noise floor."""
_TIES_FOR_HALF_SHARE = 8
"""The number of near-ties at which half of `_SHARE_OF_EFFECT` goes into the noise floor."""
_LARGEST_SPIKE = 4.0
"""The largest spike of error that is allowed for, as a multiple of what a flip can do."""
_STEPS_PER_SPIKE = 6
"""The number of steps for which an answer is allowed one more spike, beyond its first two."""
_SPIKE_COUNTS_AS = 2.0
"""The error, in noise floors, that is counted for a spike that is allowed for."""
SHORT_ANSWER = 6
"""The most steps that an answer can have if the allowed spikes are to cover half of it."""
_CAPPED_FIELDS = "error", "uncentred", "gap", "omitted", "sparse_error"


@dataclass(frozen=True)
class Flips:
    """How far one answer's logprobs can move if rounding flips routers that are nearly tied."""

    levels: tuple[float, ...] = ()
    """For each step, the error that flips at earlier tokens can cause there."""
    spike: float = 0.0
    """The error that a flip can cause at the step of its own token. It is 0 if none can flip."""
    nearest: tuple[float, ...] = ()
    """For each step, and for the step after the last, how near any router comes to a tie.

    The unit is the router's margin from `near_tie_margins`, so a value below 1 is a near-tie.
    """

    @property
    def at_the_end(self) -> float:
        """How far a flip can move the logprob of ending after the answer's last token.

        It is 0 unless a router is close to a tie at that step.
        """
        return _LARGEST_SPIKE * self.spike if self.nearest and self.nearest[-1] < 2 else 0


def near_tie_margins(routers: Routers) -> Vector:
    """Return, for each layer, how near to a tie its router must be for rounding to flip it.

    The margin is a difference between two experts' scores. It is six times the median by which the
    twin's rounding moves that difference, and never 0.
    """
    noise = np.median(np.abs(np.nan_to_num(routers.noise.astype(float))), axis=0)
    return np.asarray(_NEAR_TIE * np.maximum(noise, LEAST_ROUTER_NOISE))


def near_ties(routers: Routers) -> NDArray[Any]:
    """Return, for each token and each layer, whether rounding could flip the router."""
    return np.asarray(np.abs(routers.leads) < near_tie_margins(routers))


def flips_of(answer: Answer, reference: Vector, routers: Routers | None) -> Flips:
    """Estimate how far this answer's logprobs can move if rounding flips routers of experts.

    `reference` is the reference's table of logprobs, which is compared with a pass in which all
    nearly tied routers were flipped. The estimate is empty without such a pass, as for a dense
    model or if the reference replayed the target's routing.
    """
    if routers is None or routers.flipped is None:
        return Flips()
    has_logprobs = answer.top_k >= FEWEST_LOGPROBS
    with np.errstate(all="ignore"):
        moved = np.nan_to_num(routers.flipped - reference, posinf=0, neginf=0)
    effects = moved[:-1, TOP if has_logprobs else BEST].std(axis=1)
    one_flip = moved[-1, BEST].std() / np.sqrt(routers.leads.shape[1])
    ties = int(near_ties(routers).sum())
    # If there are few near-ties, the reference has tried each against the target's logprobs, so
    # less needs to be allowed for. Without logprobs it could try none.
    share = _SHARE_OF_EFFECT * ties / (ties + _TIES_FOR_HALF_SHARE) if has_logprobs else 1
    gaps = np.abs(routers.leads[-len(reference) :]) / near_tie_margins(routers)
    levels = share * np.clip(effects, np.median(effects), 2 * np.median(effects))
    return Flips(tuple(levels), float(effects.max(initial=one_flip)), tuple(gaps.min(axis=1)))


def allowing_for(flips: Flips, steps: Steps, bound: float, *, is_strict: bool = False) -> Steps:
    """Return the steps' errors and noise floors, made lenient for flipped routers of experts.

    Each step's floor is raised to the error that earlier flips can cause, though not beyond
    `bound`, and is cut to three times the answer's typical floor. The largest few errors at
    near-ties are lowered to two typical floors, unless they are too large for a flip. If
    `is_strict`, that is done for fewer than half of the steps. If no router can flip, the steps are
    unchanged.
    """
    if not flips.spike:
        return steps
    usual = max(float(np.median(steps.floor)), FIXED_FLOOR)
    least = np.minimum(flips.levels, bound)
    level = max(usual, float(np.median(least)))
    floor = np.clip(steps.floor, least, 3 * level)
    size = np.max([steps.error, steps.gap / 2, steps.omitted / 2, steps.sparse_error], axis=0)
    # The error that earlier flips leave behind can flip routers that rounding alone would not.
    reach = 2 * max(1, np.median(steps.error) / usual) if steps.error.any() else np.inf
    may_spike = (np.array(flips.nearest[:-1]) < reach) & (size <= _LARGEST_SPIKE * flips.spike)
    count = (len(steps) - 1) // 2 if is_strict else 2 + len(steps) // _STEPS_PER_SPIKE
    worst = np.argsort(np.where(may_spike, -size, 0))[:count]
    most = np.full(len(steps), np.inf)
    most[worst[may_spike[worst]]] = _SPIKE_COUNTS_AS * level
    cut = {name: np.minimum(getattr(steps, name), most) for name in _CAPPED_FIELDS}
    return replace(steps, floor=floor, **cut)
