"""Works out which nearly tied routers a target has flipped, if it does not tell its routing.

In a mixture of experts, rounding can make a nearly tied router choose another expert: a flip. One
flip early in a short prompt moves every step by many noise floors, just as a broken expert does.
Only the direction of the error tells the two apart. So if near-ties are few, the reference tries
flipping them, and keeps the flips that explain the target's logprobs.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from mm_conformance.judge.flips import SHORT_ANSWER, near_tie_margins, near_ties
from mm_conformance.judge.noise import FIXED_FLOOR, Vector, rms
from mm_conformance.judge.sampling.masks import before_the_mask
from mm_conformance.protocol.engine import FEWEST_LOGPROBS
from mm_conformance.protocol.reference import Job, Scored
from mm_conformance.recording.scores import Routers
from mm_conformance.run.score.compute import logprobs_at
from mm_conformance.run.score.plan import Passes

T = TypeVar("T")
Asking = Generator[Sequence[Job], Sequence[Scored], T]
"""A generator that yields lists of forward passes, is sent their scores, and returns a `T`."""

_MOST_TIES = 200
"""The largest number of near-ties of routers at which a target's flips are still searched for.

A flip is a nearly tied router's choice of the other expert. More near-ties than this average out,
and the twin's own flips are then a fair sample of them.
"""
_ROUNDS, _TRIES_A_ROUND, _MOST_TOGETHER = 6, 16, 3
# The errors of a step and of an answer above which flips are searched for. Both are in noise floors
# that are measured without any flip.
_STEP_OFF, _ANSWER_OFF = 3.0, 1.5
# An error that is this many times the effect of flipping all near-ties cannot come from flips.
_BEYOND_FLIPS = 3.0
_LEAST_GAIN = 0.5
"""The amount by which flipping a router must improve the match with the target, to be kept.

The unit is that of `_misfit`, a sum over steps of the logarithm of the error.
"""


@dataclass(frozen=True)
class Routed:
    """The passes by which an answer is judged, once the target's router flips are allowed for.

    A flip is a nearly tied router's choice of another expert than the reference's, due to rounding.
    """

    reference: Job
    """The main pass, with any flips that were found to explain the target's logprobs."""
    twin: Job | None
    """The pass at the target's precision. None if the answer needs no such twin."""
    flipped: Job
    """The pass with every nearly tied router flipped, which shows how much flips can matter."""
    routing: NDArray[Any]
    """The experts that the main pass takes for each token."""


@dataclass(frozen=True)
class _Guess:
    """A pass of the reference with some routers flipped, and how well it matches the target."""

    job: Job
    scored: Scored
    residue: Vector
    """The target's logprobs less this pass's, centred at each step, in noise floors."""


def routers_of(reference: Scored, twin: Scored | None) -> Routers | None:
    """Return how near each router of experts is to a tie, and how far the twin's rounding moves it.

    `reference` and `twin` are the results of two passes over one answer. Without a comparable twin,
    the movement is 0. Return None if the reference observed no routers.
    """
    if (leads := reference.leads) is None:
        return None
    others = leads if twin is None or twin.leads is None else twin.leads
    # A second resizer can give a picture another number of tokens.
    noise = others - leads if others.shape == leads.shape else np.zeros_like(leads)
    return Routers(reference.is_replayed, leads.astype(np.float16), noise.astype(np.float16))


