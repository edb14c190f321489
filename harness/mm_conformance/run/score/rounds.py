"""Computes an answer's passes, and then those that their results call for."""

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace

from mm_conformance.protocol.reference import Job, Scored
from mm_conformance.run.score.compute import Outcome, Tables, compute
from mm_conformance.run.score.flips import Asking, Routed, routed
from mm_conformance.run.score.plan import MOST_MEDIA_BYTES, Passes, Role
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.worker.client import WorkerError

_Rounds = Generator[list[Passes], list[Tables], Tables]


def compute_in_rounds(
    reference: CachedReference,
    planned: Sequence[Passes],
    on_outcome: Callable[[int, Outcome], None],
) -> None:
    """As `compute`. All answers go through a round together, so that they share its sweeps."""
    rounds = [_rounds(passes) for passes in planned]
    wanted = dict(enumerate(map(next, rounds)))
    arrived: dict[int, list[Tables]] = {index: [] for index in wanted}
    outcomes: dict[int, Outcome] = {}
    given = 0

    def advance(index: int, outcome: Outcome) -> None:
        if isinstance(outcome, WorkerError):
            outcomes[index] = outcome
            return
        arrived[index].append(outcome)
        if len(arrived[index]) == len(wanted[index]):
            try:
                wanted[index], arrived[index] = rounds[index].send(arrived[index]), []
            except StopIteration as end:
                outcomes[index] = end.value

    def on_part(index: int, outcome: Outcome) -> None:
        nonlocal given
        if index not in outcomes:
            advance(index, outcome)
        while given in outcomes:
            given += 1
            on_outcome(given - 1, outcomes[given - 1])

    while left := [(n, each) for n in wanted if n not in outcomes for each in wanted[n]]:
        # The first round was sized by the caller.
        is_first = all(each is planned[n] for n, each in left)
        for part in [left] if is_first else _parts(left):
            owners, passes = zip(*part, strict=True)
            compute(reference, passes, lambda n, got, owners=owners: on_part(owners[n], got))  # type: ignore[misc]


def compute_one(reference: CachedReference, passes: Passes) -> Tables:
    outcomes: list[Outcome] = []
    compute_in_rounds(reference, [passes], lambda _, outcome: outcomes.append(outcome))
    if isinstance(outcomes[0], WorkerError):
        raise outcomes[0]
    return outcomes[0]


def _parts(left: list[tuple[int, Passes]]) -> Iterator[list[tuple[int, Passes]]]:
    totals = itertools.accumulate(passes.media_bytes for _, passes in left)
    numbered = zip((total // MOST_MEDIA_BYTES for total in totals), left, strict=True)
    for _, part in itertools.groupby(numbered, lambda pair: pair[0]):
        yield [each for _, each in part]


def _rounds(passes: Passes) -> _Rounds:
    (tables,) = yield [passes]
    if not passes.has_floor or not passes.answer.tokens:
        return tables
    jobs, scores = passes.others, tables.others
    others: dict[Role, Job] = dict(jobs)
    asking = routed(
        passes, passes.reference, jobs.get("twin"), tables.reference, scores.get("twin")
    )
    if plain := (yield from _asked(passes, asking)):
        others |= {"flipped": plain.flipped, **({"twin": plain.twin} if plain.twin else {})}
        if "blank" in jobs:
            others["blank"] = replace(jobs["blank"], routing=plain.routing)
    if "own" in jobs:
        asking = routed(passes, jobs["own"], jobs["own_twin"], scores["own"], scores["own_twin"])
        if (own := (yield from _asked(passes, asking))) and own.twin:
            others |= {"own": own.reference, "own_twin": own.twin, "own_flipped": own.flipped}
    if others.keys() != jobs.keys():
        reference = plain.reference if plain else passes.reference
        (tables,) = yield [replace(passes, reference=reference, others=others)]
    return tables


def _asked(
    passes: Passes, asking: Asking[Routed | None]
) -> Generator[list[Passes], list[Tables], Routed | None]:
    scores: list[Scored] | None = None
    try:
        while True:
            jobs = next(asking) if scores is None else asking.send(scores)
            tables = yield [Passes(passes.answer, job, passes.ids) for job in jobs]
            scores = [each.reference for each in tables]
    except StopIteration as end:
        found: Routed | None = end.value
        return found
