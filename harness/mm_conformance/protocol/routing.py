"""The experts that an engine says it took, as far as they can be replayed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Experts:
    """The shape of a mixture of experts."""

    layers: tuple[int, ...]
    """Those of the language model that have experts."""
    count: int
    active: int
    """How many a token takes in each of those layers. 0 if the routers cannot be followed."""


def compact(routing: Any) -> NDArray[Any]:
    """In the narrowest type, since a long prompt has millions of them."""
    ids = np.asarray(routing)
    if ids.ndim != 3 or ids.dtype.kind not in "iu":
        raise ValueError("routing must be integers, in the shape (tokens, layers, experts)")
    if ids.min(initial=0) >= 0 and ids.max(initial=0) < 256:
        return ids.astype(np.uint8)
    return np.where((ids < 0) | (ids > 32767), -1, ids.astype(np.int16))


def told(routing: NDArray[Any] | None, experts: Experts) -> NDArray[np.int64] | None:
    """For each token and each layer with experts: the ids, highest first and padded with -1.

    None if that is no routing of this model. Ids that it lacks are left out, since engines that
    fuse their shared experts list those too.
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
    # For a token that it has not recorded an engine gives zeros, which look like one active expert.
    is_blank = (ids[..., 0] < 0).any() or (ids[..., 0] == 0).all(axis=1).any()
    return None if has_repeats or is_blank else ids


def replayable(
    routing: NDArray[Any] | None, experts: Experts, tokens: int
) -> NDArray[np.int64] | None:
    """For a pass over this many tokens. An engine has not routed the last that it chose."""
    ids = told(routing, experts)
    if ids is None or len(ids) not in (tokens - 1, tokens):
        return None
    return ids[..., : experts.active] if ((ids >= 0).sum(2) == experts.active).all() else None