def routed(
    passes: Passes, job: Job, twin_job: Job | None, free: Scored, twin: Scored | None
) -> Asking[Routed | None]:
    """Search for the routers that the target flipped, and return the passes to judge its answer by.

    This generator yields lists of passes to compute, and is sent their scores. A flip is a nearly
    tied router's choice of the other expert. `free` and `twin` are the scores of `job` and
    `twin_job`, before any flip. Return None if there is no flip to allow for: no router is nearly
    tied, or the target's routing was replayed. No search is made if the target gives too few
    logprobs or there are too many near-ties, and the main pass is then `job` as it is.
    """
    routers = routers_of(free, twin)
    if not routers or free.routing is None or routers.is_replayed or not near_ties(routers).any():
        return None
    as_chosen = Routed(job, twin_job, _all_flipped(job, free, routers), free.routing)
    # The twin's own flips can make up to three times as many routers look nearly tied.
    if passes.answer.top_k < FEWEST_LOGPROBS or near_ties(routers).sum() > 3 * _MOST_TIES:
        return as_chosen
    if twin_job:
        (twin,) = yield [replace(twin_job, routing=free.routing)]
        routers = routers_of(free, twin) or routers
    if near_ties(routers).sum() > _MOST_TIES:
        return as_chosen

    def distance(scored: Scored) -> Vector:
        return np.asarray((_residue(passes, scored) - _residue(passes, free)).std(axis=1))

    floor = max(rms(distance(twin or free)), FIXED_FLOOR)
    best = _Guess(job, free, _residue(passes, free) / floor)
    (flipped,) = yield [_all_flipped(job, free, routers)]
    reach = _BEYOND_FLIPS * np.maximum(1, distance(flipped) / floor)
    # A few steps are too poor a sample of how far flips reach.
    if len(reach) <= SHORT_ANSWER or np.median(best.residue.std(axis=1) / reach) <= 1:
        best = yield from _nearest(passes, best, near_tie_margins(routers), floor)
    assert best.scored.routing is not None
    routers = replace(routers, leads=(routers_of(best.scored, None) or routers).leads)
    twin_job = twin_job and replace(twin_job, routing=best.scored.routing)
    return Routed(best.job, twin_job, _all_flipped(job, best.scored, routers), best.scored.routing)


def _all_flipped(job: Job, base: Scored, routers: Routers) -> Job:
    """Return the job with every nearly tied router flipped, and every router of the last token.

    The flips start from the experts that the pass `base` took. No step of the answer depends on the
    last token, so its flips show the size of a single flip's effect without changing any step.
    """
    flips = near_ties(routers)
    flips[-1] = True
    return replace(job, routing=base.routing, flips=np.where(flips, np.inf, 0).astype(np.float32))


def _nearest(passes: Passes, best: _Guess, margins: Vector, floor: float) -> Asking[_Guess]:
    """Search greedily from `best` for router flips that bring the reference nearer to the target.

    Yield passes to compute, and return the best guess after a few rounds. Each round tries
    near-ties one by one, and keeps those that together explain the most. `margins` says for each
    layer how near a tie a router must be to flip, and `floor` is the noise floor.
    """
    assert best.scored.leads is not None
    flips, tried = np.zeros(best.scored.leads.shape, bool), np.zeros(best.scored.leads.shape)

    def guesses(*tables: NDArray[Any]) -> Asking[list[_Guess]]:
        jobs = [replace(best.job, flips=(each * margins).astype(np.float32)) for each in tables]
        pairs = zip(jobs, (yield jobs), strict=True)
        return [_Guess(job, scored, _residue(passes, scored) / floor) for job, scored in pairs]

    for _ in range(_ROUNDS):
        if not len(suspects := _suspects(best, margins, flips, tried)):
            break
        tried += suspects.any(axis=0)
        singles = yield from guesses(*(flips ^ suspects))
        kept = _explaining_flips(best.residue, [each.residue for each in singles])
        if not kept and len(suspects := _tipping_flips(best, margins, suspects, singles)):
            singles = yield from guesses(*(flips ^ suspects))
            kept = _explaining_flips(best.residue, [each.residue for each in singles])[:1]
        if not kept:
            continue
        (together,) = yield from guesses(flips ^ suspects[kept].any(axis=0))
        best = min(together, singles[kept[0]], key=lambda guess: _misfit(guess.residue))
        # A flip that explained nothing may help beside the new flips, so it may be tried again.
        flips, tried = np.asarray(best.job.flips) > 0, np.minimum(tried, 0.5)
    return best


