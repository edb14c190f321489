"""Simulates many runs on real distributions: healthy ones for false alarms, faulty ones for power.

Each simulated token is drawn from the target's whole vocabulary by a plainly written sampler. It is
then judged by the harness's own bounds and bets, which know only what a recording holds.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from benchmarks.resumable import Row
from benchmarks.sampling.distributions import RealAnswer, real_answers
from mm_conformance.judge.sampling import bets
from mm_conformance.judge.sampling.candidates import Candidates
from mm_conformance.judge.sampling.distribution import (
    NARROW,
    WIDE,
    distribution_of,
    is_chosen_allowed,
)
from mm_conformance.judge.subject import FALSE_ALARM
from mm_conformance.protocol.sampling import SamplerInfo, Sampling
from testbed.fakes.sampling import probabilities

RUNS, TOKENS = 10_000, 20_000
HEALTHY = (
    Sampling(),
    Sampling(0.7),
    Sampling(0.3),
    Sampling(1.5),
    Sampling(top_k=5),
    Sampling(top_k=20),
    Sampling(top_k=64),
    Sampling(0.6, top_p=0.8),
    Sampling(1.0, top_p=0.95),
    Sampling(1.2, top_k=6, top_p=0.7),
    Sampling(0.6, min_p=0.1),
    Sampling(0.7, repetition_penalty=1.2),
    Sampling(0.5, presence_penalty=1.0, frequency_penalty=0.5),
    Sampling(0.8, presence_penalty=-0.5, repetition_penalty=0.9),
    Sampling(0.0, repetition_penalty=1.3),
)
"""The parameters among which a healthy run's tokens are divided evenly."""
FAULTS: dict[str, tuple[Sampling, Sampling | str]] = {
    "greedy, for a temperature of 0.8": (Sampling(0.8), Sampling(0.0)),
    "`top_p` 0.8 before a temperature of 0.6": (Sampling(0.6, top_p=0.8), "top_p-first"),
    "`top_p` 0.8 ignored": (Sampling(top_p=0.8), Sampling()),
    "`top_k` 50 ignored": (Sampling(top_k=50), Sampling()),
    "a temperature of 1, for 0.7": (Sampling(0.7), Sampling()),
    "a temperature of 0.7 applied twice": (Sampling(0.7), Sampling(0.49)),
    "`top_k` 4, for 5": (Sampling(top_k=5), Sampling(top_k=4)),
    "the token that crosses `top_p` 0.8 dropped": (Sampling(0.6, top_p=0.8), "crossing-dropped"),
    "a fifth of the tokens greedy": (Sampling(), "partly-greedy"),
    "a hidden `top_k` of 20": (Sampling(), Sampling(top_k=20)),
    "a hidden `top_k` of 50": (Sampling(), Sampling(top_k=50)),
    "a temperature of 0.9, for 1": (Sampling(), Sampling(0.9)),
    "a hidden `min_p` of 0.05": (Sampling(), Sampling(min_p=0.05)),
    "a hidden `repetition_penalty` of 1.05": (Sampling(), Sampling(repetition_penalty=1.05)),
    "`repetition_penalty` 1.2 ignored": (Sampling(0.7, repetition_penalty=1.2), Sampling(0.7)),
}
"""Each fault, with what is asked, and with what is really used or the toy sampler's fault."""
# The tokens that have no column are stood for by this many draws from among them.
_FAR_TOKENS = 48
_TRIALS = 400
# The share of the chance of a false alarm that the bets on one of `@sampling`'s cases have.
_CHANCE_FOR_A_CASE = FALSE_ALARM / 4 / 25


@dataclass(frozen=True)
class _Outcomes:
    """Everything that can happen at one step that is picked at random from the real ones."""

    cumulative: Any
    """The cumulative probability of the outcomes, each of which is a step and a token."""
    payoffs: Any
    """The logarithm of each bet's payoff, with a row for each outcome."""
    is_forbidden: Any

    def draw(self, random: np.random.Generator, count: int) -> Any:
        return np.searchsorted(self.cumulative, random.random(count) * self.cumulative[-1])


@functools.cache
def _answers() -> list[RealAnswer]:
    return list(real_answers())


def _outcomes(asked: Sampling, used: Sampling | str) -> _Outcomes:
    parts = [_outcomes_of(answer, asked, used) for answer in _answers()]
    chances, payoffs, is_forbidden = (np.concatenate(each) for each in zip(*parts, strict=True))
    return _Outcomes(chances.cumsum(), payoffs, is_forbidden)


