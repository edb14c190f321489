"""Computes an answer's planned passes, and then any further passes that their results call for.

Only a mixture of experts needs further passes, to allow for routers that rounding has flipped.
"""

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
"""A generator that yields each round's passes, is sent their results, and returns the final one.

The final result is the `Tables` by which the answer is judged.
"""


def compute_in_rounds(
    reference: CachedReference,
    planned: Sequence[Passes],
    on_outcome: Callable[[int, Outcome], None],
) -> None:
    """Compute each item of `planned` with its follow-up passes, and report the outcomes in order.

    Follow-up passes arise only for nearly tied routers in a mixture of experts. `on_outcome` gets
    an item's index and outcome, and must not ask the reference's worker, which is busy. All answers
    go through a round together, so that a reference that streams its weights from disk reads them
    less often.
    """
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
        # The caller has already limited the media of the first round, so that round is not split.
        is_first = all(each is planned[n] for n, each in left)
        for part in [left] if is_first else _parts(left):
            owners, passes = zip(*part, strict=True)
            compute(reference, passes, lambda n, got, owners=owners: on_part(owners[n], got))  # type: ignore[misc]


def compute_one(reference: CachedReference, passes: Passes) -> Tables:
    """Return the logprobs for one answer's passes, or raise the reference's `WorkerError`."""
    outcomes: list[Outcome] = []
    compute_in_rounds(reference, [passes], lambda _, outcome: outcomes.append(outcome))
    if isinstance(outcomes[0], WorkerError):
        raise outcomes[0]
    return outcomes[0]


def _parts(left: list[tuple[int, Passes]]) -> Iterator[list[tuple[int, Passes]]]:
    """Split the numbered passes, in order, into lists with about `MOST_MEDIA_BYTES` of media."""
    totals = itertools.accumulate(passes.media_bytes for _, passes in left)
    numbered = zip((total // MOST_MEDIA_BYTES for total in totals), left, strict=True)
    for _, part in itertools.groupby(numbered, lambda pair: pair[0]):
        yield [each for _, each in part]


def _rounds(passes: Passes) -> _Rounds:
    """Yield one answer's passes round by round, and return the tables by which it is judged.

    The first round is `passes`. Later rounds follow only if routers of experts are nearly tied.
    """
    (tables,) = yield [passes]
    if not passes.has_floor or not passes.answer.tokens:
        return tables
    jobs, scores = passes.others, tables.others
    others: dict[Role, Job] = dict(jobs)
    asking = routed(
        passes, passes.reference, jobs.get("twin"), tables.reference, scores.get("twin")
    )
    if plain := (yield from _as_rounds(passes, asking)):
        others |= {"flipped": plain.flipped, **({"twin": plain.twin} if plain.twin else {})}
        if "blank" in jobs:
            others["blank"] = replace(jobs["blank"], routing=plain.routing)
    if "own" in jobs:
        asking = routed(passes, jobs["own"], jobs["own_twin"], scores["own"], scores["own_twin"])
        if (own := (yield from _as_rounds(passes, asking))) and own.twin:
            others |= {"own": own.reference, "own_twin": own.twin, "own_flipped": own.flipped}
    if others.keys() != jobs.keys():
        reference = plain.reference if plain else passes.reference
        (tables,) = yield [replace(passes, reference=reference, others=others)]
    return tables


def _as_rounds(
    passes: Passes, asking: Asking[Routed | None]
) -> Generator[list[Passes], list[Tables], Routed | None]:
    """Drive `asking`, a search for flipped routers, and return the search's result.

    Each job that the search wants is yielded as a `Passes` with the answer and token ids of
    `passes`, and the scores that come back are sent on to the search.
    """
    scores: list[Scored] | None = None
    try:
        while True:
            jobs = next(asking) if scores is None else asking.send(scores)
            tables = yield [Passes(passes.answer, job, passes.ids) for job in jobs]
            scores = [each.reference for each in tables]
    except StopIteration as end:
        found: Routed | None = end.value
        return found
