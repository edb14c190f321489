"""Whether a known mistake accounts for a failure."""

import math
from collections.abc import Sequence

from mm_conformance.diagnose.failing import Failing
from mm_conformance.judge.request import Judgement
from mm_conformance.protocol.engine import FEWEST_LOGPROBS
from mm_conformance.recording.entries import Trial
from mm_conformance.recording.scores import Scores

_PROMISING = 0.85
_EXPLAINED = 0.7
# After such a fall, passing is enough: one draw of the floor can be low.
_COLLAPSED = 0.2


def floor_ratio(steps: int) -> float:
    """Stricter than passing: the ratio must be an ordinary one for a healthy engine."""
    return 1.2 + 1.2 / math.sqrt(max(steps, 1))


def is_promising(failing: Failing, scores: Scores) -> bool:
    """Worth a twin of its own."""
    tried = failing.against(scores)
    return _mends_prompt(failing, tried) or tried.error < _PROMISING * failing.judgement.error


def fits(failing: Failing, scores: Scores) -> bool:
    if not scores.fits(failing.judgement.answer):
        return False
    tried = failing.against(scores)
    if (
        tried.flaws
        or tried.broken_reference
        or {"floor-at-bound", "all-spikes"} & {*tried.weaknesses}
    ):
        return False
    if _mends_prompt(failing, tried):
        return True
    return tried.answer.top_k >= FEWEST_LOGPROBS and has_fallen(failing.judgement, tried)


def is_possible(failing: Failing, scores: Scores) -> bool:
    """It fits, or may be a part of the fault, as where half of a cached prefix is reused."""
    error = failing.judgement.error
    return fits(failing, scores) or failing.against(scores).error < _EXPLAINED * error


def has_fallen(before: Judgement, after: Judgement) -> bool:
    """Whether a change has brought the error down to the floor, and not just lowered it."""
    left = _EXPLAINED if after.ratio <= floor_ratio(len(after.steps)) else _COLLAPSED
    return not after.error > left * before.error


def sole_cause(failing: Failing, trials: Sequence[Trial]) -> Trial | None:
    """The best trial of the only cause that fits. With two, either could be wrong."""
    fitting = [trial for trial in trials if fits(failing, trial.scores)]
    if len({trial.cause for trial in fitting}) != 1:
        return None
    return min(fitting, key=lambda trial: failing.against(trial.scores).error)


def _mends_prompt(failing: Failing, tried: Judgement) -> bool:
    return failing.judgement.has("prompt") and not tried.has("prompt")
