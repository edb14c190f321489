"""Works out the distribution from which a correct sampler draws, as bounds for each candidate.

Some logprobs are known only roughly, and a tie at a cut may fall either way. So each token gets a
lowest and a highest weight, and a correct sampler's weights lie somewhere between them.
"""

from dataclasses import dataclass

import numpy as np

from mm_conformance.judge.sampling.candidates import REST, Candidates, Counts, Mask, Table
from mm_conformance.protocol.sampling import PENALTIES, SamplerInfo, Sampling

WIDE, NARROW = 10.0, 2.0
"""The margins around the reference's logprobs, in multiples of their noise.

One token can fail a request only by the wide margin. The narrow one is for evidence that is summed
over many steps, in which the noise averages out.
"""
# A recording holds the reference's further logprobs in float16.
_STORED = 0.02
# How far float32's sums of probabilities may be off.
_SUMMING = 1e-4
_HUGE = 50.0
# The tokens of `REST` typically lie this far below the best of them.
_DEPTH_OF_THE_REST = 1.5


@dataclass(frozen=True)
class Distribution:
    """What a correct sampler may do at some steps. The tables are shaped as in `Candidates`."""

    scores: Table
    """The likeliest value of each token's logprob after the bias and the penalties."""
    low: Table
    """The lowest weight of each token. A token's probability is its share of a step's weights."""
    likely: Table
    high: Table
    is_allowed: Mask
    """Whether a correct sampler could choose the token at all."""
    top: Table
    """The score that has the weight 1 at each step."""
    temperature: float
    """The temperature of the weights, which is 1 for a greedy request."""
    raises_the_rest: Mask
    """Whether, at each step, a negative penalty may have raised some tokens of `REST`."""
    bias: Table | float
    """What `logit_bias` has added to each token's score."""

    @property
    def probabilities(self) -> Table:
        return np.asarray(self.likely / self.likely.sum(axis=1, keepdims=True).clip(1e-300))

    @property
    def ranks(self) -> Counts:
        """The number of tokens that score higher than each token. `REST` comes last."""
        return np.argsort(np.argsort(-self.scores, axis=1, kind="stable"), axis=1)


@dataclass(frozen=True)
class _Scores:
    """The bounds on the candidates' scores, and on the raw probability that `REST` has."""

    low: Table
    likely: Table
    high: Table
    rest: tuple[Table, Table, Table]
    """The lowest, the likeliest and the highest raw probability of `REST`."""
    raw_cap: Table
    """The highest raw logprob that a token of `REST` can have."""
    boosted: Table
    """How many tokens of `REST` a negative penalty can have raised to its highest score."""
    size: Table

    @property
    def top(self) -> Table:
        return np.asarray(self.high.max(axis=1, keepdims=True))

    def weights(self, temperature: float) -> tuple[Table, Table, Table]:
        """Return the lowest, the likeliest and the highest weight of each column."""
        power, top = 1 / temperature, self.top
        low, likely, high = (np.exp(power * (s - top)) for s in (self.low, self.likely, self.high))

        def of_rest(mass: Table, level: Table) -> Table:
            return np.asarray(
                np.exp((np.log(mass) + (power - 1) * level - power * top).clip(max=_HUGE))
            )

        def extremes(mass: Table) -> list[Table]:
            """Return the weights if the mass lies on few tokens, and if it is spread over all."""
            even = np.minimum(np.log(mass / self.size), self.raw_cap)
            return [of_rest(mass, self.raw_cap), of_rest(mass, even)]

        least = np.minimum(*extremes(self.rest[0]))
        most = np.maximum(*extremes(self.rest[2])) + self.boosted * high[:, REST:]
        usual = of_rest(self.rest[1], self.likely[:, REST:]).clip(least, most)
        low[:, REST:], likely[:, REST:], high[:, REST:] = least, usual, most
        return low, likely, high


