"""The second step of scoring: gets the planned passes' logprobs from the cache or the reference.

The passes that the cache lacks are sent together, and each result is used as it arrives.
"""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mm_conformance.protocol.commands import Computed
from mm_conformance.protocol.reference import Job, Pass, Scored
from mm_conformance.recording.scores import BEST_COUNT
from mm_conformance.run.score.plan import Passes, Role
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.worker.client import WorkerError

_log = logging.getLogger(__name__)
# The most commands sent for one call. A pass that was run before the main pass's best ids were
# known may have to be run again.
_ROUNDS = 3


@dataclass(frozen=True)
class Tables:
    """The logprobs that the reference computed for one answer's `Passes`."""

    reference: Scored
    """The result of the main pass, by which the answer is judged."""
    others: dict[Role, Scored]
    """The results of the further passes, such as the twin's, by their role."""
    best_ids: NDArray[Any]
    """For each step, the ids of the five likeliest tokens in the main pass, the best first."""


Outcome = Tables | WorkerError
"""The logprobs for one answer's passes, or the error that kept the reference from giving them."""


@dataclass
class _Miss:
    """A forward pass that must be run, because the cache lacks some of the wanted logprobs."""

    job: Job
    ids: list[NDArray[Any]] = field(default_factory=list)
    """The tables of token ids whose logprobs are wanted, one for each use of this pass."""
    like: list[str] = field(default_factory=list)
    """The cache keys of main passes, still to be run, whose token ids this pass must score too.

    A twin, for example, must score the main pass's best tokens, which are not known yet.
    """


def compute(
    reference: CachedReference,
    planned: Sequence[Passes],
    on_outcome: Callable[[int, Outcome], None],
) -> None:
    """Compute each item of `planned`, and call `on_outcome` with its index and its outcome.

    Passes that the cache lacks are run, and then cached. The outcomes come in order, each as soon
    as it is known. `on_outcome` must not ask the reference's worker, which is busy. If the worker
    dies, this function raises `WorkerError`, and the worker was busy with the first item that has
    no outcome yet.
    """
    keys = [
        {role: reference.key(job) for role, job in [(None, each.reference), *each.others.items()]}
        for each in planned
    ]
    known: dict[str, Scored | WorkerError | None] = {}
    given = 0

    def give_those_that_are_ready() -> None:
        nonlocal given
        while given < len(planned) and (ready := _outcome(planned[given], keys[given], known)):
            given += 1
            on_outcome(given - 1, ready)

    for key in dict.fromkeys(key for each in keys for key in each.values()):
        known[key] = reference.remembered(key)
    hits = sum(scored is not None for scored in known.values())
    _log.debug("%d passes are wanted, and %d of them are in the cache", len(known), hits)
    for _ in range(_ROUNDS):
        give_those_that_are_ready()
        if given == len(planned):
            return
        misses = _misses(planned[given:], keys[given:], known)
        _ask(reference, misses, known, give_those_that_are_ready)
    for index in range(given, len(planned)):
        wrong = WorkerError("refusal", "its scores are not those that were asked for")
        on_outcome(index, _outcome(planned[index], keys[index], known) or wrong)


def logprobs_at(scored: Scored, ids: NDArray[Any]) -> NDArray[np.float64]:
    """Look up in `scored` the logprobs of the token ids in `ids`, which has a row for each step.

    `scored` must hold each id at its step. An absent id gives a wrong number, and no error.
    """
    return np.take_along_axis(scored.logprobs, _positions(scored, ids), 1).astype(np.float64)


def best_ids(scored: Scored, count: int = BEST_COUNT) -> NDArray[Any]:
    """Return the ids of the `count` likeliest distinct tokens at each step, the best first.

    Ties are broken by id, so that the result is the same on a cache hit and on a miss.
    """
    by_id = np.argsort(scored.ids, axis=1, kind="stable")
    ids, logprobs = (np.take_along_axis(t, by_id, 1) for t in (scored.ids, scored.logprobs))
    is_repeat = np.diff(ids, axis=1, prepend=-1) == 0
    order = np.lexsort((-logprobs, is_repeat), axis=1)[:, :count]
    return np.take_along_axis(ids, order, 1).astype(np.int64)


