"""The sums that a result holds about the tokens that a sampler has drawn."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

RANK_STARTS = (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 20, 50)
"""The first rank of each group in which tokens are counted. The best token has the rank 0."""


@dataclass(frozen=True)
class Draws:
    """Totals over some random steps. judge/sampling/bets.py explains the bets."""

    tokens: int
    winnings: tuple[float, ...]
    """For each bet, the logarithm of the factor by which it has multiplied its stake."""
    growth: tuple[float, ...]
    """For each bet on a temperature, the `winnings` to expect if that were the true one."""
    variance: tuple[float, ...]
    """The variance of each of those expected winnings."""
    expected: tuple[float, ...]
    """For each group of ranks, the number of tokens that a correct sampler draws on average."""
    observed: tuple[float, ...]
    start: str = ""
    """An id of the engine's start that drew the tokens."""
    seed: int | None = None
    """The seed of the answer, or None for any number of answers that have no seed."""

    def __add__(self, other: "Draws") -> "Draws":
        sums: dict[str, Any] = {
            name: tuple(map(operator.add, getattr(self, name), getattr(other, name)))
            for name in ("winnings", "growth", "variance", "expected", "observed")
        }
        return replace(self, tokens=self.tokens + other.tokens, seed=None, **sums)


def independent(draws: Iterable[Draws]) -> list[Draws]:
    """Add up the draws of each start of the engine, and return a total for each start.

    Answers with the same seed share their random numbers, so only the first of them counts.
    """
    totals, seeds = dict[str, Draws](), set[tuple[str, int | None]]()
    for each in draws:
        if each.seed is None or (each.start, each.seed) not in seeds:
            seeds.add((each.start, each.seed))
            earlier = totals.get(each.start)
            totals[each.start] = earlier + each if earlier else replace(each, seed=None)
    return list(totals.values())


@dataclass(frozen=True)
class SamplerSums:
    """What the answers to one case have shown of the sampler, for the checks of the whole run."""

    draws: tuple[Draws, ...] = ()
    is_random: bool = False
    """Whether some request is random and free of a `response_format`, so that bets apply to it."""
    asked: tuple[str, ...] = ()
    """Those of `stop`, `stop_token_ids`, `min_tokens` and `response_format` that a request has."""
    met: tuple[str, ...] = ()
    """Those of `asked` that some answer has put to the test, as by reaching its stop string."""
    seeds: tuple[int, ...] = ()
    """The seed of each distinct request that has one, and to which bets apply."""
    seeds_kept: float = 0
    """The number of requests whose seed has repeated. One that chance explains counts in part."""
    seeds_lost: int = 0
    """The number of requests whose answers parted early, as rounding alone can make them do."""
    has_unseeded_pair: bool = False
    """Whether two answers to one prompt had no seed, so that shared random numbers would show."""


@dataclass(frozen=True)
class SamplerAccount:
    """What a run has shown of one target's sampler, for the reports."""

    target: str
    tokens: int = 0
    """The number of random tokens that were judged together."""
    visible: int | None = None
    """By how many percent a temperature must be off to be caught 19 times in 20, or None."""
    expected: tuple[float, ...] = ()
    observed: tuple[float, ...] = ()
    drafted: int | None = None
    """The number of tokens that speculation has drafted, or None if the engine does not tell."""
    accepted: int = 0
    model: str | None = None
