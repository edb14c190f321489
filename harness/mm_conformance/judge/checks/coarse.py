"""The checks that see a fault which the rounding to 4 bits hides in the logprobs."""

from collections.abc import Iterator, Sequence

from mm_conformance.judge.checks.check import Found
from mm_conformance.judge.checks.observed import ScoredAnswer, TargetRun
from mm_conformance.protocol.deviations import Deviation
from mm_conformance.results.checks import Flaw, Problem, Weakness

_ONLY: dict[str | None, str] = {"decode": ", in decode steps only", "batch": ", in a batch only"}


def layers(seen: ScoredAnswer) -> Iterator[Found]:
    """Yield a flaw for the first tensor of the target's layers that rounding does not explain."""
    assert seen.scores.layers is not None
    tolerance = seen.standard.policy.tolerance
    if found := first_over(seen.scores.layers.deviations, tolerance):
        text = f"layer by layer, {described(found, tolerance)}{_ONLY.get(found.stage, '')}"
        yield Flaw("layer", text, module=found.module, stage=found.stage)


def weights(run: TargetRun) -> Iterator[Found]:
    """Yield a failure for the first weight that is not the model's, as far as rounding explains."""
    assert run.subject.weights is not None
    tolerance = run.subject.policy.tolerance
    if found := first_over(run.subject.weights.deviations, tolerance):
        text = (
            f"the target's weights are not the model's: {described(found, tolerance)}. Look at "
            "how that layer's scales and zero points are made and applied. If the quantiser "
            "rotates, rescales or clips weights on purpose, give a dequantised copy of its "
            "result as --model."
        )
        yield Problem("fail", text, run.label, summary="the quantised weights are not the model's")
    elif not run.subject.weights.is_sharp:
        yield Weakness("coarse-floor")


def first_over(deviations: Sequence[Deviation], tolerance: float) -> Deviation | None:
    """Return the first deviation that exceeds its limit times `tolerance`, or None."""
    return next((each for each in deviations if not each.share <= tolerance), None)


def described(found: Deviation, tolerance: float) -> str:
    """Say in one sentence how far the tensor is off, and how far it may be."""
    limit, name = found.limit * tolerance, f"the {found.tensor} of `{found.module}`"
    if found.tensor == "logprobs":
        return f"the logprobs are off by {found.value:.2f}, where rounding explains {limit:.2f}"
    if found.kind == "error":
        return (
            f"{name} is off by {found.value:.0%} of its size, where rounding explains {limit:.0%}"
        )
    bound = f"no less than {1 - limit:.2f}" if found.value < 0 else f"no more than {1 + limit:.2f}"
    return f"{name} is {1 + found.value:.2f} times the reference's, where rounding gives {bound}"
