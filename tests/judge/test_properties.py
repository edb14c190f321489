import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mm_conformance.judge.request import judge_request
from mm_conformance.judge.subject import Standard
from mm_conformance.protocol.precision import Precision
from mm_conformance.settings.policy import Policy
from tests.judge.making import FACTS, exchange

seeded = settings(derandomize=True, deadline=None, max_examples=80, database=None)
seeds, lengths = st.integers(0, 2**32), st.integers(1, 200)
floors = st.floats(0.001, 0.15)


def judgement(made, tolerance=1.0):
    standard = Standard(FACTS, Precision("bfloat16"), Policy(tolerance=tolerance))
    return judge_request(made.answer, [made.scores], made.max_tokens, False, standard)


@seeded
@given(seeds, lengths, floors)
def test_a_target_as_noisy_as_its_twin_passes(seed, steps, floor):
    assert judgement(exchange(seed, steps, floor, floor)).flaws == ()


@seeded
@given(seeds, st.integers(8, 200), floors, st.floats(4, 100))
def test_a_target_several_times_as_noisy_fails(seed, steps, floor, ratio):
    assert judgement(exchange(seed, steps, ratio * floor, floor)).has("error")


@seeded
@given(seeds, lengths, st.floats(0.05, 0.3), st.floats(0.1, 2))
def test_a_larger_tolerance_adds_no_flaw(seed, steps, noise, tolerance):
    made = exchange(seed, steps, noise)
    kinds = [{flaw.kind for flaw in judgement(made, t).flaws} for t in (tolerance, 2 * tolerance)]
    assert kinds[1] <= kinds[0]


@seeded
@given(seeds, st.integers(4, 100), st.floats(min_value=0, max_value=1e6))
def test_no_twin_excuses_a_gross_error(seed, steps, twin):
    assert judgement(exchange(seed, steps, noise=4, twin=twin)).flaws


@seeded
@given(seeds, lengths, st.floats(0.01, 0.5))
def test_the_order_in_which_the_top_ids_are_listed_does_not_matter(seed, steps, noise):
    made = exchange(seed, steps, noise)
    order = np.random.default_rng(seed).permutation(10)
    columns = [*range(7), *(7 + order)]
    answer, scores = made.answer, made.scores
    shuffled = made.answering(
        top_ids=answer.top_ids[:, order], top_logprobs=answer.top_logprobs[:, order]
    ).scoring(**{n: getattr(scores, n)[:, columns] for n in ("ids", "reference", "twin", "blank")})
    assert judgement(shuffled).flaws == judgement(made).flaws


@seeded
@given(seeds, st.data(), st.floats().filter(lambda value: not abs(value) < 5))
def test_any_one_wild_logprob_fails(seed, data, wrong_by):
    made = exchange(seed)
    logprobs = made.answer.top_logprobs.copy()
    logprobs[data.draw(st.integers(0, 23)), data.draw(st.integers(0, 9))] += wrong_by
    assert judgement(made.answering(top_logprobs=logprobs)).flaws