def distribution_of(
    seen: Candidates, sampling: Sampling, sampler: SamplerInfo, width: float
) -> Distribution:
    """Return the bounds on a correct sampler's distribution. `width` is `WIDE` or `NARROW`."""
    bias = _bias(seen, sampling)
    scores = _scores(seen, sampling, sampler, width, bias)
    temperature = (
        1.0 if sampling.is_greedy else max(sampling.temperature, sampler.least_temperature)
    )
    may, must = np.isfinite(scores.high), np.isfinite(scores.low)
    must[:, REST], heat = True, 1.0
    for stage in ("top_k",) if sampling.is_greedy else sampler.order:
        cut: tuple[Mask, Mask] | None = None
        if stage == "temperature":
            heat = temperature
        elif stage == "top_k" and (count := 1 if sampling.is_greedy else sampling.top_k):
            cut = _top_k(scores, count)
        elif stage == "top_p" and sampling.top_p < 1:
            low, _, high = scores.weights(heat)
            cut = _top_p(scores, sampling.top_p, low * must, high * may)
        elif stage == "min_p" and sampling.min_p:
            cut = _min_p(scores, heat * np.log(sampling.min_p))
        if cut:
            may, must = may & cut[0], must & cut[1]
    low, likely, high = scores.weights(temperature)
    likely = likely * np.where(must, 1, may / 2)
    weights, is_raised = (low * must, likely, high * may), scores.boosted[:, 0] > 0
    return Distribution(scores.likely, *weights, may, scores.top, temperature, is_raised, bias)


def is_chosen_allowed(seen: Candidates, sampling: Sampling, sampler: SamplerInfo) -> Mask:
    """Return, for each step, whether a correct sampler could have chosen its token at all."""
    # It is not known how often the text has a token of `REST`, which such penalties would reward.
    is_rewarded = min(sampling.presence_penalty, sampling.frequency_penalty) < 0
    if not is_rewarded and sampling.repetition_penalty >= 1:
        seen = seen.naming_the_chosen()
    return seen.at_chosen(distribution_of(seen, sampling, sampler, WIDE).is_allowed)


def weight_above(scores: Table, weights: Table, levels: Table) -> Table:
    """Sum, for each of a step's `levels`, the weights of the columns that score strictly higher."""
    order = np.argsort(-np.hstack([levels, scores]), axis=1, kind="stable")
    ordered = np.take_along_axis(np.hstack([np.zeros(levels.shape), weights]), order, 1)
    sums = np.empty(order.shape)
    np.put_along_axis(sums, order, ordered.cumsum(axis=1), 1)
    return sums[:, : levels.shape[1]]


def _top_k(scores: _Scores, count: int) -> tuple[Mask, Mask]:
    """Return which tokens may be among the `count` best, and which must be."""
    ones = np.ones(scores.low.shape)
    rivals = weight_above(scores.high, ones, scores.low) - 1
    is_above_the_rest = scores.low > scores.high[:, REST:]
    return weight_above(scores.low, ones, scores.high) < count, (rivals < count) & is_above_the_rest


def _top_p(scores: _Scores, share: float, low: Table, high: Table) -> tuple[Mask, Mask]:
    """Return which tokens may be kept by `top_p`, and which must be.

    A token is kept if the better ones have less than `share` of the weight, so the token that
    crosses that share is kept too.
    """
    least = weight_above(scores.low, low, scores.high)
    others_at_most = high.sum(axis=1, keepdims=True) - weight_above(scores.low, high, scores.high)
    most = weight_above(scores.high, high, scores.low) - high
    rivals = weight_above(scores.high, low, scores.low) - low
    others_at_least = low.sum(axis=1, keepdims=True) - rivals
    may = least <= (share + _SUMMING) * (least + others_at_most)
    must = most < (share - _SUMMING) * (most + others_at_least)
    return may, must & np.isfinite(scores.low)


def _min_p(scores: _Scores, depth: float) -> tuple[Mask, Mask]:
    """Return which tokens may, and which must, score at least the best plus `depth`."""
    lowest_best = scores.low.max(axis=1, keepdims=True)
    return scores.high - lowest_best >= depth, scores.low - scores.top >= depth


