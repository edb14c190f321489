"""Writes into a failing case's result what the trials of known mistakes have shown."""

from collections.abc import Sequence
from dataclasses import replace

from mm_conformance.diagnose.causes import fits, is_possible, sole_cause
from mm_conformance.diagnose.failing import FailingRequest
from mm_conformance.diagnose.hypotheses import HYPOTHESES
from mm_conformance.recording.entries import Trial
from mm_conformance.results.case import CaseResult

_MISTAKES = "Tried known mistakes in the reference"


def with_cause(result: CaseResult, failing: FailingRequest, trials: Sequence[Trial]) -> CaseResult:
    """Return the result with the one known mistake that fits, or else with those ruled out."""
    trial = sole_cause(failing, trials)
    if trial and trial.cause in HYPOTHESES:
        after = failing.against(trial.scores)
        how = f" ({trial.variant})" if trial.variant else ""
        evidence = (
            f"when the reference makes that mistake{how}, the error falls to "
            f"{after.ratio:.1f} times the noise floor"
        )
        stage = HYPOTHESES[trial.cause].stage
        module = result.module if stage == "language-model" else None
        result = replace(result, stage=stage, cause=trial.cause, evidence=evidence, module=module)
        return having_tried(result, f"{_MISTAKES}: {trial.cause} fits.")
    possible = {trial.cause for trial in trials if is_possible(failing, trial.scores)}
    for cause in sorted(possible, reverse=True):
        result = having_tried(result, f"{_MISTAKES}: {_how_well(cause, failing, trials)}.")
    if not (ruled_out := tuple(sorted({t.cause for t in trials} - possible))):
        return result
    return having_tried(
        replace(result, ruled_out=ruled_out), f"{_MISTAKES}: ruled out {', '.join(ruled_out)}."
    )


def _how_well(cause: str, failing: FailingRequest, trials: Sequence[Trial]) -> str:
    """Say how much of the failure a cause explains, if it is neither named nor ruled out."""
    own = [trial for trial in trials if trial.cause == cause]
    if any(fits(failing, trial.scores) for trial in own):
        return f"{cause} fits, but so does another"
    best = min(own, key=lambda trial: failing.against(trial.scores).error)
    gone = 1 - failing.against(best.scores).error / failing.judgement.error
    how = f" ({best.variant})" if best.variant else ""
    return f"{cause}{how} removes {min(gone, 0.99):.0%} of the error, but not all of it"


def fits_by_chance(result: CaseResult, results: Sequence[CaseResult]) -> bool:
    """Return whether the result's cause lies in the model, and more cases rule it out than have it.

    Such a mistake is made on every request. The search for a wrong constant tries many values, so
    one of them can fit a short answer by chance. Only the same target's cases count.
    """
    if not result.cause or not HYPOTHESES[result.cause].is_in_model:
        return False
    own = [each for each in results if each.target == result.target]
    against = sum(result.cause in each.ruled_out for each in own)
    return against > sum(each.cause == result.cause for each in own)


def having_tried(result: CaseResult, step: str) -> CaseResult:
    """Return the result with this sentence at the head of the steps that the diagnosis took."""
    tried = step, *result.inquiry.tried
    return replace(result, inquiry=replace(result.inquiry, tried=tried))
