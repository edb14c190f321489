"""A black box with experts: the search for its flips, and what the judge allows for the rest."""

from dataclasses import replace

import numpy as np
import pytest

from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import Job, Scored
from mm_conformance.recording.scores import BEST, TOP, Routers
from mm_conformance.recording.scores import END as END_COLUMN
from mm_conformance.run.score.flips import routed
from mm_conformance.run.score.plan import Passes
from tests.judge.making import END, PROMPT, ROUNDING, exchange

STEPS, LAYERS = 24, 3
TOKENS = len(PROMPT) + STEPS
ONE_FLIP = 10 * ROUNDING


def spiky(spikes, ties, size=ONE_FLIP, steps=STEPS):
    """Both are lists of steps."""
    random = np.random.default_rng(1)

    def fault(logits):
        logits[spikes] += random.normal(0, size, logits[spikes].shape)

    made, leads = exchange(steps=steps, fault=fault), np.full((len(PROMPT) + steps, LAYERS), -1.0)
    rows = np.array(ties, int)
    leads[len(PROMPT) - 1 + rows, 1] = -0.001
    flipped = made.scores.reference.copy()
    flipped[rows] += random.normal(0, ONE_FLIP, flipped[rows].shape)
    tables = np.float16([leads, random.normal(0, 0.01, leads.shape)])
    return made.scoring(routers=Routers(False, *tables, flipped))


def test_a_spike_passes_only_where_a_router_is_nearly_tied(judge):
    assert judge(spiky([7], ties=[7, 12])).verdict == "pass"
    assert judge(spiky([7], ties=[6, 8])).verdict == "fail"
    assert judge(spiky([7], ties=[7, 12]).scoring(routers=None)).verdict == "fail"


def test_a_near_tie_excuses_no_more_than_a_flip_can_do(judge):
    assert judge(spiky([7], ties=[7, 12], size=8 * ONE_FLIP)).verdict == "fail"


def test_the_allowance_for_flips_is_no_evidence_that_the_numbers_agree(judge):
    made = spiky([7], ties=[7, 12])
    table, ids = made.scores.reference.copy(), made.scores.ids.copy()
    table[3, BEST.start], ids[3, BEST.start] = 5, END
    (case,) = judge(made.scoring(reference=table, ids=ids)).cases
    assert (case.flaw.kind, case.stage) == ("choice", None)


def test_near_ties_excuse_only_a_few_steps(judge):
    steps = list(range(10))
    assert judge(spiky(steps, ties=steps)).verdict == "fail"


def test_an_answer_that_is_all_spikes_is_not_judged(judge):
    results = judge(spiky([0, 1], ties=[0, 1], size=2 * ONE_FLIP, steps=2))
    assert (results.verdict, results.cases[0].weaknesses) == ("error", ("all-spikes",))
    for made in (spiky([], ties=[0, 1], steps=2), spiky([1], ties=[0, 1], steps=4)):
        assert judge(made).cases[0].status == "pass"


@pytest.mark.parametrize(("others", "verdict"), [(3, "error"), (4, "pass")])
def test_a_few_such_answers_among_many_are_only_noted(judge, others, verdict):
    spiked = spiky([0], ties=[0], size=2 * ONE_FLIP, steps=1)
    results = judge(spiked, *[spiky([], ties=[0], steps=1)] * others)
    assert results.verdict == verdict
    assert any("prove little" in note for note in results.notes)


@pytest.mark.parametrize(("gap", "verdict"), [(1.5 * ONE_FLIP, "pass"), (3 * ONE_FLIP, "fail")])
def test_a_flip_excuses_an_early_end_only_as_far_as_it_reaches(judge, gap, verdict):
    made = spiky([], ties=[7, STEPS])
    tables = [made.scores.reference, made.scores.twin]
    for table in tables:
        table[-1, END_COLUMN] = table[-1].max() - gap
    assert judge(replace(made.answering(stop="stop"), max_tokens=48)).verdict == verdict


class Mixture:
    """Each flip adds a direction of its own to the logprobs of every step."""

    def __init__(self, ties):
        self.made, self.random = exchange(), np.random.default_rng(2)
        self.leads = np.full((TOKENS, LAYERS), -1.0)
        self.leads.flat[:ties] = -0.002
        self.effects = self.random.normal(
            0, ONE_FLIP, (TOKENS, LAYERS, *self.made.scores.ids.shape)
        )
        self.jobs = []

    def score(self, job):
        self.jobs.append(job)
        scores, is_twin = self.made.scores, job.precision != Precision()
        flips = np.abs(self.leads) < (0 if job.flips is None else job.flips)
        logprobs = (scores.twin if is_twin else scores.reference) + self.effects[flips].sum(0)
        leads = np.where(flips, -self.leads, self.leads) + 0.001 * is_twin
        return Scored(PROMPT, scores.ids[:, TOP], logprobs[:, TOP], "", leads, flips[..., None])

    def flips_found(self, effect):
        answer = self.made.answer
        answer = replace(answer, top_logprobs=answer.top_logprobs + effect[:-1, TOP])
        job = Job(Query(()), answer.tokens)
        twin = replace(job, precision=Precision("bfloat16"))
        passes = Passes(answer, job, self.made.scores.ids[:, TOP])
        asking = routed(passes, job, twin, self.score(job), self.score(twin))
        with pytest.raises(StopIteration) as end:
            jobs = next(asking)
            while True:
                jobs = asking.send([self.score(each) for each in jobs])
        return np.flatnonzero(end.value.value.routing).tolist()


def test_the_reference_finds_the_flips_that_the_target_made():
    model = Mixture(ties=20)
    assert model.flips_found(model.effects[1, 1] + model.effects[6, 0]) == [4, 18]


class Tipping(Mixture):
    """Two flips do nothing themselves, and together tip a router that then moves one step."""

    def __init__(self):
        super().__init__(ties=8)
        self.spike = np.zeros_like(self.effects[0, 0])
        self.spike[3] = 3 * self.effects[0, 0, 3]

    def score(self, job):
        scored, row = super().score(job), TOKENS - len(self.spike) + 3
        flips = scored.routing[..., 0]
        pushes = int(flips[0, 1]) + int(flips[2, 0])
        scored.leads[row, 2] = -1 + 0.5001 * pushes
        logprobs = scored.logprobs - self.effects[0, 1, :, TOP] * flips[0, 1]
        logprobs -= self.effects[2, 0, :, TOP] * flips[2, 0]
        return replace(scored, logprobs=logprobs + self.spike[:, TOP] * (pushes == 2))


def test_the_reference_finds_flips_that_only_together_explain_a_spike():
    model = Tipping()
    assert model.flips_found(model.spike) == [1, 6]


def test_a_fault_of_the_size_of_a_flip_is_taken_for_none():
    model = Mixture(ties=20)
    assert model.flips_found(model.effects[-2, 0]) == []


def test_an_answer_at_its_floor_costs_no_search():
    model = Mixture(ties=20)
    assert model.flips_found(0 * model.effects[0, 0]) == []
    assert len(model.jobs) == 4
