"""Picks out an answer's *separate* flaws, which no mistake in computing its logprobs accounts for.

A wrong text is one, and so is any flaw of the sampler. Such a flaw shows a fault of its own, so it
must neither hide behind a known failure of the model, nor keep that failure from being explained.
"""

import numpy as np

from mm_conformance.judge.request import Judgement
from mm_conformance.results.checks import Flaw


def separate_flaws(judgement: Judgement) -> list[Flaw]:
    """Return the answer's separate flaws, with those of the sampler last."""
    own = (
        flaw
        for flaw in judgement.flaws
        if is_contradiction(flaw, judgement) or _is_unexplained_stop(flaw, judgement)
    )
    return [*own, *judgement.sampler_flaws]


def is_contradiction(flaw: Flaw, judgement: Judgement) -> bool:
    """Return whether the flaw sets the answer against itself or its request, whatever the model.

    Logprobs that are not finite account for any mistake in the choice of tokens.
    """
    if flaw.kind in ("token", "top-k"):
        return not judgement.has("not-finite")
    return flaw.kind == "spelling" or (flaw.kind == "stop" and not flaw.figure)


def _is_unexplained_stop(flaw: Flaw, judgement: Judgement) -> bool:
    """Return whether the answer stops at a step where even its own errors could not make it stop.

    An engine that hides its end token stops wherever its logprobs say so, right or wrong. So if
    they are wrong, the limit on the stop grows from the noise floor to the worst step's error.
    """
    if flaw.kind != "stop" or not flaw.figure or judgement.has("not-finite"):
        return False
    if not judgement.has("error", "step", "choice"):
        return True
    worst = np.max(judgement.steps.error, initial=0.0) / judgement.floor
    return bool(flaw.figure.ratio > flaw.figure.limit * worst)
