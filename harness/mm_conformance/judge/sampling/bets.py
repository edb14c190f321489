"""Tests a sampler's distribution by betting against it.

A *bet* stakes 1 on a way in which samplers go wrong, such as too high a temperature. At each step
the stake is multiplied by a payoff that depends on the token. The payoffs are settled before the
token is drawn, and scaled so that they average at most 1 for every distribution within the bounds.
So a correct sampler lets a bet reach 1/p with a chance of at most p, however many steps there are.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mm_conformance.judge.sampling.candidates import NGRAMS, REST, Candidates, Counts, Mask, Table
from mm_conformance.judge.sampling.distribution import WIDE, Distribution, weight_above
from mm_conformance.protocol.sampling import SamplerInfo
from mm_conformance.results.sampling import RANK_STARTS, Draws

PERCENTS_OFF = (3, 5, 8, 12, 20, 30, 50)
"""The errors of the temperature that are bet on, each as hotter and as colder."""
_SELDOM = 0.02
# The most of `REST` that parts of characters are taken to make up.
_MOST_FRAGMENTS = 0.5
_SHARE_OF_STRAYS = 1e-3
_NINETEEN_IN_TWENTY = 1.645


@dataclass(frozen=True)
class _View:
    """What a bet may look at: all that is known of some steps before their tokens are drawn."""

    seen: Candidates
    distribution: Distribution

    @functools.cached_property
    def ranks(self) -> Counts:
        return self.distribution.ranks

    @functools.cached_property
    def probabilities(self) -> Table:
        return self.distribution.probabilities

    @functools.cached_property
    def log_weights(self) -> Table:
        """Each token's tempered score less the best token's."""
        below = self.distribution.scores - self.distribution.scores.max(axis=1, keepdims=True)
        return np.asarray((below / self.distribution.temperature).clip(-50))

    @functools.cached_property
    def better(self) -> Table:
        """The probability that the tokens above each token have together."""
        return weight_above(self.distribution.scores, self.probabilities, self.distribution.scores)

    @property
    def is_last(self) -> Mask:
        """Whether the token is the worst that a cut surely keeps, and not the only one."""
        kept = self.distribution.low > 0
        last = np.where(kept, self.ranks, 0).max(axis=1, keepdims=True)
        return np.asarray((self.ranks == last) & (last > 0) & ~kept[:, REST:])

    def towards(self, tokens: Mask, share: float) -> Table:
        """Return the tilt that gives a `share` of all draws to these tokens alone."""
        mass = (self.probabilities * tokens).sum(axis=1, keepdims=True)
        return np.asarray(1 - share + share * tokens / mass.clip(1e-3))


@dataclass(frozen=True)
class Bet:
    """One way in which a sampler may be wrong."""

    sign: str
    """What it means if the bet wins, in words."""
    tilt: Callable[[_View], Table]
    """Gives the factor by which that fault changes each token's weight."""


def _temperature(factor: float) -> Bet:
    sign = f"unlikely tokens come too {'often' if factor > 1 else 'seldom'}"
    return Bet(sign, lambda view: np.exp(view.log_weights * (1 / factor - 1)))


def _at_drafts(length: int, bet: Bet) -> Bet:
    """Return the bet that a fault strikes only where the last `length` tokens are a repeat."""
    sign = f"where n-gram speculation would have a draft, {bet.sign}"
    return Bet(sign, lambda view: np.where(view.seen.repeated >= length, bet.tilt(view), 1))


def _scaling(sign: str, factor: float, which: Callable[[_View], Mask]) -> Bet:
    return Bet(sign, lambda view: np.where(which(view), factor, 1.0))


def _both_ways(what: str, which: Callable[[_View], Mask], *factors: float) -> Iterator[Bet]:
    for factor in factors:
        yield _scaling(f"{what} too often", factor, which)
        yield _scaling(f"{what} too seldom", 1 / factor, which)


def _of_the_bias(factor: float) -> Bet:
    """Return the bet that `logit_bias` moves its tokens' weights this many times too far."""
    sign = f"logit_bias has too {'much' if factor > 1 else 'little'} effect"
    return Bet(sign, lambda v: factor ** np.sign(v.distribution.bias) * np.ones(v.seen.ids.shape))


def _greedy(share: float) -> Bet:
    return Bet("the best token comes too often", lambda v: v.towards(v.ranks == 0, share))


def _within_rank(rank: int) -> Bet:
    return _scaling(
        f"tokens past the best {rank} come too seldom", _SELDOM, lambda v: v.ranks >= rank
    )


