"""Compute: the passes that the cache lacks, all in one command, with results as they come."""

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
# A pass that is asked before its reference's best ids are known may need a second round.
_ROUNDS = 3


@dataclass(frozen=True)
class Tables:
    """What the reference gave for one `Passes`."""

    reference: Scored
    others: dict[Role, Scored]
    best_ids: NDArray[Any]


Outcome = Tables | WorkerError


@dataclass
class _Miss:
    job: Job
    ids: list[NDArray[Any]] = field(default_factory=list)
    like: list[str] = field(default_factory=list)


def compute(
    reference: CachedReference,
    planned: Sequence[Passes],
    on_outcome: Callable[[int, Outcome], None],
) -> None:
    """Gives the outcomes in order, each as soon as it is known.

    `on_outcome` must not ask the reference's worker, which is busy. If that dies, this raises, and
    the first with no outcome yet is what it was working on.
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
    return np.take_along_axis(scored.logprobs, _positions(scored, ids), 1).astype(np.float64)


def _best_ids(scored: Scored) -> NDArray[Any]:
    """An id can stand twice in a row, and ties must fall alike on a cache hit and on a miss."""
    by_id = np.argsort(scored.ids, axis=1, kind="stable")
    ids, logprobs = (np.take_along_axis(t, by_id, 1) for t in (scored.ids, scored.logprobs))
    is_repeat = np.diff(ids, axis=1, prepend=-1) == 0
    order = np.lexsort((-logprobs, is_repeat), axis=1)[:, :BEST_COUNT]
    return np.take_along_axis(ids, order, 1).astype(np.int64)


def _outcome(passes: Passes, keys: dict[Role | None, str], known: dict[str, Any]) -> Outcome | None:
    found = {role: known[key] for role, key in keys.items()}
    if error := next((each for each in found.values() if isinstance(each, WorkerError)), None):
        return error
    lead = found.pop(None)
    if not _holds(lead, passes.ids) or None in found.values():
        return None
    tables = Tables(lead, {role: found[role] for role in passes.others}, _best_ids(lead))
    needed = np.hstack([passes.ids, tables.best_ids])
    return tables if all(_holds(each, needed) for each in tables.others.values()) else None


def _misses(
    planned: Sequence[Passes], keys: Sequence[dict[Role | None, str]], known: dict[str, Any]
) -> dict[str, _Miss]:
    """Answers that are alike, as in --repeat, share their passes."""
    wanted: dict[str, _Miss] = {}
    missing: set[str] = set()
    for passes, own in zip(planned, keys, strict=True):
        if any(isinstance(known[key], WorkerError) for key in own.values()):
            continue
        lead = known[own[None]] if _holds(known[own[None]], passes.ids) else None
        needed = np.hstack([passes.ids, _best_ids(lead)]) if lead else passes.ids
        for role, key in own.items():
            job = passes.others[role] if role else passes.reference
            miss = wanted.setdefault(key, _Miss(job))
            # All of the reference's ids, so that near-ties can fall otherwise and still hit.
            miss.ids.append(lead.ids if lead and role else passes.ids)
            miss.like += [own[None]] * bool(role and not lead)
            missing |= set() if _holds(known[key], needed) else {key}
    return {key: miss for key, miss in wanted.items() if key in missing}


def _ask(
    reference: CachedReference,
    misses: dict[str, _Miss],
    known: dict[str, Any],
    on_arrival: Callable[[], None],
) -> None:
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


def _joined(tables: list[NDArray[Any]]) -> NDArray[Any]:
    return np.hstack(list({table.tobytes(): table for table in tables}.values()))


def _holds(scored: Scored | None, ids: NDArray[Any]) -> bool:
    if scored is None or scored.logprobs.shape != scored.ids.shape:
        return False
    return bool(_positions(scored, ids).min(initial=0) >= 0)


def _positions(scored: Scored, ids: NDArray[Any]) -> NDArray[Any]:
    """The column of each id in its row, or -1."""
    if len(scored.ids) != len(ids) or not scored.ids.size:
        return np.full(ids.shape, -1)
    equal = ids[:, :, None] == scored.ids[:, None, :]
    return np.where(equal.any(axis=2), equal.argmax(axis=2), -1)
