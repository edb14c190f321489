"""The noise check, which allows the target's error to be a small multiple of the noise floor.

The noise floor is the error of the twin, which is the reference at the target's precision. So it is
what rounding alone costs. docs/verdict.md explains the limits.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mm_conformance.protocol.engine import FEWEST_LOGPROBS, Answer
from mm_conformance.protocol.precision import Precision
from mm_conformance.recording.scores import BEST, CHOSEN, END, TOP
from mm_conformance.results.checks import Flaw
from mm_conformance.results.measures import Figure

# The lowest noise floor, and the floor of float32, which has no twin. In float32, decoding and
# scoring in one pass differ by about a twentieth of this.
FIXED_FLOOR = 2e-4

# The limits, in multiples of the noise floor. docs/verdict.md says how they were set.
_WHOLE_ANSWER, _SHORT_ANSWER = 1.7, 10.0
_ONE_STEP = 6.5
_UNCENTRED = 2.0
_CHOICE = 10.0
_FEW_LOGPROBS = 2.0
# A step's error can swap two tokens whose logprobs lie up to this many times that error apart.
SWAPPED_BY_ERROR = 4.0
# Rounding hardly moves the logprob of a token that is nearly certain, but an engine may round the
# logprob itself.
_LEAST_SENSITIVITY = 0.5

Vector = NDArray[np.float64]


@dataclass(frozen=True)
class Steps:
    """The errors and noise floors of an answer, as arrays with a value for each generated token."""

    error: Vector
    """The RMS of the mean-centred difference between the target's and the reference's logprobs.

    It is taken over the target's top ids. If the target gives fewer than five logprobs a step, it
    is 0, and so are `uncentred` and `omitted`.
    """
    floor: Vector
    """The noise floor, which is the twin's error, measured as `error` measures the target's."""
    uncentred: Vector
    """The RMS of the difference between the target's and the reference's logprobs, uncentred."""
    uncentred_floor: Vector
    """The RMS of the difference between the twin's and the reference's logprobs, uncentred."""
    gap: Vector
    """How far the reference's logprob of the target's token lies below that of its best token.

    It is 0 for a sampled answer, whose choices the sampler's checks judge.
    """
    omitted: Vector
    """How far the reference ranks a token that the target omits above the target's top ids.

    It is the omitted token's logprob less the lowest among those ids, or 0 if that is negative.
    Only the reference's best five tokens are looked for, and none under a `response_format`.
    """
    past_end: NDArray[np.bool_]
    """Whether the step comes after an end token, which can happen under `ignore_eos`."""
    sparse_error: Vector
    """The least noise in the logits that explains the target's logprobs, if it gives only 1 to 4.

    So few logprobs cannot be centred, so this takes the place of `error`. Otherwise it is 0.
    """

    @staticmethod
    def joined(parts: Sequence["Steps"]) -> "Steps":
        return Steps(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(Steps)))

    def __len__(self) -> int:
        return len(self.error)


def floor_bound(precision: Precision, *, second_input: bool = False) -> float:
    """Return the highest noise floor, as an error in logprobs, that is plausible at this precision.

    A higher floor means that the twin is broken, and must not excuse the target. `second_input`
    says that the twin's media came from another resizer or resampler than the reference's.
    """
    if precision.has_very_coarse_weights:
        return 10.0
    if precision.has_coarse_weights or precision.has_coarse_activations:
        return 3.0
    if precision.fp8_kv or precision.weight_bits in (6, 7):
        return 1.0
    if precision.weight_bits or precision.rounds_activations:
        return 0.6
    return 0.4 if precision.dtype == "bfloat16" or second_input else 0.1


def measure(
    answer: Answer,
    end_ids: Sequence[int],
    ids: NDArray[Any],
    reference: Vector,
    twin: Vector | None,
    banned: Sequence[int] = (),
) -> Steps:
    """Measure the answer's error against the reference, and the twin's, at each step.

    `ids`, `reference` and `twin` are tables of a `Scores`. If `twin` is None, every floor is 0. If
    the target gives fewer than five logprobs a step, `error` is 0 and the floor is taken over the
    reference's best tokens. The chosen token is not held to any of the ids in `banned`.
    """
    count = len(answer.tokens)
    ids, reference = ids[:count], reference[:count]
    has_logprobs = answer.top_k >= FEWEST_LOGPROBS
    columns = TOP if has_logprobs else BEST
    zeros = np.zeros(count)
    end = next((step for step, token in enumerate(answer.tokens) if token in end_ids), count)
    past_end = np.arange(count) > end
    with np.errstate(all="ignore"):
        noise = np.zeros((count, 1)) if twin is None else (twin[:count] - reference)[:, columns]
        is_free = ~np.isin(ids, banned) | (ids == ids[:, [CHOSEN]])
        gap = np.where(is_free, reference, -np.inf).max(axis=1) - reference[:, CHOSEN]
        if answer.sampling and (has_logprobs or not answer.sampling.keeps_best):
            gap = zeros
        if not has_logprobs:
            sparse = _sparse_error(answer, reference, twin) if answer.top_k else zeros
            floors = noise.std(axis=1), zeros, _rms_by_row(noise)
            return Steps(zeros, *floors, gap, zeros, past_end, sparse)
        difference = answer.top_logprobs - reference[:, TOP]
        listed = (ids[:, BEST, None] == ids[:, None, TOP]).any(axis=2)
        listed |= answer.is_constrained
        likeliest_absent = np.where(listed, -np.inf, reference[:, BEST]).max(axis=1)
        return Steps(
            error=difference.std(axis=1),
            floor=noise.std(axis=1),
            uncentred=_rms_by_row(difference),
            uncentred_floor=_rms_by_row(noise),
            gap=gap,
            omitted=np.maximum(0, likeliest_absent - reference[:, TOP].min(axis=1)),
            past_end=past_end,
            sparse_error=zeros,
        )


def _sparse_error(answer: Answer, reference: Vector, twin: Vector | None) -> Vector:
    """Turn the error of one to four logprobs a step into the logits' noise that it implies.

    If each logit has noise of size s, a logprob has s * sqrt(1 - 2p + the sum of all p squared).
    The twin's own error at the same token is subtracted first.
    """
    listed = reference[:, TOP]
    squares = np.exp(2 * reference[:, BEST]).sum(axis=1, keepdims=True)
    sensitivity = np.sqrt(np.maximum(1 - 2 * np.exp(listed) + squares, _LEAST_SENSITIVITY**2))
    allowed = 0 if twin is None else np.abs(twin[: len(listed), TOP] - listed)
    excess = np.abs(answer.top_logprobs - listed) - np.nan_to_num(allowed, posinf=0)
    return _rms_by_row(np.maximum(excess, 0) / sensitivity)


def rms(values: Vector) -> float:
    with np.errstate(all="ignore"):
        return math.sqrt(float(values @ values) / len(values)) if len(values) else 0.0


def bounded_floor(values: Vector, bound: float) -> float:
    """Return the RMS of these noise floors, but at least `FIXED_FLOOR` and at most `bound`."""
    floor = rms(values)
    return max(floor, FIXED_FLOOR) if floor <= bound else bound


def is_at_bound(steps: Steps, bound: float) -> bool:
    """Return whether the twin's error over the answer exceeds `bound`, the highest plausible floor.

    A healthy twin can exceed the bound for a step or two, so a short answer gets some slack here.
    The floor by which the whole answer is judged never exceeds the bound.
    """
    return not rms(steps.floor) <= bound * (1 + 2 / max(len(steps), 1))


def step_floors(steps: Steps, bound: float) -> Vector:
    """Return the noise floor against which each single step is judged.

    The twin can be very close at one step by chance, so no step's floor is below that of the whole
    answer. Nor is any above three times `bound`, the highest plausible floor of a whole answer.
    Past its end token a model is unstable, and rounding makes spikes at steps that differ from
    engine to engine. There, the twin's worst spike is the floor of every step.
    """
    whole = bounded_floor(steps.floor, bound)
    floors = np.clip(np.nan_to_num(steps.floor, nan=whole), whole, 3 * bound)
    return np.where(steps.past_end, floors[steps.past_end].max(initial=whole), floors)


def ratio_limit(steps: int) -> float:
    """Return the limit on the error of an answer this long, in noise floors at tolerance 1."""
    return _WHOLE_ANSWER + _SHORT_ANSWER / (steps + 1)


def nearness(steps: Steps, bound: float) -> dict[str, float]:
    """Return the share of each of five limits of the noise check that the answer uses.

    The keys are `error`, `step`, `offset`, `choice` and `omission`. A share over 1 fails at a
    tolerance of 1. `bound` is the highest plausible noise floor.
    """
    floors, floor = step_floors(steps, bound), bounded_floor(steps.floor, bound)
    limit = ratio_limit(len(steps))
    return {
        "error": rms(steps.error) / floor / limit,
        "step": np.max(steps.error / floors) / _ONE_STEP,
        "offset": rms(steps.uncentred) / _uncentred_floor(steps, bound) / (_UNCENTRED * limit),
        "choice": np.max(steps.gap / floors) / _CHOICE,
        "omission": np.max(_unexplained_omissions(steps) / floors) / _CHOICE,
    }


def noise_flaws(steps: Steps, bound: float, tolerance: float = 1.0) -> Iterator[Flaw]:
    """Yield the flaws of an answer whose logprobs or chosen tokens are off by more than rounding.

    The answer's ending and routing are not looked at. `bound` is the highest plausible noise floor,
    and `tolerance` multiplies the limits.
    """
    yield from logprob_flaws(steps, bound, tolerance)
    yield from choice_flaws(steps, bound, tolerance)


def logprob_flaws(steps: Steps, bound: float, tolerance: float) -> Iterator[Flaw]:
    """Yield a flaw if the logprob error is too large over the whole answer, and one if at any step.

    Also yield a flaw if the logprobs are all shifted together, which centring would hide. The
    limits are multiples of the noise floor, times `tolerance`. `bound` is the highest plausible
    floor.
    """
    if not len(steps):
        return
    floors = step_floors(steps, bound)
    error, floor = rms(steps.error), bounded_floor(steps.floor, bound)
    limit = ratio_limit(len(steps)) * tolerance
    ratios = steps.error / floors
    if not error <= limit * floor:
        first = _first_over(ratios, limit)
        step = int(np.argmax(ratios)) if first is None else first
        yield _flaw("error", "the logprob error is", step, error / floor, limit)
    if (over := _first_over(ratios, _ONE_STEP * tolerance)) is not None:
        text = f"at step {over} the logprob error is"
        yield _flaw("step", text, over, ratios[over], _ONE_STEP * tolerance)
    raw_floor, raw_limit = _uncentred_floor(steps, bound), _UNCENTRED * limit
    if not rms(steps.uncentred) <= raw_limit * raw_floor:
        step = _first_over(steps.uncentred, raw_limit * raw_floor) or 0
        text = "the logprobs are off together, by"
        yield _flaw("offset", text, step, rms(steps.uncentred) / raw_floor, raw_limit)


def choice_flaws(steps: Steps, bound: float, tolerance: float) -> Iterator[Flaw]:
    """Yield a flaw if the target chose a poor token, or left a good token out of its top ids.

    The reference's logprobs decide that, by a limit of 10 noise floors times `tolerance`. `bound`
    is the highest plausible floor. If the target gives only one to four logprobs a step, also yield
    a flaw if these are off.
    """
    if not len(steps):
        return
    floors, floor = step_floors(steps, bound), bounded_floor(steps.floor, bound)
    limit = ratio_limit(len(steps)) * tolerance
    sparse, few = rms(steps.sparse_error), "its few logprobs are off by"
    if not sparse <= _FEW_LOGPROBS * limit * floor:
        step = int(np.argmax(steps.sparse_error))
        yield _flaw("error", few, step, sparse / floor, _FEW_LOGPROBS * limit)
    omitted = _unexplained_omissions(steps)
    for kind, values, what in (
        ("step", steps.sparse_error, "gives a logprob that is off"),
        ("choice", steps.gap, "chose a token that lies below the reference's best"),
        ("omission", omitted, "leaves out a token that the reference ranks higher"),
    ):
        if (over := _first_over(values / floors, _CHOICE * tolerance)) is not None:
            text = f"at step {over} the target {what}, by"
            yield _flaw(kind, text, over, values[over] / floors[over], _CHOICE * tolerance)


def _unexplained_omissions(steps: Steps) -> Vector:
    """Return `steps.omitted`, with 0 where the step's own error accounts for the omission.

    That error has its own limit. If it is within that limit, it must not fail the answer through
    the tokens that it pushes out of the list.
    """
    return np.where(steps.omitted <= SWAPPED_BY_ERROR * steps.error, 0, steps.omitted)


def stop_flaws(
    reference: Vector,
    twin: Vector | None,
    flips: float,
    steps: Steps,
    bound: float,
    tolerance: float,
) -> Iterator[Flaw]:
    """Yield a flaw if the answer stops where the reference would clearly go on.

    This is for an answer that shows no end token, so that stopping is judged like the choice of a
    token. `reference` and `twin` are tables of logprobs, whose last row is the step after the
    answer. `flips` is how far flipped routers of a mixture of experts can move the end token's
    logprob there. `bound` is the highest plausible noise floor.
    """
    after = reference[-1]
    gap = float(after.max() - after[END])
    table = reference if twin is None else twin
    here = bounded_floor(np.array([np.std((table[-1] - after)[BEST])]), bound)
    floor = max(here, bounded_floor(steps.floor, bound))
    if not gap <= (most := tolerance * max(_CHOICE * floor, flips)):
        text = (
            f"the answer stops after {len(steps)} tokens, where the reference puts the end below "
            "its best token, by"
        )
        yield _flaw("stop", text, len(steps), gap / floor, most / floor)


def _flaw(kind: str, text: str, step: int, ratio: float, limit: float) -> Flaw:
    figure = Figure(round(float(ratio), 6), round(limit, 6))
    amount = figure if np.isfinite(ratio) else "an amount that is not finite"
    return Flaw(kind, f"{text} {amount}", step, figure=figure)


def _uncentred_floor(steps: Steps, bound: float) -> float:
    return max(bounded_floor(steps.floor, bound), bounded_floor(steps.uncentred_floor, 2 * bound))


def _rms_by_row(table: Vector) -> Vector:
    return np.asarray(np.sqrt((table * table).mean(axis=1)))


def _first_over(values: Vector, limit: float) -> int | None:
    over = ~(values <= limit)
    return int(np.argmax(over)) if over.any() else None