def _within_share(share: float) -> Bet:
    return _scaling("the least likely tokens come too seldom", _SELDOM, lambda v: v.better >= share)


def _within_depth(share: float) -> Bet:
    sign, depth = "the least likely tokens come too seldom", math.log(share)
    return _scaling(sign, _SELDOM, lambda view: view.log_weights < depth)


_TEMPERATURES = [_temperature((1 + off / 100) ** way) for off in PERCENTS_OFF for way in (1, -1)]
_BETS = (
    *_TEMPERATURES,
    *(_temperature(factor) for factor in (2.5, 0.4)),
    *map(_greedy, (0.05, 0.2, 0.9)),
    _scaling("the best token comes too seldom", 0.7, lambda view: view.ranks == 0),
    Bet(
        "an answer begins with the best token too often",
        lambda v: np.where(v.seen.position == 0, v.towards(v.ranks == 0, 0.95), 1),
    ),
    *map(_within_rank, (3, 5, 10, 16, 22, 42, 54, 64)),
    *map(_within_share, (0.8, 0.9, 0.95, 0.99)),
    *map(_within_depth, (0.05, 0.01)),
    _scaling("the last token that a cut keeps comes too seldom", _SELDOM, lambda v: v.is_last),
    _scaling("the last token that a cut keeps comes too seldom", 0.5, lambda v: v.is_last),
    *_both_ways("tokens that the answer already has come", lambda v: v.seen.in_answer > 0, 1.2, 2),
    *_both_ways("tokens of the prompt come", lambda view: view.seen.in_prompt > 0, 1.5),
    *map(_of_the_bias, (2.0, 0.5, 8.0, 0.125)),
    *_both_ways("tokens that n-grams would draft come", lambda v: v.seen.is_draft, 1.5, 10),
    *(_at_drafts(length, _temperature(factor)) for length in NGRAMS for factor in (0.3, 1.5, 3)),
    *(
        _at_drafts(length, bet)
        for length in NGRAMS
        for bet in _both_ways("drafted tokens come", lambda view: view.seen.is_draft, 3)
    ),
    *_both_ways(
        "the best token follows a best token",
        lambda view: (view.ranks == 0) & view.seen.after_best,
        2,
    ),
)
SIGNS = (*(bet.sign for bet in _BETS), "tokens come that the model gives almost no chance")
"""What each bet of `Draws.winnings` means if it wins."""


@dataclass(frozen=True)
class Win:
    """A bet that has won more than chance explains."""

    sign: str
    winnings: float
    tokens: int

    def __str__(self) -> str:
        odds = int((self.winnings - math.log(len(SIGNS))) / math.log(10))
        return f"{self.sign}, by odds of 1e{odds} to 1 over {self.tokens:,} tokens"


def payoffs(seen: Candidates, distribution: Distribution) -> tuple[Table, Table]:
    """Return the logarithm of each payoff, and the probabilities that each bet believes in.

    Both have the shape (bets, steps, columns), and lack the last bet, which is `stray_payoffs`.
    """
    view = _View(seen, distribution)
    scale = distribution.high.max(axis=1, keepdims=True).clip(1e-300)
    low, likely, high = (
        (each / scale).astype(np.float32)
        for each in (distribution.low, distribution.likely, distribution.high)
    )
    with np.errstate(all="ignore"):
        believed = likely * np.array([bet.tilt(view) for bet in _BETS], np.float32)
        believed = np.nan_to_num(believed / believed.sum(axis=2, keepdims=True))
        # The payoff compares the belief with the nearest weights within the bounds, so a token
        # whose weight is too uncertain to tell the two apart pays 1.
        weights = believed * likely.sum(axis=1, keepdims=True)
        excess = (weights - weights.clip(low, high)).sum(axis=2, keepdims=True)
        weights *= (1 - excess / weights.sum(axis=2, keepdims=True)).clip(0.5, 2)
        factors = np.nan_to_num(weights / weights.clip(low, high), nan=1, posinf=1)
        factors[factors == 0] = 1
        # No distribution within the bounds gives the factors a higher mean than this.
        gain = (np.where(factors > 1, high, low) * (factors - 1)).sum(axis=2, keepdims=True)
        total = np.where(gain > 0, low.sum(axis=1, keepdims=True), high.sum(axis=1, keepdims=True))
        mean = np.fmin(1 + gain / total, factors.max(axis=2, keepdims=True))
        return np.log(factors / mean), believed


