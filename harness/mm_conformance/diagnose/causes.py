"""Decides whether a known mistake, such as swapped colours, accounts for a failure.

In a *trial*, the reference makes the mistake on purpose, and scores the target's answer again.
"""

import math
from collections.abc import Sequence

from mm_conformance.diagnose.failing import FailingRequest
from mm_conformance.judge.request import Judgement
from mm_conformance.protocol.engine import FEWEST_LOGPROBS
from mm_conformance.recording.entries import Trial
from mm_conformance.recording.scores import Scores

# These three are the shares of a failure's error that may be left after a change.
_PROMISING = 0.85
_EXPLAINED = 0.7
# If only this share is left, the error need not be near the floor, which can be low by chance.
_COLLAPSED = 0.2


def floor_ratio(steps: int) -> float:
    """Return the highest ratio of error to noise floor that is usual for a healthy engine.

    `steps` is the answer's length. This is stricter than the limit for passing.
    """
    return 1.2 + 1.2 / math.sqrt(max(steps, 1))


def is_promising(failing: FailingRequest, scores: Scores) -> bool:
    """Return whether a trial's scores fit well enough to be worth computing the trial's twin too.

    `scores` come from a reference that made a known mistake on purpose. Against them, a wrong
    prompt must match, or the answer's logprob error must fall by over 15%.
    """
    tried = failing.against(scores)
    return _mends_prompt(failing, tried) or tried.error < _PROMISING * failing.judgement.error


def fits(failing: FailingRequest, scores: Scores) -> bool:
    """Return whether the mistake with which the reference made `scores` explains the failure.

    The answer must pass against these scores, without the weaknesses `floor-at-bound` and
    `all-spikes`. Only a flaw that no scores could mend, such as a wrong text, may remain. Also,
    either its wrong prompt must now match, or its logprob error must have fallen: to 70% if it is
    now near the noise floor, and otherwise to 20%.
    """
    if not scores.fits(failing.judgement.answer):
        return False
    tried = failing.against(scores)
    if (
        any(flaw not in tried.contradictions for flaw in tried.flaws)
        or tried.broken_reference
        or {"floor-at-bound", "all-spikes"} & {*tried.weaknesses}
    ):
        return False
    if _mends_prompt(failing, tried):
        return True
    return tried.answer.top_k >= FEWEST_LOGPROBS and has_fallen(failing.judgement, tried)


def is_possible(failing: FailingRequest, scores: Scores) -> bool:
    """Return whether the mistake behind `scores` explains the failure, or at least a part of it.

    `scores` come from a reference that made a known mistake on purpose. It explains a part if less
    than 70% of the logprob error is left, as when only half of a cached prefix is wrongly reused.
    """
    error = failing.judgement.error
    return fits(failing, scores) or failing.against(scores).error < _EXPLAINED * error


def has_fallen(before: Judgement, after: Judgement) -> bool:
    """Return whether a change has clearly lowered the logprob error from `before` to `after`.

    At most 70% of the error may be left if the error is now near the noise floor, and otherwise at
    most 20%.
    """
    left = _EXPLAINED if after.ratio <= floor_ratio(len(after.steps)) else _COLLAPSED
    return not after.error > left * before.error


def has_lost_its_routing(before: Judgement, after: Judgement) -> bool:
    """Return whether the answer `before` was judged on its own routing, and `after` was not.

    Without the routing, the limits are wider and a router's own faults are not seen. So `after` may
    pass although nothing was cured.
    """
    was, is_still = (j.scores.routers and j.scores.routers.is_replayed for j in (before, after))
    return bool(was and not is_still)


def sole_cause(failing: FailingRequest, trials: Sequence[Trial]) -> Trial | None:
    """Return the best trial of the one known mistake that explains the failure.

    Return None if no mistake fits, or if several do, since the real cause could then be any of
    them.
    """
    fitting = [trial for trial in trials if fits(failing, trial.scores)]
    if len({trial.cause for trial in fitting}) != 1:
        return None
    return min(fitting, key=lambda trial: failing.against(trial.scores).error)


def _mends_prompt(failing: FailingRequest, tried: Judgement) -> bool:
    return failing.judgement.has("prompt") and not tried.has("prompt")
