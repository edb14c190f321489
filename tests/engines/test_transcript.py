"""What a transcript lists when the engine chooses its own tokens."""

import numpy as np
import pytest

from mm_conformance.engines import Message, Query
from mm_conformance.protocol.greedy import Transcript


@pytest.mark.parametrize(("token", "listed"), [(0, 0), (1, 1), (2, 0), (9, 0)])
def test_the_one_listed_token_is_the_engines_choice_only_if_that_ties_for_best(token, listed):
    transcript = Transcript(Query((Message("user", ("Hello.",)),), 1), [0], (), top_k=1)
    transcript.add(np.array([2.0, 2.0, 1.0]), token)
    assert transcript.answer().top_ids.tolist() == [[listed]]
