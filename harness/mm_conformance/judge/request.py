"""One answer against its scores."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mm_conformance.judge import agreement, noise, routing, structure
from mm_conformance.judge.flips import SHORT_ANSWER, Flips, allowing_for, flips_of
from mm_conformance.judge.spelling import spelling_flaws
from mm_conformance.judge.verdicts import Candidate, Divergence, Figure, Flaw
from mm_conformance.protocol.engine import FEWEST_LOGPROBS, Answer
from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.reference import ModelFacts
from mm_conformance.recording.entries import BEST, BEST_COUNT, TOP, Routers, Scores
from mm_conformance.settings.policy import Policy

# The error between the answers to unrelated inputs. A twin that is further off is broken.
_UNRELATED = 5.0


@dataclass(frozen=True)
class Standard:
    """What an answer is held to."""

    facts: ModelFacts
    precision: Precision
    policy: Policy = field(default_factory=Policy)


@dataclass(frozen=True)
class Judgement:
    answer: Answer
    scores: Scores
    steps: noise.Steps
    """Of the tightest comparison that there is."""
    bound: float
    flaws: tuple[Flaw, ...]
    weaknesses: tuple[str, ...]
    broken_reference: bool

    def has(self, *kinds: str) -> bool:
        return any(flaw.kind in kinds for flaw in self.flaws)

    @property
    def error(self) -> float:
        return noise.rms(self.steps.error)

    @property
    def floor(self) -> float:
        return noise.bounded_floor(self.steps.floor, self.bound)

    @property
    def ratio(self) -> float:
        return self.error / self.floor


@dataclass(frozen=True)
class _Comparison:
    """A reference and its twin: on the model's weights, or on the target's own."""

    reference: noise.Vector
    twin: noise.Vector | None
    routers: Routers | None
    precision: Precision
    bound: float

    def flips(self, answer: Answer) -> Flips:
        return flips_of(answer, self.reference, self.routers)

    def steps(
        self, answer: Answer, scores: Scores, facts: ModelFacts, *, is_strict: bool = False
    ) -> noise.Steps:
        steps = noise.measure(answer, facts.end_ids, scores.ids, self.reference, self.twin)
        return allowing_for(self.flips(answer), steps, self.bound, is_strict=is_strict)


def judge_request(
    answer: Answer,
    readings: Sequence[Scores],
    max_tokens: int,
    ignore_eos: bool,
    standard: Standard,
) -> Judgement:
    """Against the reading of its media that suits it best."""
    each = [_judge(answer, scores, max_tokens, ignore_eos, standard) for scores in readings]
    return min(each, key=lambda judgement: (bool(judgement.flaws), judgement.error))


def judge_numbers(answer: Answer, readings: Sequence[Scores], standard: Standard) -> Judgement:
    """A probe's answer, of which it does not matter how it ends."""
    return judge_request(
        replace(answer, stop="length"), readings, len(answer.tokens), True, standard
    )


def figure_of(judgement: Judgement, standard: Standard) -> Figure | None:
    """The one that it fails by, or else its error."""
    if judgement.flaws:
        return judgement.flaws[0].figure
    if judgement.answer.top_k < FEWEST_LOGPROBS or standard.policy.check != "noise":
        return None
    limit = noise.ratio_limit(len(judgement.steps)) * standard.policy.tolerance
    return Figure(judgement.ratio, limit) if np.isfinite(judgement.ratio) else None


def is_swamped(judgement: Judgement, standard: Standard) -> bool:
    """Whether it fails only since the floor is cut off, below what a second resampler does."""
    steps, tolerance = judgement.steps, standard.policy.tolerance
    if not judgement.scores.second_input or not noise.is_at_bound(steps, judgement.bound):
        return False
    cut, uncut = (
        {flaw.kind for flaw in noise.noise_flaws(steps, bound, tolerance)}
        for bound in (judgement.bound, noise.rms(steps.floor))
    )
    is_sane = noise.rms(steps.floor) <= _UNRELATED
    return bool(is_sane and not uncut and {flaw.kind for flaw in judgement.flaws} <= cut)


def depends_on_media(judgement: Judgement, standard: Standard) -> bool | None:
    """Whether the answer would have failed, had the media been blank."""
    answer, scores = judgement.answer, judgement.scores
    if scores.blank is None:
        return None
    # What blanking does to the reference is added to the tightest comparison that there is.
    effect = scores.blank - scores.reference
    tightest = _comparisons(scores, standard.precision)[-1]
    twin = None if tightest.twin is None else tightest.twin + effect
    tables = tightest.reference + effect, twin
    steps = noise.measure(answer, standard.facts.end_ids, scores.ids, *tables)
    steps = allowing_for(tightest.flips(answer), steps, tightest.bound)
    return any(noise.noise_flaws(steps, judgement.bound, standard.policy.tolerance))


