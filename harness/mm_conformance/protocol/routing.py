"""Checks the experts that an engine says its tokens took, so that the reference can replay them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Experts:
    """The shape of a mixture of experts."""

    layers: tuple[int, ...]
    """The numbers of the language model's layers that have experts."""
    count: int
    """The number of experts in each layer that has experts."""
    active: int
    """The number of experts that a token takes in a layer. 0 if the routers cannot be followed."""


def compact(routing: Any) -> NDArray[Any]:
    """Return the experts' ids as uint8 or int16, to save room, since a long prompt has millions.

    An id that is negative or too large for int16 becomes -1. Raise `ValueError` unless `routing`
    holds integers in the shape (tokens, layers, experts).
    """
    ids = np.asarray(routing)
    if ids.ndim != 3 or ids.dtype.kind not in "iu":
        raise ValueError("routing must be integers, in the shape (tokens, layers, experts)")
    if ids.min(initial=0) >= 0 and ids.max(initial=0) < 256:
        return ids.astype(np.uint8)
    return np.where((ids < 0) | (ids > 32767), -1, ids.astype(np.int16))


def told_experts(routing: NDArray[Any] | None, experts: Experts) -> NDArray[np.int64] | None:
    """Return an engine's `routing` cleaned up, as ids in the shape (tokens, layers, experts).

    Only the layers with experts are kept, and a last token that was not routed is dropped. The ids
    are sorted from the highest down, and padded with -1. Ids that the model lacks are left out,
    since engines that fuse their shared experts list those too. Return None if `routing` is
    missing, has the wrong number of layers, repeats an expert or leaves a token blank, or if the
    reference cannot follow this model's routers.
    """
    if routing is None or not routing.size or not experts.active:
        return None
    if len(routing) > 1 and (routing[-1] < 0).all():  # The last token has not been routed.
        routing = routing[:-1]
    if routing.shape[1] > max(experts.layers):
        routing = routing[:, experts.layers]
    if routing.shape[1] != len(experts.layers):
        return None
    ids = routing.astype(np.int64)
    ids = -np.sort(-np.where(ids < experts.count, ids, -1))
    has_repeats = ((ids[..., 1:] == ids[..., :-1]) & (ids[..., 1:] >= 0)).any()
    # An engine gives zeros for a token that it has not recorded, and those look like one active
    # expert.
    is_blank = (ids[..., 0] < 0).any() or (ids[..., 0] == 0).all(axis=1).any()
    return None if has_repeats or is_blank else ids


def replayable(
    routing: NDArray[Any] | None, experts: Experts, tokens: int
) -> NDArray[np.int64] | None:
    """Return the engine's routing if a pass over this many tokens can replay it, and else None.

    The result holds expert ids, in the shape (tokens, layers with experts, `experts.active`). Every
    token must take exactly `experts.active` experts in each layer. The routing may be one token
    short, since an engine has not routed the last token that it chose.
    """
    ids = told_experts(routing, experts)
    if ids is None or len(ids) not in (tokens - 1, tokens):
        return None
    return ids[..., : experts.active] if ((ids >= 0).sum(2) == experts.active).all() else None