def _outcomes_of(real: RealAnswer, asked: Sampling, used: Sampling | str) -> Sequence[Any]:
    """Return the probability, the payoffs and the exact verdict of each outcome of one answer."""
    seen, random, sampler = real.seen, np.random.default_rng(0), SamplerInfo()
    sampling, fault = (asked, used) if isinstance(used, str) else (used, None)
    named, rows = seen.ids[:, :-1], np.arange(len(seen))[:, None]
    chances, far = [], []
    for step, logits in enumerate(real.logits.astype(np.float64)):
        truth = probabilities(logits, sampling, real.prompt, real.tokens[:step], fault)
        own, truth[named[step]] = truth[named[step]], 0
        chances.append([*own, *[truth.sum() / _FAR_TOKENS] * _FAR_TOKENS])
        far.append(
            random.choice(len(truth), _FAR_TOKENS, p=truth / truth.sum() if truth.any() else None)
        )
    tokens = np.hstack([named, far])
    columns = np.minimum(np.arange(tokens.shape[1]), named.shape[1])

    narrow = distribution_of(seen, asked, sampler, NARROW)
    narrow, _ = bets.of_shown_tokens(seen, narrow, sampler)
    drawn = [
        replace(seen, chosen=rows * 0 + n, chosen_id=own, chosen_logprob=real.reference[rows, own])
        for n, own in zip(columns, tokens.T[:, :, None], strict=True)
    ]
    strays = [bets.stray_payoffs(each, narrow) for each in drawn]
    payoffs = np.concatenate([bets.payoffs(seen, narrow)[0][:, :, columns], [np.transpose(strays)]])
    payoffs = payoffs * ~seen.may_be_end[:, columns] * asked.is_random
    is_allowed = distribution_of(seen, asked, sampler, WIDE).is_allowed[:, columns]
    # A far token is held to a cut by its own logprob. That matters only where one can be drawn.
    is_open = is_allowed[:, -1] & (np.array(chances)[:, -1] > 0)
    if is_open.any() and {"top_k", "top_p", "min_p"}.intersection(asked.asked):
        together = Candidates.joined([each.rows(is_open) for each in drawn[-_FAR_TOKENS:]])
        allowed = is_chosen_allowed(together, asked, sampler).reshape(_FAR_TOKENS, -1)
        is_allowed[is_open, -_FAR_TOKENS:] = allowed.T
    return (
        np.ravel(chances),
        payoffs.reshape(len(payoffs), -1).T.astype(np.float32),
        ~is_allowed.ravel(),
    )


def false_alarms() -> Row:
    """Simulate healthy runs, and return how many raise an alarm, and how near any comes to one."""
    random, winnings = np.random.default_rng(0), np.zeros((RUNS, len(HEALTHY), len(bets.SIGNS)))
    forbidden, forbidden_mass = np.zeros(RUNS, bool), 0.0
    for number, sampling in enumerate(HEALTHY):
        outcomes = _outcomes(sampling, sampling)
        forbidden_mass += np.diff(outcomes.cumulative, prepend=0)[outcomes.is_forbidden].sum()
        for run in range(RUNS):
            drawn = outcomes.draw(random, -(-TOKENS // len(HEALTHY)))
            winnings[run, number] = outcomes.payoffs[drawn].sum(axis=0)
            forbidden[run] |= outcomes.is_forbidden[drawn].any()
    of_cases, of_runs = winnings.max(axis=(1, 2)), winnings.sum(axis=1).max(axis=1)
    limits = bets.limit(_CHANCE_FOR_A_CASE), bets.limit(FALSE_ALARM / 4)
    return {
        "runs": RUNS,
        "tokens": TOKENS,
        "distributions": sum(len(answer.seen) for answer in _answers()),
        "alarms": int((forbidden | (of_cases >= limits[0]) | (of_runs >= limits[1])).sum()),
        "forbidden_mass": float(forbidden_mass),
        "highest_winnings": [round(float(each.max()), 1) for each in (of_cases, of_runs)],
        "limits": [round(each, 1) for each in limits],
    }


def tokens_needed() -> Row:
    """Return, for each fault, the tokens of one case after which 95% of trials have caught it."""
    random, needed = np.random.default_rng(0), {}
    for name, (asked, used) in FAULTS.items():
        outcomes, caught = _outcomes(asked, used), np.zeros(TOKENS)
        for _ in range(_TRIALS):
            drawn = outcomes.draw(random, TOKENS)
            has_won = outcomes.payoffs[drawn].cumsum(axis=0).max(axis=1) >= bets.limit(
                _CHANCE_FOR_A_CASE
            )
            caught += has_won | np.maximum.accumulate(outcomes.is_forbidden[drawn])
        enough = np.flatnonzero(caught >= 0.95 * _TRIALS)
        needed[name] = int(enough[0]) + 1 if len(enough) else None
    return {"needed": needed}
