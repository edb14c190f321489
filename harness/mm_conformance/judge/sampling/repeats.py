"""Compares answers with each other: those with one seed must agree, and all others must not."""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from mm_conformance.judge.sampling.candidates import Table
from mm_conformance.judge.sampling.words import sampler_flaw
from mm_conformance.protocol.engine import FEWEST_LOGPROBS, Answer
from mm_conformance.results.checks import Flaw

SHARED_RANDOMNESS = "shared-randomness"
"""The id of the symptom that two answers agree for longer than chance explains."""
_RECENT_ANSWERS, _RECENT_REPEATS = 256, 3
# If logprobs move by d, each of the two ends of each listed token's share moves by at most 2d.
_MOVED_ENDS = 4
_CERTAIN = 1e-40
# Two independent answers agree on tokens this surprising less than 2 times in 100.
_TELLING = 4.0


@dataclass(frozen=True)
class Drawn:
    """One random answer, with what is needed to compare it with others."""

    answer: Answer
    request: int
    start: str
    seed: int | None
    """The seed of this very answer, which for one of `n` is the request's seed plus its index."""
    surprise: Table
    """For each step, minus the logarithm of the highest chance of the tokens up to that step."""

    def shared_with(self, other: "Drawn") -> int:
        """Count the tokens with which both answers begin."""
        pairs = zip(self.answer.tokens, other.answer.tokens, strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))

    def surprise_of(self, tokens: int) -> float:
        return float(self.surprise[tokens - 1]) if 0 < tokens <= len(self.surprise) else 0.0


@dataclass
class Independence:
    """Looks for two answers that agree for longer than independent draws can.

    One random stream that requests share leaves each answer's distribution right. But requests with
    the same prompt then get the same tokens.
    """

    _recent: deque[Drawn] = field(default_factory=lambda: deque(maxlen=_RECENT_ANSWERS))
    pairs: int = 0
    """The number of pairs of answers that were compared."""
    _worst: tuple[float, int, int, int] = (0.0, 0, 0, 0)
    """The greatest surprise of a shared beginning, its length, and the two requests."""

    def enter(self, new: Drawn) -> None:
        for old in self._recent:
            are_seeded_alike = (old.seed is None) == (new.seed is None)
            if (
                old.start == new.start
                and are_seeded_alike
                and (new.seed is None or old.seed != new.seed)
            ):
                self.pairs += 1
                if old.answer.tokens[:1] == new.answer.tokens[:1]:
                    shared = new.shared_with(old)
                    pair = new.surprise_of(shared), shared, old.request, new.request
                    self._worst = max(self._worst, pair, key=lambda each: each[0])
        bare = Answer(new.answer.tokens, None)
        self._recent.append(Drawn(bare, new.request, new.start, new.seed, np.zeros(0)))

    def flaws(self, chance: float) -> Iterator[Flaw]:
        """Yield a flaw if some pair agrees too long. Independent draws do so with this `chance`."""
        surprise, shared, first, second = self._worst
        if self.pairs and surprise >= math.log(self.pairs / chance):
            other = "an earlier answer to it" if first == second else f"that of request {first + 1}"
            text = (
                f"its answer shares its first {shared} tokens with {other}, against odds of "
                f"1e{int(surprise / math.log(10))} to 1. The two did not get independent "
                "random numbers"
            )
            yield sampler_flaw(SHARED_RANDOMNESS, text, request=second)


@dataclass
class _Repeats:
    """The answers to one request with a seed."""

    recent: deque[Drawn] = field(default_factory=lambda: deque(maxlen=_RECENT_REPEATS))
    pairs: int = 0
    worst: tuple[float, int, int] = (1.0, 0, 0)
    """The least chance that rounding has parted two answers, with their step and the request."""
    proof: float = 0.0
    """How much the answers' longest agreement shows of the seed, from 0 for nothing to 1."""
    has_parted: bool = False


@dataclass
class Seeds:
    """Checks that a request with a seed gets the same tokens each time.

    Rounding that depends on the batch or on a cache moves the logprobs, and can then change a
    token even though the random numbers are the same. So a difference counts as much as it is
    unlikely from the logprobs' own difference, and is certain if those are equal.
    """

    _by_request: dict[tuple[int, str], _Repeats] = field(default_factory=dict)

    def enter(self, key: str, new: Drawn, temperature: float) -> None:
        """Add an answer that has a seed. `key` is equal for requests that must agree."""
        assert new.seed is not None
        own = self._by_request.setdefault((new.seed, key), _Repeats())
        for old in own.recent:
            own.pairs, shared = own.pairs + 1, new.shared_with(old)
            has_parted = shared < min(len(old.answer.tokens), len(new.answer.tokens))
            own.proof = max(own.proof, min(new.surprise_of(shared) / _TELLING, 1))
            own.has_parted |= has_parted
            if has_parted:
                chance = _chance_of_parting(old.answer, new.answer, shared, temperature)
                own.worst = min(own.worst, (chance, shared, new.request))
        own.recent.append(new)

    @property
    def counts(self) -> tuple[float, int]:
        """The numbers of requests whose answers have repeated, and of those that parted early."""
        kept = [r.proof for r in self._by_request.values() if r.proof == 1 or not r.has_parted]
        return sum(kept), len(self._by_request) - len(kept)

    def flaws(self, chance: float) -> Iterator[Flaw]:
        """Yield a flaw if answers part more than rounding explains, but for this `chance`."""
        compared = [(seed, each) for (seed, _), each in self._by_request.items() if each.pairs]
        # Each seed is one bet, whose payoff averages at most 1 if only rounding parts its answers.
        payoffs: dict[int, list[float]] = {}
        for seed, each in compared:
            likelihood = min(1.0, each.pairs * each.worst[0])
            payoffs.setdefault(seed, []).append(0.5 + 0.05 * likelihood**-0.9)
        winnings = sum(math.log(sum(own) / len(own)) for own in payoffs.values())
        if compared and winnings >= -math.log(chance):
            seed, worst = min(compared, key=lambda pair: pair[1].worst)
            _, step, request = worst.worst
            text = (
                f"its seed does not repeat: two answers with the seed {seed} part at step {step}, "
                "where their logprobs are too alike to explain that"
            )
            yield sampler_flaw("seed-ignored", text, step, request)


def _chance_of_parting(one: Answer, other: Answer, step: int, temperature: float) -> float:
    """Return the highest chance that equal random numbers part two answers by this step."""
    if one.top_k != other.top_k or one.top_k < FEWEST_LOGPROBS:
        return 1.0
    tables = [np.sort(each.top_logprobs[: step + 1], axis=1) for each in (one, other)]
    moved = float(np.abs(tables[0] - tables[1]).max(axis=1).sum())
    if not moved:
        return _CERTAIN
    # Far down, the tokens' shares are so narrow that the least move can change the token.
    are_listed = all(each.tokens[step] in each.top_ids[step] for each in (one, other))
    return min(1.0, _MOVED_ENDS * one.top_k * moved / temperature) if are_listed else 1.0