def divergence(judgement: Judgement, request: int) -> Divergence | None:
    """At the earliest step that any flaw points to."""
    answer, scores, steps = judgement.answer, judgement.scores, judgement.steps
    places = [flaw.step for flaw in judgement.flaws if flaw.step is not None]
    if not places:
        return None
    step = min(*places, len(answer.tokens))
    measured = step < len(steps) and answer.top_k >= FEWEST_LOGPROBS
    return Divergence(
        request=request,
        step=step,
        text_before="".join(map(scores.piece, answer.tokens[:step])),
        target=target_candidates(answer, scores, step),
        reference=reference_candidates(scores, step),
        error=float(steps.error[step]) if measured else None,
        floor=float(noise.step_floors(steps, judgement.bound)[step]) if measured else None,
    )


def target_candidates(answer: Answer, scores: Scores, step: int) -> tuple[Candidate, ...]:
    if step >= len(answer.tokens):
        return ()
    if not answer.top_k:
        return (Candidate(scores.piece(answer.tokens[step]), float("nan")),)
    logprobs = answer.top_logprobs[step]
    order = np.argsort(-logprobs, kind="stable")[:BEST_COUNT]
    return tuple(
        Candidate(scores.piece(answer.top_ids[step, n]), float(logprobs[n])) for n in order
    )


def reference_candidates(scores: Scores, step: int) -> tuple[Candidate, ...]:
    pairs = zip(scores.ids[step, BEST], scores.reference[step, BEST], strict=True)
    return tuple(Candidate(scores.piece(token), float(logprob)) for token, logprob in pairs)


def _comparisons(scores: Scores, precision: Precision) -> list[_Comparison]:
    """The tightest last."""

    def at(precision: Precision) -> tuple[Precision, float]:
        return precision, noise.floor_bound(precision, second_input=scores.second_input)

    plain = _Comparison(scores.reference, scores.twin, scores.routers, *at(precision))
    if scores.own is None:
        return [plain]
    unquantised = at(precision.without_quantised_weights())
    return [plain, _Comparison(scores.own, scores.own_twin, scores.own_routers, *unquantised)]


def _judge(
    answer: Answer, scores: Scores, max_tokens: int, ignore_eos: bool, standard: Standard
) -> Judgement:
    facts, policy = standard.facts, standard.policy
    comparisons = _comparisons(scores, standard.precision)
    steps, bound = comparisons[0].steps(answer, scores, facts), comparisons[0].bound
    flaws = [
        *structure.prompt_flaws(answer, scores, facts),
        *structure.answer_flaws(answer, max_tokens, ignore_eos, facts),
        *routing.count_flaws(answer, facts),
    ]
    broken_reference = not np.isfinite(scores.reference[:, : TOP.start]).all()
    weaknesses = ["no-prompt-ids"] if answer.prompt_ids is None else []
    if broken_reference:
        return Judgement(answer, scores, steps, bound, tuple(flaws), (), True)

    unseen = structure.stopped_unseen(answer, facts) and len(answer.tokens) < max_tokens
    is_by_noise, at_bound = policy.check == "noise", False
    for each in comparisons if is_by_noise else comparisons[:1]:
        is_own = each is not comparisons[0]
        its_steps = each.steps(answer, scores, facts) if is_own else steps
        if not flaws:
            steps, bound = its_steps, each.bound
        measured, found = (its_steps, each.bound, policy.tolerance), list[Flaw]()
        if unseen:
            flips = each.flips(answer).at_the_end
            found += noise.stop_flaws(each.reference, each.twin, flips, *measured)
        found += noise.noise_flaws(*measured) if is_by_noise else ()
        # Under every check, since replay would hide a broken router from any of them.
        found += routing.routing_flaws(each.routers, scores.prompt_ids, facts, policy.tolerance)
        flaws += (replace(f, text="against its own weights, " * is_own + f.text) for f in found)
        at_bound = at_bound or noise.is_at_bound(its_steps, each.bound)
    if is_by_noise:
        weaknesses += ["coarse-floor"] * comparisons[-1].precision.is_coarse
        weaknesses += ["floor-at-bound"] * at_bound
        if not flaws and len(answer.tokens) <= SHORT_ANSWER and comparisons[-1].routers:
            strict = comparisons[-1].steps(answer, scores, facts, is_strict=True)
            weaknesses += ["all-spikes"] * any(noise.noise_flaws(strict, bound, policy.tolerance))
        fewest = FEWEST_LOGPROBS
    elif policy.check == "top-k":
        flaws += agreement.top_k_flaws(answer, scores, unseen, policy.top_k)
        fewest = policy.top_k
    else:
        check = agreement.text_flaws if policy.check == "text" else agreement.token_flaws
        flaws += check(answer, scores, unseen)
        fewest = 0
    flaws += spelling_flaws(answer, scores, facts)
    # An empty answer has no logprobs to give, which costs nothing where the reference ends too.
    is_plainly_right = not answer.tokens and not any(agreement.token_flaws(answer, scores, unseen))
    if answer.top_k < fewest and not is_plainly_right:
        weaknesses.append("tokens-only")
    return Judgement(answer, scores, steps, bound, tuple(flaws), tuple(weaknesses), False)
