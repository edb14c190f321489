"""Controls the routers of a mixture of experts during one pass of the reference.

The routers replay the target's choices, flip their near-ties, or choose freely. A router's *lead*
is how far the best expert that it leaves out scores above the worst expert that it takes. The lead
is negative for the router's own choice, and near zero for a near-tie.
"""

import math
from typing import Any

import torch

from mm_conformance.families.routers import expert_blocks
from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.reference import Job
from mm_conformance.protocol.routing import Experts, compact, replayable

_FARTHEST = 1000.0


def experts_of(model: Any, active: int | None) -> Experts | None:
    """Return which layers have experts and how many each has, or None if the model has none.

    `active` is the number of experts that a token takes, if that is known. The result's `active` is
    0 if it is unknown, or if the experts' weights disagree on how many experts there are.
    """
    if not (blocks := expert_blocks(model)):
        return None
    stack = next(iter(blocks.values())).experts
    is_listed = isinstance(stack, torch.nn.ModuleList)
    count, *others = (
        {len(stack)} if is_listed else {len(each) for each in stack.parameters()} or {0}
    )
    return Experts(tuple(blocks), count, 0 if others else active or 0)


class RouterControl:
    """Decides which experts each token takes in one pass, and records how close each choice was."""

    def __init__(self, experts: Experts, job: Job, tokens: int) -> None:
        self._experts, self._tokens = experts, tokens
        self._told = replayable(job.routing, experts, tokens)
        self._flips = None if job.flips is None else torch.tensor(job.flips)
        self._taken: dict[int, Any] = {}
        self._leads: dict[int, Any] = {}
        self._groups: dict[int, tuple[Any, Any]] = {}

    @property
    def is_replayed(self) -> bool:
        """Whether the pass takes the experts that the target took, instead of choosing its own."""
        return self._told is not None

    @property
    def leads(self) -> Array | None:
        """How far the best expert left out scores above the worst taken, as (tokens, layers).

        None unless every router was seen to route every token.
        """
        if len(self._leads) < len(self._experts.layers):
            return None
        table: Array = torch.stack(list(self._leads.values()), 1).cpu().numpy()
        return table.clip(-_FARTHEST, _FARTHEST)

    @property
    def leads_by_layer(self) -> dict[int, Any]:
        """For each layer that the pass has reached so far, by its number, every token's lead.

        A lead is how far the best expert left out scores above the worst expert taken.
        """
        return {layer: leads.cpu() for layer, leads in self._leads.items()}

    @property
    def own_routing(self) -> Array | None:
        """The experts that the pass took, as (tokens, layers, experts).

        None if it replayed the target's routing.
        """
        if self.is_replayed:
            return None
        return compact(torch.stack(list(self._taken.values()), 1).cpu().numpy())

    def choose(self, layer: int, scores: Any, own: Any) -> Any:
        """Return the experts, or groups of experts, that each token takes in this layer.

        They are the target's if its routing is replayed, and else the router's own. Near-ties are
        then flipped if the job asks for that, and the choice and its leads are recorded.

        `scores` and `own` are the input and the chosen ids of a `topk` in the layer. Return None if
        that `topk` is not the router's choice, and so must be left alone.
        """
        width, count = scores.shape[1], self._experts.count
        is_of_groups = self._experts.active and width < count and count % width == 0
        is_of_experts = width == count and own.shape[1] == self._experts.active
        if len(scores) != self._tokens or not (is_of_groups or is_of_experts):
            return None
        scores, taken = _on_an_even_scale(scores.float()), own.clone()
        column = self._experts.layers.index(layer)
        if self._told is not None:
            told = torch.from_numpy(self._told[:, column]).to(own)
            if is_of_groups:
                return self._groups_holding(layer, scores, own, told // (count // width))
            taken[: len(told)] = told
        if self._flips is not None:
            taken = _flipped(scores, taken, self._flips[:, column].to(scores))
        left_out = scores.scatter(1, taken, -math.inf) - scores.gather(1, taken).amin(1, True)
        if is_of_groups:
            self._groups[layer] = left_out.amax(1), torch.full_like(scores, math.inf)
            return taken
        if layer in self._groups:
            lead, holds = self._groups.pop(layer)
            most = holds.repeat_interleave(count // holds.shape[1], 1)
            left_out = torch.cat([left_out.nan_to_num(-math.inf).minimum(most), lead[:, None]], 1)
        self._leads[layer], self._taken[layer] = left_out.amax(1), taken
        # The best expert comes first, as some models assume.
        return taken.gather(1, scores.gather(1, taken).argsort(dim=1, descending=True, stable=True))

    def _groups_holding(self, layer: int, scores: Any, own: Any, told: Any) -> Any:
        """Return the expert groups to take: the groups of the target's experts, then the best.

        `scores` are the router's scores of the groups, `own` is its own choice, and `told` has the
        group of each expert that the target took. Each token gets as many groups as in `own`.

        The target may have filled its remaining places with different groups. So the lead of an
        expert in such a group will be capped at the margin by which its group was taken, which is
        stored for that purpose.
        """
        is_known = torch.zeros_like(scores, dtype=torch.bool)
        is_known[: len(told)].scatter_(1, told, True)
        taken = scores.masked_fill(is_known, math.inf).topk(own.shape[1]).indices
        above = scores - scores.scatter(1, taken, -math.inf).amax(1, True)
        lead = -above.masked_fill(~is_known, math.inf).amin(1)
        self._groups[layer] = lead, above.masked_fill(is_known, math.inf)
        return taken


def _on_an_even_scale(scores: Any) -> Any:
    """Return the logarithms of a router's scores if they come from a softmax, and else the scores.

    Rounding moves a probability by a share of itself, and so moves every logarithm about equally.
    """
    is_softmax = scores.min() >= 0 and (scores.sum(1) - 1).abs().max() < 0.02
    return scores.clamp(min=1e-30).log() if is_softmax else scores


def _flipped(scores: Any, taken: Any, margins: Any) -> Any:
    """Return `taken` with each token's worst expert swapped for the best expert that was left out.

    A token is changed only if the two experts' scores differ by less than its margin.
    """
    worst, best = scores.gather(1, taken).min(1), scores.scatter(1, taken, -math.inf).max(1)
    is_near = (worst.values - best.values).abs() < margins
    is_worst = torch.arange(taken.shape[1], device=taken.device) == worst.indices[:, None]
    return torch.where(is_worst & is_near[:, None], best.indices[:, None], taken)
