"""The checks that hold a request's numbers to a multiple of the noise floor."""

from collections.abc import Iterator
from dataclasses import replace

from mm_conformance.judge import noise
from mm_conformance.judge.baseline import Baseline
from mm_conformance.judge.checks.check import Found
from mm_conformance.judge.checks.observed import ScoredAnswer
from mm_conformance.judge.flips import SHORT_ANSWER, allowing_for
from mm_conformance.judge.routing import routing_flaws
from mm_conformance.results.checks import Flaw, Weakness


def stop(seen: ScoredAnswer) -> Iterator[Found]:
    return _stop_flaws(seen, seen.baselines[0])


def logprobs(seen: ScoredAnswer) -> Iterator[Found]:
    plain = seen.baselines[0]
    return noise.logprob_flaws(plain.steps, plain.bound, seen.standard.policy.tolerance)


def choice(seen: ScoredAnswer) -> Iterator[Found]:
    plain = seen.baselines[0]
    return noise.choice_flaws(plain.steps, plain.bound, seen.standard.policy.tolerance)


def routing(seen: ScoredAnswer) -> Iterator[Found]:
    return _routing_flaws(seen, seen.baselines[0])


def own_weights(seen: ScoredAnswer) -> Iterator[Found]:
    """Check the stop, logprobs, choices and routing against the reference on the target's weights.

    These are the dequantised weights that a target with declared quantisation has handed over.
    """
    own = seen.baselines[-1]
    for flaw in (
        *_stop_flaws(seen, own),
        *noise.noise_flaws(own.steps, own.bound, seen.standard.policy.tolerance),
        *_routing_flaws(seen, own),
    ):
        yield replace(flaw, text=f"against its own weights, {flaw.text}")


def floor(seen: ScoredAnswer) -> Iterator[Found]:
    """Yield a weakness for each way in which the noise floor is too high to show a small fault.

    It is `coarse-floor` at a precision of about 4 bits. That counts neither weights that the target
    has handed over, nor activations if all layers were compared. It is `floor-at-bound` if the twin
    is further from the reference than is plausible at its precision.
    """
    precision, layers = seen.baselines[-1].precision, seen.scores.layers
    is_compared = layers is not None and not layers.gap
    if precision.has_coarse_weights or (precision.has_coarse_activations and not is_compared):
        yield Weakness("coarse-floor")
    if any(noise.is_at_bound(each.steps, each.bound) for each in seen.baselines):
        yield Weakness("floor-at-bound")


def spikes(seen: ScoredAnswer) -> Iterator[Found]:
    """Yield the weakness `all-spikes` for a short answer that passes only thanks to router flips.

    That is so if the errors of half or more of its steps must be put down to rounding that sent a
    token to another expert.
    """
    tightest, tolerance = seen.baselines[-1], seen.standard.policy.tolerance
    if len(seen.answer.tokens) > SHORT_ANSWER or not tightest.routers:
        return
    strict = allowing_for(tightest.flips, tightest.measured, tightest.bound, is_strict=True)
    passes, passes_strictly = (
        not any(noise.noise_flaws(steps, tightest.bound, tolerance))
        for steps in (tightest.steps, strict)
    )
    if passes and not passes_strictly:
        yield Weakness("all-spikes")


def _stop_flaws(seen: ScoredAnswer, baseline: Baseline) -> Iterator[Flaw]:
    if seen.stopped_unseen:
        yield from noise.stop_flaws(
            baseline.reference,
            baseline.twin,
            baseline.flips.at_the_end,
            baseline.steps,
            baseline.bound,
            seen.standard.policy.tolerance,
        )


def _routing_flaws(seen: ScoredAnswer, baseline: Baseline) -> Iterator[Flaw]:
    facts, tolerance = seen.standard.facts, seen.standard.policy.tolerance
    return routing_flaws(baseline.routers, seen.scores.prompt_ids, facts, tolerance)
