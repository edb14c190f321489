"""What a mixture of experts adds to the noise check. docs/experts.md says how it was set.

Where the target tells its routing, the reference has replayed it, and the routing is judged here.
Where it does not, a step may be off by as much as its near-ties can move it.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mm_conformance.judge.noise import FEWEST_LOGPROBS, FIXED_FLOOR, Steps, Vector
from mm_conformance.judge.verdicts import Flaw
from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.reference import ModelFacts
from mm_conformance.protocol.routing import told
from mm_conformance.recording.entries import BEST, TOP, Routers

_WORST_LEAD = 8.0
"""In floors of the router's own noise."""
_NEAR_TIE = 3.0
"""In multiples of the noise that nine in ten of a router's choices stay within."""
_FLIPS_SHARE = 1.0
_LEAST_NOISE = FIXED_FLOOR / 4


def near_tie_margins(routers: Routers) -> Vector:
    """For each router, how near to a tie it must be for rounding to flip it."""
    noise = np.quantile(np.abs(np.nan_to_num(routers.noise.astype(float))), 0.9, axis=0)
    return np.asarray(_NEAR_TIE * np.maximum(noise, _LEAST_NOISE))


def flips_floors(answer: Answer, reference: Vector, routers: Routers | None) -> Vector:
    """For each row of a score, the noise that flipped routers can add.

    The flipped pass flips every near-tie. Where a token has one, a target may well flip just that.
    Where it has many, a target flips a few of them, as the twin does too.
    """
    if routers is None or routers.flipped is None:
        return np.zeros(len(reference))
    columns = TOP if answer.top_k >= FEWEST_LOGPROBS else BEST
    with np.errstate(all="ignore"):
        moved = routers.flipped - reference
        effect = np.append(moved[:-1, columns].std(axis=1), moved[-1, BEST].std())
    ties_a_token = (routers.leads > -near_tie_margins(routers)).sum(axis=1).mean()
    return np.asarray(np.nan_to_num(effect, posinf=0) * _FLIPS_SHARE / np.sqrt(1 + ties_a_token))


def allowing_for_flips(steps: Steps, flips: Vector) -> Steps:
    """A step that flips can move counts for less, so that it neither fails nor hides the others."""
    if not len(steps) or not flips.any():
        return steps
    level = max(float(np.median(steps.floor)), FIXED_FLOOR)
    weight = level / np.maximum(level, flips[: len(steps)])
    return replace(
        steps,
        error=weight * steps.error,
        floor=np.maximum(weight * steps.floor, np.where(weight < 1, level, 0)),
        uncentred=weight * steps.uncentred,
        uncentred_floor=weight * steps.uncentred_floor,
        gap=weight * steps.gap,
        omitted=weight * steps.omitted,
    )


def count_flaws(answer: Answer, facts: ModelFacts) -> Iterator[Flaw]:
    """A layer in which the target takes another number of experts than the model does."""
    if not facts.experts or (ids := told(answer.routing, facts.experts)) is None:
        return
    wanted = facts.experts.active
    for layer, counts in zip(facts.experts.layers, (ids >= 0).sum(axis=2).T, strict=True):
        if (wrong := counts[counts != wanted]).size:
            text = f"in layer {layer} the target takes {wrong[0]} experts, and the model {wanted}"
            yield Flaw("routing", text, layer=layer)
            return


def routing_flaws(
    routers: Routers | None, prompt_ids: tuple[int, ...], facts: ModelFacts, tolerance: float
) -> Iterator[Flaw]:
    """The first layer in which the target takes an expert well below the reference's cut."""
    if not routers or not routers.is_replayed or not facts.experts:
        return
    is_media = np.zeros(len(routers.leads), bool)
    is_media[: len(prompt_ids)] = np.isin(prompt_ids, facts.placeholder_ids)
    leads, floors = routers.leads.astype(float), router_floors(routers, is_media)
    for kind, rows in (("routing", ~is_media), ("media-routing", is_media)):
        ratios = np.where(rows[:, None], np.nan_to_num(leads / floors), 0)
        for column, layer in zip(range(ratios.shape[1]), facts.experts.layers, strict=False):
            if ratios[token := int(ratios[:, column].argmax()), column] > _WORST_LEAD * tolerance:
                step = token + 1 - len(prompt_ids)
                place = f"at step {step}" if step > 0 else f"for token {token} of the prompt"
                text = (
                    f"in layer {layer}, {place}, the target takes an expert "
                    f"{leads[token, column]:.3g} below the reference's cut, where the router's "
                    f"noise floor is {floors[token, column]:.3g} (limit {_WORST_LEAD * tolerance:g})"
                )
                yield Flaw(kind, text, max(step, 0), layer)
                return


def router_floors(routers: Routers, is_media: NDArray[Any]) -> Vector:
    """A router has its level of noise, for text and for media, and some tokens are noisier."""
    noise = np.abs(np.nan_to_num(routers.noise.astype(float), posinf=0, neginf=0))
    levels = np.full(noise.shape, _LEAST_NOISE)
    for rows in (rows for rows in (is_media, ~is_media) if rows.any()):
        levels[rows] = np.maximum(_LEAST_NOISE, np.sqrt((noise[rows] ** 2).mean(axis=0)))
    by_token = np.sqrt(((noise / levels) ** 2).mean(axis=1, keepdims=True))
    return np.asarray(levels * np.maximum(1, by_token))
