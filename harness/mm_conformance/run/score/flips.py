"""Which of its near-ties a black box with experts has flipped, as far as its logprobs show.

One flip early in a short prompt moves every step by many floors, just as a broken expert does. Only
the direction tells them apart. So where near-ties are few, the reference tries them.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from mm_conformance.judge.flips import SHORT_ANSWER, near_tie_margins, near_ties
from mm_conformance.judge.noise import FIXED_FLOOR, Vector, rms
from mm_conformance.protocol.engine import FEWEST_LOGPROBS
from mm_conformance.protocol.reference import Job, Scored
from mm_conformance.recording.scores import Routers
from mm_conformance.run.score.compute import logprobs_at
from mm_conformance.run.score.plan import Passes

T = TypeVar("T")
Asking = Generator[Sequence[Job], Sequence[Scored], T]
"""Yields jobs, and is sent their scores."""

_MOST_TIES = 200
"""More than these average out, and the twin's own flips are a fair sample of them."""
_ROUNDS, _TRIES_A_ROUND, _MOST_TOGETHER = 6, 16, 3
# In floors without any flip.
_STEP_OFF, _ANSWER_OFF = 3.0, 1.5
_BEYOND_FLIPS = 3.0
_LEAST_GAIN = 0.5


@dataclass(frozen=True)
class Routed:
    """The jobs that an answer is judged by."""

    reference: Job
    twin: Job | None
    flipped: Job
    routing: NDArray[Any]
    """The reference's."""


@dataclass(frozen=True)
class _Guess:
    job: Job
    scored: Scored
    residue: Vector
    """The target's logprobs less these, centred, in floors."""


def routers_of(reference: Scored, twin: Scored | None) -> Routers | None:
    if (leads := reference.leads) is None:
        return None
    others = leads if twin is None or twin.leads is None else twin.leads
    # A second resizer can give a picture another number of tokens.
    noise = others - leads if others.shape == leads.shape else np.zeros_like(leads)
    return Routers(reference.is_replayed, leads.astype(np.float16), noise.astype(np.float16))


def routed(
    passes: Passes, job: Job, twin_job: Job | None, free: Scored, twin: Scored | None
) -> Asking[Routed | None]:
    """From the scores of routers that chose freely. None where no flip is to be allowed for."""
    routers = routers_of(free, twin)
    if not routers or free.routing is None or routers.is_replayed or not near_ties(routers).any():
        return None
    as_chosen = Routed(job, twin_job, _all_flipped(job, free, routers), free.routing)
    # A twin's own flips make it see up to three times as many.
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
    """Every near-tie, and every router of the last token, on which no step depends."""
    flips = near_ties(routers)
    flips[-1] = True
    return replace(job, routing=base.routing, flips=np.where(flips, np.inf, 0).astype(np.float32))


def _nearest(passes: Passes, best: _Guess, margins: Vector, floor: float) -> Asking[_Guess]:
    """Each round tries near-ties one by one, and keeps those that together explain the most."""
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
        kept = _that_explain(best.residue, [each.residue for each in singles])
        if not kept and len(suspects := _tipping(best, margins, suspects, singles)):
            singles = yield from guesses(*(flips ^ suspects))
            kept = _that_explain(best.residue, [each.residue for each in singles])[:1]
        if not kept:
            continue
        (together,) = yield from guesses(flips ^ suspects[kept].any(axis=0))
        best = min(together, singles[kept[0]], key=lambda guess: _misfit(guess.residue))
        # What explained nothing may do so beside these.
        flips, tried = np.asarray(best.job.flips) > 0, np.minimum(tried, 0.5)
    return best


def _suspects(
    guess: _Guess, margins: Vector, flips: NDArray[Any], tried: NDArray[Any]
) -> NDArray[Any]:
    """A table for each near-tie to try next: first those of the steps that are off."""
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


def _tipping(
    guess: _Guess, margins: Vector, suspects: NDArray[Any], singles: Sequence[_Guess]
) -> NDArray[Any]:
    """Flips that explain nothing alone, but together bring a router of the worst step to a tie.

    Each set comes twice, since that router may then go either way.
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


def _that_explain(residue: Vector, residues: Sequence[Vector]) -> list[int]:
    """Greedily, as if the effects of flips added up."""
    effects, kept = np.array(residues) - residue, list[int]()
    while True:
        best = int(np.argmin([_misfit(residue + effect) for effect in effects]))
        if not _misfit(residue + effects[best]) < _misfit(residue) - _LEAST_GAIN:
            return kept
        kept.append(best)
        residue, effects[best] = residue + effects[best], 0


def _misfit(residue: Vector) -> float:
    """It grows slowly, so that a step which no guess explains does not hide the others."""
    return float(np.log1p((residue**2).mean(axis=1) / 4).sum())


def _residue(passes: Passes, scored: Scored) -> Vector:
    answer = passes.answer
    difference = answer.top_logprobs - logprobs_at(scored, passes.ids)[:-1, -answer.top_k :]
    centred: Vector = difference - difference.mean(axis=1, keepdims=True)
    return np.nan_to_num(centred, posinf=0, neginf=0)
