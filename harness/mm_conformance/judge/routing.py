"""Judges the experts that a target reports having chosen. docs/experts.md explains the limit."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mm_conformance.judge.flips import LEAST_ROUTER_NOISE
from mm_conformance.judge.noise import Vector
from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.reference import ModelFacts
from mm_conformance.protocol.routing import told_experts
from mm_conformance.recording.scores import Routers
from mm_conformance.results.checks import Flaw
from mm_conformance.results.measures import Figure

_WORST_LEAD = 8.0
"""How many noise floors an expert that the target omits may score above one that it takes."""


def count_flaws(answer: Answer, facts: ModelFacts) -> Iterator[Flaw]:
    """Yield a flaw for the first layer in which the target takes the wrong number of experts.

    The right number is the model's number of active experts for a token. Nothing is yielded unless
    the target reports its routing.
    """
    if not facts.experts or (ids := told_experts(answer.routing, facts.experts)) is None:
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
    """Yield a flaw for the first layer in which the target takes a clearly wrong expert.

    An expert is wrong if the reference scores it below one that the target left out, by more than 8
    noise floors times `tolerance`. Media tokens are looked at only if no text token has such an
    expert. Nothing is yielded unless the reference replayed the target's routing.
    """
    if not routers or not routers.is_replayed or not facts.experts:
        return
    is_media = np.zeros(len(routers.leads), bool)
    is_media[: len(prompt_ids)] = np.isin(prompt_ids, facts.placeholder_ids)
    leads, floors = routers.leads.astype(float), router_floors(routers, is_media)
    limit = _WORST_LEAD * tolerance
    for kind, rows in (("routing", ~is_media), ("media-routing", is_media)):
        ratios = np.where(rows[:, None], np.nan_to_num(leads / floors), 0)
        for column, layer in zip(range(ratios.shape[1]), facts.experts.layers, strict=False):
            if ratios[token := int(ratios[:, column].argmax()), column] > limit:
                step = token + 1 - len(prompt_ids)
                place = f"at step {step}" if step > 0 else f"for token {token} of the prompt"
                figure = Figure(float(ratios[token, column]), limit)
                text = (
                    f"in layer {layer}, {place}, the target takes an expert that lies below the "
                    f"reference's cut, by {figure}"
                )
                yield Flaw(kind, text, max(step, 0), layer, figure)
                return


def router_floors(routers: Routers, is_media: NDArray[Any]) -> Vector:
    """Return the noise floor of the routers' scores, for each token and each layer.

    Each router has one level of noise for text tokens, and another for the tokens that `is_media`
    marks. The level is raised for tokens that are noisier than usual across the layers.
    """
    noise = np.abs(np.nan_to_num(routers.noise.astype(float), posinf=0, neginf=0))
    levels = np.full(noise.shape, LEAST_ROUTER_NOISE)
    for rows in (is_media, ~is_media):
        if rows.any():
            levels[rows] = np.maximum(LEAST_ROUTER_NOISE, np.sqrt((noise[rows] ** 2).mean(axis=0)))
    by_token = np.sqrt(((noise / levels) ** 2).mean(axis=1, keepdims=True))
    return np.asarray(levels * np.maximum(1, by_token))
