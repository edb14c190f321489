"""Picks out an answer's *separate* flaws, which no mistake in computing its logprobs accounts for.

A wrong text is one, and so is any flaw of the sampler. Such a flaw shows a fault of its own, so it
must neither hide behind a known failure of the model, nor keep that failure from being explained.
"""

import numpy as np

from mm_conformance.judge.noise import SWAPPED_BY_ERROR
from mm_conformance.judge.request import Judgement
from mm_conformance.judge.subject import Standard
from mm_conformance.results.checks import Flaw


def separate_flaws(judgement: Judgement, standard: Standard) -> list[Flaw]:
    """Return the answer's separate flaws, with those of the sampler last."""
    stops = (flaw for flaw in judgement.flaws if _is_unexplained_stop(flaw, judgement, standard))
    return [*judgement.contradictions, *stops, *judgement.sampler_flaws]


def _is_unexplained_stop(flaw: Flaw, judgement: Judgement, standard: Standard) -> bool:
    """Return whether the answer stops without an end token, and its errors cannot be the reason.

    An engine that hides its end token stops wherever its logprobs say so, right or wrong. Its stop
    is explained if the worst step's error is large enough to have put the end token first.
    """
    if flaw.kind != "stop" or not flaw.figure:
        return False
    if not standard.hides_end:
        return True
    worst = np.max(judgement.errors, initial=0.0) / judgement.floor
    return bool(flaw.figure.ratio > SWAPPED_BY_ERROR * worst)
