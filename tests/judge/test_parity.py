import math

import numpy as np
import pytest

from mm_conformance.judge.parity import sums_of, total
from mm_conformance.protocol.engine import Answer
from mm_conformance.recording.scores import Scores

REFERENCE = np.log([[0.5, 0.3, 0.1, 0.04, 0.03, 0.02, 0.01]] * 2)
TARGET = np.log([[0.6, 0.2, 0.1, 0.04, 0.03, 0.02, 0.01], [0.3, 0.5, 0.1, 0.04, 0.03, 0.02, 0.01]])


def sums(target, top_k=5, twin=None):
    top = np.argsort(-target, axis=1)[:, :top_k]
    tokens = target.argmax(axis=1)
    logprobs = np.take_along_axis(target, top, 1)
    answer = Answer(tuple(tokens.tolist()), "length", top_ids=top, top_logprobs=logprobs)
    ids = np.array([[token, 6, *range(5), *row] for token, row in zip(tokens, top, strict=True)])

    def table(full):
        rows = np.take_along_axis(full, ids, 1)
        return np.vstack([rows, rows[-1:]])

    ids_and_next = np.vstack([ids, ids[-1:]])
    twin = None if twin is None else table(twin)
    return sums_of(answer, Scores((0,), ids_and_next, table(REFERENCE), twin))


def test_they_are_the_textbook_figures_where_the_tails_agree():
    found = sums(TARGET)
    assert found.agreeing == (1, 2)
    assert found.difference == pytest.approx((math.log(0.6 / 0.5) + math.log(0.5 / 0.3), 0))
    assert found.kl == pytest.approx(((np.exp(REFERENCE) * (REFERENCE - TARGET)).sum(), 0))


def test_the_twin_is_measured_as_the_target_is():
    found = sums(TARGET, twin=TARGET)
    for target, twin in (found.agreeing, found.difference, found.kl):
        assert target == pytest.approx(twin)


def test_tokens_alone_count_only_towards_agreement():
    found = total([sums(TARGET), sums(TARGET, top_k=0)])
    assert (found.steps, found.measured_steps, found.agreeing[0]) == (4, 2, 2)
    assert found.kl == sums(TARGET).kl