def _scores(
    seen: Candidates, sampling: Sampling, sampler: SamplerInfo, width: float, bias: Table | float
) -> _Scores:
    """Return the bounds on the scores after the bias, the penalties and any ban of an ending."""
    margin = width * seen.noise + _STORED
    ceiling = np.where(seen.is_listed, np.inf, seen.ceiling + seen.rounding)
    either_way = np.where(seen.is_listed, seen.rounding, margin)
    high = np.minimum(seen.logprobs + either_way, ceiling)
    low = np.minimum(seen.logprobs, high - seen.rounding) - either_way
    likely, raw_cap = seen.logprobs.clip(low, high), high[:, REST:].copy()

    low, likely, high = low + bias, likely + bias, high + bias
    is_repeat = (seen.in_answer + seen.in_prompt > 0) & (sampling.repetition_penalty != 1)
    lowest, highest = (seen.normaliser + way * width * seen.normaliser_noise for way in (-1, 1))

    def penalised(scores: Table, normaliser: Table) -> Table:
        logits, penalty = scores + normaliser, sampling.repetition_penalty
        logits = np.where(logits > 0, logits / penalty, logits * penalty)
        return np.asarray(logits - normaliser)

    def extremes(scores: Table) -> list[Table]:
        # The penalty is weakest where the logit is 0, and strongest at an end of the range.
        return [penalised(scores, z) for z in (lowest, highest, (-scores).clip(lowest, highest))]

    boosted_cap = np.max([raw_cap, *extremes(raw_cap)], axis=0)
    if is_repeat.any():
        low = np.where(is_repeat, np.min(extremes(low), axis=0), low)
        likely = np.where(is_repeat, penalised(likely, seen.normaliser), likely)
        high = np.where(is_repeat, np.max(extremes(high), axis=0), high)
    counts = seen.in_answer + (seen.in_prompt if sampler.penalises_prompt else 0)
    change = -sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
    surely, perhaps = _banned(seen, sampling, sampler)
    low = np.where(perhaps, -np.inf, low + change)
    likely, high = (np.where(surely, -np.inf, each + change) for each in (likely, high))

    # Any token of the text so far may lie in `REST`, and be penalised or boosted there.
    text = seen.prompt_length + seen.position
    most = text if sampler.penalises_prompt else seen.position
    boost = max(-sampling.presence_penalty, 0) + max(-sampling.frequency_penalty, 0) * most
    high[:, REST:], low[:, REST] = boosted_cap + boost, -np.inf
    likely[:, REST] -= _DEPTH_OF_THE_REST
    is_boosted = boost + (sampling.repetition_penalty < 1) > 0
    named = len(sampling.logit_bias) + len(sampling.stop_token_ids) + 1
    lowered = named + (0 if set(PENALTIES).isdisjoint(sampling.asked) else text)
    least = (seen.rest * np.exp(-margin) - _SUMMING - lowered * np.exp(raw_cap)).clip(1e-300)
    rest = least, seen.rest, (seen.rest * np.exp(margin.clip(max=_HUGE)) + _SUMMING).clip(max=1)
    return _Scores(low, likely, high, rest, raw_cap, is_boosted * text, seen.size)


def _bias(seen: Candidates, sampling: Sampling) -> Table | float:
    if not sampling.logit_bias:
        return 0.0
    ids, biases = np.array(sorted((int(n), bias) for n, bias in sampling.logit_bias.items())).T
    nearest = np.searchsorted(ids, seen.ids).clip(max=len(ids) - 1)
    return np.where(ids[nearest] == seen.ids, biases[nearest], 0)


def _banned(seen: Candidates, sampling: Sampling, sampler: SamplerInfo) -> tuple[Mask, Mask]:
    """Return the tokens that surely cannot end the answer yet, and those that perhaps cannot."""
    is_early = seen.position < sampling.min_tokens
    is_stop = np.isin(seen.ids, sampling.stop_token_ids) & is_early
    is_banned = seen.ignores_end & sampler.bans_end
    # Under `ignore_eos`, an end token ends nothing, so `min_tokens` need not ban it.
    surely = is_stop | (seen.is_end & (is_banned | (is_early & ~seen.ignores_end)))
    return surely, is_stop | (seen.may_be_end & (is_banned | is_early))