def _outcome(passes: Passes, keys: dict[Role | None, str], known: dict[str, Any]) -> Outcome | None:
    """Return one answer's tables or error from the `known` results, or None if some are lacking.

    `known` has the results by cache key, and `keys` gives the key for each role, such as `twin`.
    The role None is the main pass. A result that lacks a needed token id counts as lacking.
    """
    found = {role: known[key] for role, key in keys.items()}
    if error := next((each for each in found.values() if isinstance(each, WorkerError)), None):
        return error
    lead = found.pop(None)
    if not _holds(lead, passes.ids) or None in found.values():
        return None
    tables = Tables(lead, {role: found[role] for role in passes.others}, best_ids(lead))
    needed = np.hstack([passes.ids, tables.best_ids])
    is_whole = all(_holds(found[role], _rows(needed, job)) for role, job in passes.others.items())
    return tables if is_whole else None


def _misses(
    planned: Sequence[Passes], keys: Sequence[dict[Role | None, str]], known: dict[str, Any]
) -> dict[str, _Miss]:
    """Return the passes that must still be run, by their cache key.

    A pass must be run if its result in `known` is absent or lacks a needed token id. `keys` has,
    for each item of `planned`, the cache key of each pass by role. Equal answers, as under
    --repeat, share their passes.
    """
    wanted: dict[str, _Miss] = {}
    missing: set[str] = set()
    for passes, own in zip(planned, keys, strict=True):
        if any(isinstance(known[key], WorkerError) for key in own.values()):
            continue
        lead = known[own[None]] if _holds(known[own[None]], passes.ids) else None
        needed = np.hstack([passes.ids, best_ids(lead)]) if lead else passes.ids
        for role, key in own.items():
            job = passes.others[role] if role else passes.reference
            miss = wanted.setdefault(key, _Miss(job))
            # A further pass scores all of the main pass's ids, so that a later answer whose top
            # ids differ slightly is still a cache hit.
            miss.ids.append(_rows(lead.ids if lead and role else passes.ids, job))
            if role and not lead:
                miss.like.append(own[None])
            missing |= set() if _holds(known[key], _rows(needed, job)) else {key}
    return {key: miss for key, miss in wanted.items() if key in missing}


def _ask(
    reference: CachedReference,
    misses: dict[str, _Miss],
    known: dict[str, Any],
    on_arrival: Callable[[], None],
) -> None:
    """Have the reference run the missing passes, and put each result in `known` and the cache.

    A pass that fails puts its `WorkerError` in `known` alone. `on_arrival` is called after each
    result.
    """
    order, latest = list(misses), time.monotonic()
    places = {key: index for index, key in enumerate(order)}

    def arrived(part: Computed) -> None:
        nonlocal latest
        key = order[part.index]
        known[key] = part.scored or WorkerError(part.error, part.message, may_quote=True)
        if part.scored:
            reference.remember(key, part.scored)
        job, seconds, latest = misses[key].job, time.monotonic() - latest, time.monotonic()
        outcome = part.error or f"{len(part.scored.prompt_ids) if part.scored else 0} prompt tokens"
        _log.debug(
            "pass %.12s in %s: %s, %d to score, after %.2f s; peak memory %d MB",
            *(key, job.precision.dtype, outcome, len(job.tokens), seconds, part.peak_megabytes),
        )
        on_arrival()

    passes = [
        Pass(
            miss.job, _joined(miss.ids), tuple({places[k]: None for k in miss.like if k in places})
        )
        for miss in misses.values()
    ]
    reference.score(passes, arrived)


def _rows(ids: NDArray[Any], job: Job) -> NDArray[Any]:
    """Return the rows of an answer's table that the job scores, which may be only its first."""
    return ids[: len(job.tokens) + 1]


def _joined(tables: list[NDArray[Any]]) -> NDArray[Any]:
    """Return the distinct tables of ids, side by side in one table."""
    return np.hstack(list({table.tobytes(): table for table in tables}.values()))


def _holds(scored: Scored | None, ids: NDArray[Any]) -> bool:
    """Return whether `scored` has a logprob for every id in `ids`, at that id's step."""
    if scored is None or scored.logprobs.shape != scored.ids.shape:
        return False
    return bool(_positions(scored, ids).min(initial=0) >= 0)


def _positions(scored: Scored, ids: NDArray[Any]) -> NDArray[Any]:
    """Return the column at which `scored` has each id of `ids` in the same row, or -1 if absent."""
    if len(scored.ids) != len(ids) or not scored.ids.size:
        return np.full(ids.shape, -1)
    equal = ids[:, :, None] == scored.ids[:, None, :]
    return np.where(equal.any(axis=2), equal.argmax(axis=2), -1)
