"""Finds the known mistake that makes a failing sampler's tokens likeliest, and words it."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mm_conformance.diagnose.sampler.mistakes import MISTAKES, NO_CHANCE, Mistake
from mm_conformance.diagnose.sampler.steps import Steps
from mm_conformance.judge.sampling.candidates import NGRAMS, Counts, Mask, Table

_SHARES = (1.0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.7)
"""The shares of the steps at which a mistake may be made."""
_PLACES = (*((share, 0) for share in _SHARES), *itertools.product((1.0, 0.7), NGRAMS))
"""Where a mistake may be made: at a share of all steps, or of those that n-grams can draft."""
# All of these are natural logarithms of a ratio of likelihoods.
_PRICE_OF_A_PLACE, _LEAST_GAIN, _NEARLY_AS_GOOD, _NINETY_FIVE_PERCENT = 5.0, 6.0, 6.0, 1.92
_REFUTING, _SLACK_AT_A_CUT = 15.0, 1.05
_MOST_LEFT_IMPOSSIBLE, _LEAST_OF_THE_BEST = 0.2, 0.8
_MOST_MISTAKES = 3


@dataclass(frozen=True)
class Explanation:
    mistake: str
    """The id of the mistake."""
    sentence: str


@dataclass(frozen=True)
class _Fit:
    """How well one mistake, made at all steps or at some, accounts for each failure."""

    mistake: Mistake
    share: float
    ngram: int
    """The number of last tokens that must be a repeat for the mistake to be made, or 0."""
    gains: Table
    """For each failure, the logarithm of how much likelier its tokens are with the mistake."""
    impossible: Table
    """For each failure, the number of its tokens that stay ruled out with the mistake."""
    price: float
    """What is taken off the gain because a number was chosen to fit."""


def explanations(
    groups: Sequence[Steps], failures: int, passing: Callable[[], Sequence[Steps]] = list
) -> dict[int, Explanation]:
    """Return an explanation for each failure that a known mistake fits, by the failure's number.

    One mistake usually causes all failures, and their tokens together tell more than each one's. So
    the mistake that fits best overall goes to each failure that no other fits much better.

    Some mistake, made at a share of the steps, fits nearly any failure. So such a fit is dropped if
    it would have shown in the passing cases too, whose steps `passing` gives.
    """
    if not groups:
        return {}
    fits, before = _fits(groups, failures)
    possible = np.array([fit.impossible <= _MOST_LEFT_IMPOSSIBLE * before for fit in fits])
    gains, prices = np.array([fit.gains for fit in fits]), np.array([fit.price for fit in fits])
    best = np.where(possible, gains - prices[:, None], -np.inf).max(axis=0)
    suits = possible & (gains > 0) & (gains >= _LEAST_OF_THE_BEST * best - _NEARLY_AS_GOOD)
    found, is_open = dict[int, Explanation](), np.ones(failures, bool)
    for _ in range(_MOST_MISTAKES):
        # A mistake that would have shown in other failures too, and has not, loses by them.
        totals = np.where(is_open & (suits | (gains < 0)), gains, 0).sum(axis=1) - prices
        is_shown = (suits & is_open & (gains >= _LEAST_GAIN)).any(axis=1)
        ranked = (n for n in np.argsort(-totals, kind="stable").tolist() if is_shown[n])
        winner = next((n for n in ranked if not _is_refuted(fits[n], passing)), None)
        if winner is None:
            break
        for owner in np.flatnonzero(suits[winner] & is_open).tolist():
            fit = fits[winner]
            found[owner] = Explanation(fit.mistake.id, _sentence(fit, groups, owner))
        is_open &= ~suits[winner]
    return found


def _is_refuted(fit: _Fit, passing: Callable[[], Sequence[Steps]]) -> bool:
    if fit.share == 1:
        return False
    gain = 0.0
    for group in passing():
        plain = group.chances()
        made = fit.share * (group.seen.repeated[:, 0] >= fit.ngram)
        gain += _gains(plain + made * (fit.mistake.chances(group) - plain), plain).sum()
    return gain < -_REFUTING


def _gains(chances: Table, plain: Table) -> Table:
    return np.asarray(np.log((chances + NO_CHANCE) / (plain + NO_CHANCE)))


def _fits(groups: Sequence[Steps], failures: int) -> tuple[list[_Fit], Table]:
    """Try each mistake in each place. Also return each failure's number of impossible tokens."""
    owners = np.concatenate([group.owners for group in groups])
    plain = np.concatenate([group.chances() for group in groups])
    repeated = np.concatenate([group.seen.repeated[:, 0] for group in groups])
    variants, fits = Counter(mistake.id for mistake in MISTAKES), []
    for mistake in MISTAKES:
        mistaken = np.concatenate([mistake.chances(group) for group in groups])
        may_be_partial = variants[mistake.id] == 1 or mistake.id == "drafts-favoured"
        for share, ngram in _PLACES if may_be_partial else _PLACES[:1]:
            chances = np.where(repeated >= ngram, share * mistaken + (1 - share) * plain, plain)
            gains = _gains(chances, plain)
            gained, left = (_summed(owners, each, failures) for each in (gains, chances == 0))
            price = math.log(variants[mistake.id]) + (
                _PRICE_OF_A_PLACE if share < 1 or ngram else 0
            )
            fits.append(_Fit(mistake, share, ngram, gained, left, price))
    return fits, _summed(owners, plain == 0, failures)