def stray_payoffs(seen: Candidates, distribution: Distribution) -> Table:
    """Return each step's payoff, as a logarithm, of the bet that some tokens are drawn blindly.

    A blind draw mostly falls into `REST`, where only the token's own logprob tells it from a fair
    one.
    """
    high = seen.at_chosen(distribution.high)
    raw = seen.chosen_logprob + WIDE * seen.noise + 1
    own = np.exp(((raw - distribution.top) / distribution.temperature).clip(-600, 600))[:, 0]
    is_plain = (seen.at_chosen(seen.ids) < 0) & ~distribution.raises_the_rest
    high = np.where(is_plain, np.minimum(high, own), high)
    with np.errstate(all="ignore"):
        blind = distribution.low.sum(axis=1) / high / seen.size[:, 0]
    blind = np.where(high > 0, blind, 1).clip(max=1e9)
    return np.asarray(np.log(1 - _SHARE_OF_STRAYS + _SHARE_OF_STRAYS * blind))


def of_shown_tokens(
    seen: Candidates, distribution: Distribution, sampler: SamplerInfo
) -> tuple[Distribution, Mask]:
    """Return the distribution of a token that is surely shown, and which steps have such a token.

    An engine may not show an end token, and some servers leave out a part of a character. The other
    tokens would then seem to come too often.
    """
    is_shown = ~seen.may_be_end & (sampler.shows_all_tokens | ~seen.is_fragment)
    low, likely, high = (
        each * is_shown for each in (distribution.low, distribution.likely, distribution.high)
    )
    if not sampler.shows_all_tokens:
        low[:, REST] *= 1 - _MOST_FRAGMENTS
    counts = seen.at_chosen(is_shown) & (likely.sum(axis=1) > 0)
    return replace(distribution, low=low, likely=likely, high=high), counts


def draws_of(seen: Candidates, distribution: Distribution, sampler: SamplerInfo) -> Draws:
    """Settle every bet on these steps, whose `distribution` has the narrow margin."""
    distribution, counts = of_shown_tokens(seen, distribution, sampler)
    logs, believed = (each[:, counts] for each in payoffs(seen, distribution))
    counted, temperatures = seen.rows(counts), len(_TEMPERATURES)
    winnings = counted.at_chosen(logs).sum(axis=1, dtype=np.float64)
    logs, believed = logs[:temperatures], believed[:temperatures]
    growth = (believed * logs).sum(axis=2)
    variance = ((believed * logs**2).sum(axis=2) - growth**2).clip(0)
    groups = np.searchsorted(RANK_STARTS, distribution.ranks[counts], side="right") - 1
    size, weights = len(RANK_STARTS), distribution.probabilities[counts].ravel()
    return Draws(
        len(counted),
        (*winnings.tolist(), float(stray_payoffs(seen, distribution)[counts].sum())),
        tuple(growth.sum(axis=1).tolist()),
        tuple(variance.sum(axis=1).tolist()),
        tuple(np.bincount(groups.ravel(), weights, size).tolist()),
        tuple(np.bincount(counted.at_chosen(groups), minlength=size).tolist()),
    )


def limit(chance: float) -> float:
    """Return the winnings that no bet reaches on a correct sampler, but with this chance."""
    return math.log(len(SIGNS) / chance)


def best_win(totals: Sequence[Draws], chance: float) -> Win | None:
    """Return the best bet if it has won too much in any of these totals, and otherwise None.

    A correct sampler gives a win with at most the given `chance`, over all totals together.
    """
    wins = (
        Win(sign, winnings, each.tokens)
        for each in totals
        for sign, winnings in zip(SIGNS, each.winnings, strict=True)
        if winnings >= limit(chance / len(totals))
    )
    return max(wins, key=lambda win: win.winnings, default=None)


def visible_percent(totals: Sequence[Draws], chance: float) -> int | None:
    """Return by how many percent a temperature must be off for `best_win` to catch it.

    It is the least of `PERCENTS_OFF` that is caught 19 times in 20, both as hotter and as colder.
    Return None if there is none.
    """
    caught = np.zeros(len(_TEMPERATURES), bool)
    for each in totals:
        least = np.array(each.growth) - _NINETEEN_IN_TWENTY * np.sqrt(each.variance)
        caught |= least >= limit(chance / len(totals))
    both_ways = zip(PERCENTS_OFF, caught[::2] & caught[1::2], strict=True)
    return next((off for off, is_caught in both_ways if is_caught), None)
