"""Undoes what the grammar of a `response_format` has done to an answer's logprobs.

vLLM masks the tokens that a grammar forbids before it computes even its raw logprobs. Those tokens
are then listed as impossible, and the logprobs of all others rise by the same amount. So only the
differences between the allowed tokens tell anything about the model.
"""

from dataclasses import replace

import numpy as np

from mm_conformance.judge.sampling.candidates import Table
from mm_conformance.protocol.engine import FEWEST_LOGPROBS, Answer
from mm_conformance.recording.scores import TOP, Scores

# JSON has no infinity, so vLLM's server writes this for an impossible token.
_IMPOSSIBLE = -9999.0


def is_mostly_masked(answer: Answer) -> bool:
    """Return whether a grammar has left too few logprobs to measure most of the answer's steps."""
    if not answer.is_constrained or not answer.top_k:
        return False
    return bool(np.median((answer.top_logprobs > _IMPOSSIBLE).sum(axis=1)) < FEWEST_LOGPROBS)


def rough_surprise(answer: Answer) -> Table:
    """Estimate, for each step of a constrained answer, how surprising its tokens so far are.

    That is minus the logarithm of their chance. A best token counts as certain.
    """
    if not answer.sampling or not answer.top_k:
        return np.zeros(0)
    logprobs = np.nan_to_num(answer.top_logprobs).clip(_IMPOSSIBLE, 0)
    is_chosen = answer.top_ids == np.array(answer.tokens, object)[:, None]
    own = np.where(is_chosen, logprobs, logprobs.min(axis=1, keepdims=True)).max(axis=1)
    below = (logprobs.max(axis=1) - own) / answer.sampling.temperature
    return np.asarray(np.where(below > 0, np.logaddexp(0, below), 0).cumsum())


def stand_ins(answer: Answer, scores: Scores) -> Table:
    """Return the logprobs of the answer's top ids that a healthy target would roughly have.

    They are the twin's, so a masked token adds the usual noise to the error, and neither hides a
    fault nor looks like one.
    """
    has_own = scores.own is not None
    reference, twin = (scores.own, scores.own_twin) if has_own else (scores.reference, scores.twin)
    table = reference if twin is None or not np.isfinite(twin).all() else twin
    return np.asarray(table)[: len(answer.tokens), TOP]


def before_the_mask(answer: Answer, expected: Table) -> Answer:
    """Return the answer with the logprobs that it would have listed without its grammar.

    `expected` has a logprob for each of the answer's top ids, and stands in for the masked ones. An
    answer without a `response_format` is returned as it is.
    """
    if not answer.is_constrained or not answer.top_k or not np.isfinite(expected).all():
        return answer
    is_masked = answer.top_logprobs <= _IMPOSSIBLE
    # No grammar forbids every token, so such a step is left to fail.
    is_masked &= ~is_masked.all(axis=1, keepdims=True)
    is_usable = ~is_masked & np.isfinite(answer.top_logprobs)
    excess = np.where(is_usable, answer.top_logprobs - expected, 0).sum(axis=1, keepdims=True)
    rise = (excess / is_usable.sum(axis=1, keepdims=True).clip(1)).clip(0)
    return replace(answer, top_logprobs=np.where(is_masked, expected, answer.top_logprobs - rise))