def _suspects(
    guess: _Guess, margins: Vector, flips: NDArray[Any], tried: NDArray[Any]
) -> NDArray[Any]:
    """Return a few nearly tied routers to try flipping next, each as a mask over tokens and layers.

    `margins` says for each layer what counts as a near-tie. `flips` marks the routers that `guess`
    has flipped, which may be flipped back, and a router whose `tried` is 1 or more is left out.
    Untried near-ties at steps with a spike in the error go first. There are no suspects if the
    guess already matches the target.
    """
    errors = guess.residue.std(axis=1)
    gaps = np.abs(np.asarray(guess.scored.leads)) / margins
    is_open = (
        ((gaps < 1) | flips) & (tried < 1) & (errors.max() > _STEP_OFF or rms(errors) > _ANSWER_OFF)
    )
    is_open[-1] = False
    is_at_a_spike = np.zeros_like(is_open)
    is_at_a_spike[-len(errors) - 1 : -1] = (errors > _STEP_OFF * np.median(errors))[:, None]
    if (first := is_open & is_at_a_spike & (tried == 0)).any():
        is_open = first
    places = np.flatnonzero(is_open)
    places = places[np.argsort((gaps + tried).flat[places], kind="stable")][:_TRIES_A_ROUND]
    return np.asarray(places[:, None, None] == np.arange(flips.size).reshape(flips.shape))


def _tipping_flips(
    guess: _Guess, margins: Vector, suspects: NDArray[Any], singles: Sequence[_Guess]
) -> NDArray[Any]:
    """Return sets of flips that together bring a router at the worst step to a tie, as masks.

    `singles` has the outcome of flipping each of `suspects` alone, and `margins` says for each
    layer what counts as a tie. Such flips explain nothing one by one. Each set comes twice, with
    and without that router flipped, since the router may then go either way.
    """
    errors = guess.residue.std(axis=1)
    row, tables = int(errors.argmax()) - len(errors) - 1, []
    own, *others = (np.abs(np.asarray(each.scored.leads)[row]) for each in (guess, *singles))
    pushes = own - np.array(others)
    for layer in np.flatnonzero((own >= margins) & (errors.max() > _STEP_OFF)):
        order = np.argsort(-pushes[:, layer], kind="stable")[:_MOST_TOGETHER]
        router = np.zeros_like(suspects[0])
        router[row, layer] = True
        for last in np.flatnonzero(own[layer] - pushes[order, layer].cumsum() < margins[layer]):
            together = suspects[order[: last + 1]].any(axis=0)
            tables += [together, together | router]
    return np.array(tables[:_TRIES_A_ROUND])


def _explaining_flips(residue: Vector, residues: Sequence[Vector]) -> list[int]:
    """Choose router flips that together shrink the error `residue`, and return their indices.

    `residue` is the target's logprobs less the reference's, and `residues` has what is left of it
    after each single flip. The choice is greedy, best flip first, and assumes that the flips'
    effects add up. The list is empty if no flip helps enough.
    """
    effects, kept = np.array(residues) - residue, list[int]()
    while True:
        best = int(np.argmin([_misfit(residue + effect) for effect in effects]))
        if not _misfit(residue + effects[best]) < _misfit(residue) - _LEAST_GAIN:
            return kept
        kept.append(best)
        residue, effects[best] = residue + effects[best], 0


def _misfit(residue: Vector) -> float:
    """Return one number for how far a guess's logprobs are from the target's.

    `residue` is their difference in noise floors, with a row for each step. The number is 0 for a
    perfect match, and is a sum over the steps. It grows only with the logarithm of a step's error,
    so that a step which no guess explains does not hide the other steps.
    """
    return float(np.log1p((residue**2).mean(axis=1) / 4).sum())


def _residue(passes: Passes, scored: Scored) -> Vector:
    """Return the target's top logprobs less those in `scored`, with a row for each step.

    Each row has its mean subtracted, and values that are not finite become 0.
    """
    reference = logprobs_at(scored, passes.ids)[:-1, -passes.answer.top_k :]
    difference = before_the_mask(passes.answer, reference).top_logprobs - reference
    centred: Vector = difference - difference.mean(axis=1, keepdims=True)
    return np.nan_to_num(centred, posinf=0, neginf=0)
