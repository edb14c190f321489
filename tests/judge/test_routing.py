"""What an engine tells of its routing, and what the judge makes of it."""

from dataclasses import replace

import numpy as np
import pytest

from mm_conformance.diagnose.settings import is_cured
from mm_conformance.diagnose.stages import is_relieved
from mm_conformance.judge.request import judge_request
from mm_conformance.judge.routing import count_flaws, routing_flaws
from mm_conformance.judge.subject import Standard
from mm_conformance.protocol.codec import from_data, json_leaf, to_data
from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.precision import parse_precision
from mm_conformance.protocol.routing import Experts, replayable
from mm_conformance.recording.scores import Routers
from tests.judge.making import FACTS, PROMPT, exchange

EXPERTS = Experts(layers=(1, 2), count=300, active=2)
MIXTURE = replace(FACTS, experts=EXPERTS)
TOKENS = len(PROMPT) + 24
ROUTING = np.tile([[299, 3], [7, 0]], (TOKENS, 1, 1))


def column(value):
    return np.full((TOKENS, 2, 1), value)


@pytest.mark.parametrize(
    "routing",
    [
        ROUTING[:-1],
        np.concatenate([ROUTING[:-1], -np.ones_like(ROUTING[:1])]),
        ROUTING[..., ::-1],
        np.concatenate([np.zeros_like(ROUTING[:, :1]), ROUTING], axis=1),
        np.concatenate([ROUTING, column(300)], axis=2),
        np.concatenate([column(-1), ROUTING], axis=2),
    ],
    ids=[
        "no last token",
        "a blank last token",
        "any order",
        "dense layers too",
        "a fused shared expert",
        "padded",
    ],
)
def test_routing_is_read_as_engines_give_it(routing):
    answer = exchange().answering(routing=routing).answer
    stored = from_data(Answer, to_data(answer, json_leaf))
    assert (replayable(stored.routing, EXPERTS, TOKENS)[:-1] == ROUTING[0]).all()
    assert not list(count_flaws(stored, MIXTURE))


@pytest.mark.parametrize(
    "routing",
    [ROUTING[5:], ROUTING[:, :1], 0 * ROUTING, ROUTING[..., [0, 0]], ROUTING[:0]],
    ids=["a part", "too few layers", "never filled", "an expert twice", "empty"],
)
def test_what_is_no_routing_of_this_model_is_not_replayed_and_is_no_flaw(routing):
    assert replayable(routing, EXPERTS, TOKENS) is None
    assert not list(count_flaws(exchange().answering(routing=routing).answer, MIXTURE))


def test_tokens_that_were_not_recorded_are_not_taken_for_the_first_expert():
    routing, one_active = ROUTING[..., :1].copy(), replace(EXPERTS, active=1)
    assert replayable(routing, one_active, TOKENS) is not None
    routing[:4] = 0
    assert replayable(routing, one_active, TOKENS) is None


def test_one_expert_too_few_names_its_layer():
    routing = ROUTING.copy()
    routing[:, 1, 1] = -1
    (flaw,) = count_flaws(exchange().answering(routing=routing).answer, MIXTURE)
    assert (flaw.layer, flaw.text) == (2, "in layer 2 the target takes 1 experts, and the model 2")


@pytest.mark.parametrize(("lead", "places"), [(0.03, []), (0.5, [(2, 6)])])
def test_an_expert_may_lie_below_the_cut_by_the_routers_noise_and_no_more(lead, places):
    leads = np.full((TOKENS, 2), -0.3)
    leads[10, 1] = lead
    noise = np.random.default_rng(0).normal(0, 0.01, leads.shape)
    flaws = routing_flaws(Routers(True, leads, noise), PROMPT, MIXTURE, 1)
    assert [(flaw.layer, flaw.step) for flaw in flaws] == places


def test_an_answer_that_has_lost_its_routing_is_not_taken_for_a_cure():
    def judged(fault, is_replayed):
        leads = np.full((TOKENS, 2), -9.0)
        made = exchange(fault=fault).scoring(routers=Routers(is_replayed, leads, 0 * leads))
        standard = Standard(MIXTURE, parse_precision("bfloat16", ()))
        return judge_request(made.answer, [made.scores], made.max_tokens, False, standard)

    wrong = judged(lambda logits: np.multiply(logits, 1.5, out=logits), True)
    for is_better in (is_cured, is_relieved):
        assert is_better(wrong, judged(None, True))
        assert not is_better(wrong, judged(None, False))
