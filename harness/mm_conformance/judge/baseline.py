"""The reference and its twin, as the baseline against which an answer's steps are measured."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from mm_conformance.judge import noise
from mm_conformance.judge.flips import Flips, allowing_for, flips_of
from mm_conformance.judge.subject import Standard
from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.precision import Precision
from mm_conformance.recording.scores import Routers, Scores


@dataclass(frozen=True)
class Baseline:
    """The logprobs of the reference and its twin for one answer, and the answer's errors.

    The twin is the reference at the target's precision. Both have run either on the model's
    weights, or on dequantised weights that the target handed over.
    """

    reference: noise.Vector
    twin: noise.Vector | None
    routers: Routers | None
    precision: Precision
    """The precision that the twin imitates."""
    bound: float
    """The highest noise floor that is plausible at the twin's precision."""
    flips: Flips
    """How far this answer can move if rounding flips the routers of a mixture of experts."""
    measured: noise.Steps
    """The error and the floor of each step, with no allowance for flipped routers."""

    @functools.cached_property
    def steps(self) -> noise.Steps:
        """The error and the noise floor of each step, after allowing for flipped routers."""
        return allowing_for(self.flips, self.measured, self.bound)


def baselines_of(
    answer: Answer, scores: Scores, standard: Standard, banned: Sequence[int] = ()
) -> list[Baseline]:
    """Measure an answer's errors and noise floors against the reference, on each set of weights.

    The first baseline is on the model's weights. A second, tighter one follows if the target handed
    over its dequantised weights, and stands alone if those have 3 bits or fewer. `banned` are the
    ids that the target was not free to choose.
    """

    def baseline(
        reference: noise.Vector,
        twin: noise.Vector | None,
        routers: Routers | None,
        precision: Precision,
    ) -> Baseline:
        bound = noise.floor_bound(precision, second_input=scores.second_input)
        ends = standard.facts.end_ids
        measured = noise.measure(answer, ends, scores.ids, reference, twin, banned)
        flips = flips_of(answer, reference, routers)
        return Baseline(reference, twin, routers, precision, bound, flips, measured)

    plain = baseline(scores.reference, scores.twin, scores.routers, standard.precision)
    if scores.own is None:
        return [plain]
    unquantised = standard.precision.without_quantised_weights()
    own = baseline(scores.own, scores.own_twin, scores.own_routers, unquantised)
    # With so few bits, two correct roundings give two different models. The check of the weights
    # themselves takes this baseline's place.
    is_replaced = standard.has_checked_weights and standard.precision.has_very_coarse_weights
    return [own] if is_replaced else [plain, own]
