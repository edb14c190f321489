"""Cuts down the passes on blank media to the few tokens that usually answer their question.

The question is whether a case would fail if the target ignored its media. That is so as soon as one
step of one answer would fail, and the first steps of the first answer usually show it. Only if they
do not is every answer scored whole on blank media.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mm_conformance.cases.model import Case
from mm_conformance.judge import noise
from mm_conformance.protocol.engine import FEWEST_LOGPROBS
from mm_conformance.recording.scores import Scores
from mm_conformance.run.score.plan import Pairing, Passes
from mm_conformance.settings.policy import MOST_TOLERANCE

_OPENING = 16
"""The number of an answer's first tokens that are scored on blank media at first."""

Planned = Sequence[tuple[int, Passes]]
"""The passes for one attempt at a case, each with the index of its request."""


def with_one_blank_opening(planned: Planned, pairing: Pairing) -> Planned | None:
    """Return the plan with blank media left only for the opening of its first answer with media.

    Return None if that would save little, or if `fails_on_blank` could not tell from it.
    """
    tried = [(index, passes) for index, passes in planned if "blank" in passes.others]
    if not tried or not _is_judged_plainly(tried[0][1], pairing):
        return None
    first, tokens = tried[0][0], tried[0][1].reference.tokens
    opening = tokens[:_OPENING] if len(tokens) > 2 * _OPENING else tokens
    if opening == tokens and tried[-1][0] == first:
        return None

    def cut(index: int, passes: Passes) -> Passes:
        others = dict(passes.others)
        if (blank := others.pop("blank", None)) and index == first:
            others["blank"] = replace(blank, tokens=opening)
        return replace(passes, others=others)

    return [(index, cut(index, passes)) for index, passes in planned]


def fails_on_blank(case: Case, passes: Passes, scores: Scores, end_ids: Sequence[int]) -> bool:
    """Return whether the steps that were scored on blank media would fail by themselves.

    They must do so at the highest tolerance that the case can get, with no bound on the noise
    floor, and with no error at all at the other steps. So the judge agrees under any policy,
    whatever those steps would show.
    """
    assert scores.blank is not None
    twin = None if scores.twin is None else scores.twin + scores.blank - scores.reference
    steps = noise.measure(passes.answer, end_ids, scores.ids, scores.blank, twin)
    is_scored = np.arange(len(steps)) <= len(passes.others["blank"].tokens)
    error, uncentred = (np.where(is_scored, each, 0) for each in (steps.error, steps.uncentred))
    steps = replace(steps, error=error, uncentred=uncentred)
    return any(noise.logprob_flaws(steps, math.inf, MOST_TOLERANCE * (case.tolerance or 1)))


def _is_judged_plainly(passes: Passes, pairing: Pairing) -> bool:
    """Return whether the answer's logprobs, as they are, meet the reference's and the twin's.

    Experts, a target's own weights, 4-bit activations, sampling and a grammar each change that.
    """
    answer = passes.answer
    if pairing.reference.facts.experts or "own" in passes.others:
        return False
    is_plain = not answer.sampling and not answer.is_constrained
    has_logprobs = answer.top_k >= FEWEST_LOGPROBS
    return is_plain and has_logprobs and not pairing.precision.has_coarse_activations
