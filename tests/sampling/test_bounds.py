"""The bounds hold a correct sampler's distribution, and no bet gains on such a sampler."""

from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mm_conformance.engines import Answer, Query, SamplerInfo, Sampling
from mm_conformance.judge.checks.observed import ScoredAnswer
from mm_conformance.judge.sampling import bets
from mm_conformance.judge.sampling.distribution import (
    NARROW,
    WIDE,
    distribution_of,
    is_chosen_allowed,
)
from mm_conformance.judge.subject import Standard
from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.reference import Job, ModelFacts, Scored
from mm_conformance.run.score.assemble import assemble
from mm_conformance.run.score.compute import Tables, best_ids
from mm_conformance.run.score.plan import Passes
from testbed.fakes.sampling import END, probabilities

SIZE, STEPS = 400, 12
FACTS = ModelFacts(("text",), SIZE, (END,))
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
tokens = st.integers(0, SIZE - 1)
samplings = st.builds(
    Sampling,
    temperature=st.sampled_from([0.0, 0.02, 0.3, 1.0, 2.0]),
    top_p=st.sampled_from([1.0, 1.0, 0.01, 0.5, 0.99]),
    top_k=st.sampled_from([0, 0, 1, 3, 10, 30, 100]),
    min_p=st.sampled_from([0.0, 0.0, 1e-4, 0.2, 1.0]),
    repetition_penalty=st.sampled_from([1.0, 1.0, 0.5, 1.3, 5.0]),
    presence_penalty=st.sampled_from([0.0, 0.0, -2.0, 2.0]),
    frequency_penalty=st.sampled_from([0.0, 0.0, -1.0, 1.0]),
    logit_bias=st.dictionaries(tokens.map(str), st.sampled_from([-100.0, -1, 3, 100]), max_size=3),
    min_tokens=st.sampled_from([0, 6]),
    stop_token_ids=st.lists(tokens, max_size=2).map(tuple),
)


def exchange(seed, sampling, noise, top_k=10):
    """Sample an answer from made-up logits. Return its candidates, and each step's true chances."""
    random = np.random.default_rng(seed)
    reference = random.normal(size=SIZE) * 2 + random.normal(size=(STEPS + 1, SIZE)) * 2
    target, twin = (reference + noise * random.uniform(-1, 1, reference.shape) for _ in "ab")
    target = np.round(target * 8) / 8 if noise else target  # These ties are as in bfloat16.
    prompt, answer, truths = random.integers(SIZE, size=30).tolist(), [], []
    for row in target[:-1]:
        truths.append(probabilities(row, sampling, prompt, answer))
        answer.append(int(random.choice(SIZE, p=truths[-1])))

    def logprobs(logits):
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

    top = np.argsort(-target, axis=1)[:, :top_k]
    listed = np.take_along_axis(logprobs(target), top, 1)
    made = Answer(tuple(answer), "length", tuple(prompt), top[:-1], listed[:-1], sampling=sampling)
    asked = np.hstack([np.array([[*answer, 0]]).T, [[*sampling.boosted_ids, END]] * len(top), top])
    ids = np.hstack([asked, np.argsort(-reference, axis=1)[:, :64]])
    plain, second = (
        Scored(
            tuple(prompt),
            ids,
            np.take_along_axis(logprobs(each), ids, 1),
            "",
            normalisers=(each - logprobs(each))[:, 0],
        )
        for each in (reference, twin)
    )
    passes = Passes(made, Job(Query(()), made.tokens), asked)
    scores = assemble(passes, Tables(plain, {"twin": second}, best_ids(plain)), FACTS, [""] * SIZE)
    standard = Standard(FACTS, Precision("bfloat16"), sampler=SamplerInfo())
    seen = ScoredAnswer(made, scores, STEPS, False, standard).sampled.seen
    named = np.where(seen.ids >= 0, np.take_along_axis(np.array(truths), seen.ids, 1), 0)
    named[:, -1] = (1 - named.sum(axis=1)).clip(0).round(12)
    return seen, named


@seeded
@given(st.integers(0, 2**32), samplings, st.sampled_from([0, 0.15]), st.sampled_from([10, 10, 0]))
def test_no_token_of_a_correct_sampler_is_forbidden(seed, sampling, noise, top_k):
    seen, truth = exchange(seed, sampling, noise, top_k)
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        is_allowed = distribution_of(seen, sampling, SamplerInfo(), WIDE).is_allowed
        assert is_chosen_allowed(seen, sampling, SamplerInfo()).all()
    assert not truth[~is_allowed].any()


@seeded
@given(
    st.integers(0, 2**32), samplings.filter(lambda each: each.is_random), st.sampled_from([0, 0.15])
)
def test_no_bet_gains_on_a_correct_sampler(seed, sampling, noise):
    seen, truth = exchange(seed, sampling, noise)
    distribution = distribution_of(seen, sampling, SamplerInfo(), NARROW)
    means = (np.exp(bets.payoffs(seen, distribution)[0]) * truth).sum(axis=2)
    assert np.log(means).sum(axis=1).max() < 1e-4
    assert np.isfinite(bets.draws_of(seen, distribution, SamplerInfo()).winnings).all()


def test_a_tie_at_a_cut_may_fall_either_way_and_the_next_token_may_not():
    seen, _ = exchange(0, Sampling(), 0)
    logprobs = seen.logprobs.copy()
    logprobs[:, :4] = logprobs[:, :1] + [0.3, 0.2, 0.2, 0.1]
    distribution = distribution_of(
        replace(seen, logprobs=logprobs), Sampling(top_k=2), SamplerInfo(), WIDE
    )
    assert distribution.is_allowed[0, :4].tolist() == [True, True, True, False]
    assert (distribution.low[0, :4] > 0).tolist() == [True, False, False, False]


def test_an_engines_order_decides_what_top_p_keeps():
    seen, _ = exchange(0, sampling := Sampling(0.3, top_p=0.8), 0)
    last = SamplerInfo(order=("top_k", "top_p", "min_p", "temperature"))
    kept = (
        distribution_of(seen, sampling, s, WIDE).is_allowed.sum() for s in (SamplerInfo(), last)
    )
    assert 2 * next(kept) < next(kept)