def _summed(owners: Counts, values: Table | Mask, failures: int) -> Table:
    return np.bincount(owners, values, failures).astype(np.float64)


def _sentence(fit: _Fit, groups: Sequence[Steps], owner: int) -> str:
    sentence = fit.mistake.sentence
    if fit.share < 1 and not fit.ngram:
        return f"at about {fit.share:.0%} of the steps, {sentence}"
    where = "where n-gram speculation has a draft, " if fit.ngram else ""
    if not fit.mistake.is_of_the_temperature:
        return where + sentence

    def is_struck(group: Steps) -> Mask:
        return group.seen.repeated[:, 0] >= fit.ngram

    def gain(group: Steps) -> float:
        gains = _gains(fit.mistake.chances(group), group.chances())
        return float(gains.sum(where=is_struck(group) & (group.owners == owner)))

    group = max((g for g in groups if g.sampling.is_random and owner in g.owners), key=gain)
    low, best, high = _temperature_of(group, is_struck(group))
    fitted = f"asked for temperature {group.sampling.temperature:g}; the tokens fit {best:.2f}"
    fitted += f" ({low:.2f} to {high:.2f})"
    return fitted if fit.mistake.id == "temperature" else f"{fitted}: {where}{sentence}"


def _temperature_of(group: Steps, steps: Mask) -> tuple[float, float, float]:
    """Return the temperature that fits these steps best, between the ends of its 95% interval."""

    def likelihoods(temperatures: Table) -> Table:
        each = (
            group.chances(replace(group.sampling, temperature=t)) for t in temperatures.tolist()
        )
        return np.array([np.log(chances + NO_CHANCE).sum(where=steps) for chances in each])

    coarse = group.sampling.temperature * np.geomspace(1 / 16, 16, 25)
    fine = coarse[likelihoods(coarse).argmax()] * np.geomspace(1 / 1.4, 1.4, 41)
    temperatures = np.concatenate([fine, coarse])
    table = likelihoods(temperatures)
    inside = temperatures[table >= table.max() - _NINETY_FIVE_PERCENT]
    # The temperature also moves these cuts, which are known more roughly than the fit assumes.
    is_cut = group.sampling.top_p < 1 or group.sampling.min_p
    slack = _SLACK_AT_A_CUT if is_cut else math.sqrt(fine[1] / fine[0])
    return inside.min() / slack, temperatures[table.argmax()], inside.max() * slack
