"""One answer against its scores."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mm_conformance.judge import agreement, noise, structure
from mm_conformance.judge.verdicts import Candidate, Divergence, Flaw
from mm_conformance.policy import Policy
from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.reference import ModelFacts
from mm_conformance.recording.entries import BEST, BEST_COUNT, TOP, Scores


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


def depends_on_media(judgement: Judgement, standard: Standard) -> bool | None:
    """Whether the answer would have failed, had the media been blank."""
    answer, scores = judgement.answer, judgement.scores
    if scores.blank is None:
        return None
    # What blanking does to the reference is added to the tightest comparison that there is.
    effect, own = scores.blank - scores.reference, scores.own is not None
    reference = scores.reference if scores.own is None else scores.own
    twin = scores.own_twin if own else scores.twin
    tables = reference + effect, None if twin is None else twin + effect
    steps = noise.measure(answer, standard.facts.end_ids, scores.ids, *tables)
    return any(noise.noise_flaws(steps, judgement.bound, standard.policy.tolerance))


def divergence(judgement: Judgement, request: int) -> Divergence | None:
    """At the earliest step that any flaw points to."""
    answer, scores, steps = judgement.answer, judgement.scores, judgement.steps
    places = [flaw.step for flaw in judgement.flaws if flaw.step is not None]
    if not places:
        return None
    step = min(*places, len(answer.tokens))
    measured = step < len(steps) and answer.top_k >= noise.FEWEST_LOGPROBS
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


def _judge(
    answer: Answer, scores: Scores, max_tokens: int, ignore_eos: bool, standard: Standard
) -> Judgement:
    facts, policy, precision = standard.facts, standard.policy, standard.precision
    bound = noise.floor_bound(precision, second_input=scores.second_input)
    steps = noise.measure(answer, facts.end_ids, scores.ids, scores.reference, scores.twin)
    flaws = [
        *structure.prompt_flaws(answer, scores, facts),
        *structure.answer_flaws(answer, max_tokens, ignore_eos, facts),
    ]
    broken_reference = not np.isfinite(scores.reference[:, : TOP.start]).all()
    weaknesses = ["no-prompt-ids"] if answer.prompt_ids is None else []
    if broken_reference:
        return Judgement(answer, scores, steps, bound, tuple(flaws), (), True)

    unseen = structure.stopped_unseen(answer, facts) and len(answer.tokens) < max_tokens
    if unseen:
        flaws += noise.stop_flaws(scores.reference, scores.twin, steps, bound, policy.tolerance)
    if policy.check == "noise":
        flaws += noise.noise_flaws(steps, bound, policy.tolerance)
        at_bound = noise.is_at_bound(steps, bound)
        if scores.own is not None:
            unquantised = precision.without_quantised_weights()
            tight_bound = noise.floor_bound(unquantised, second_input=scores.second_input)
            tight = noise.measure(answer, facts.end_ids, scores.ids, scores.own, scores.own_twin)
            if not flaws:
                steps, bound = tight, tight_bound
            measured = tight, tight_bound, policy.tolerance
            ending = noise.stop_flaws(scores.own, scores.own_twin, *measured) if unseen else ()
            for flaw in (*ending, *noise.noise_flaws(*measured)):
                flaws.append(replace(flaw, text=f"against its own weights, {flaw.text}"))
            at_bound = at_bound or noise.is_at_bound(tight, tight_bound)
            precision = unquantised
        weaknesses += ["coarse-floor"] * precision.is_coarse
        weaknesses += ["floor-at-bound"] * at_bound
        fewest = noise.FEWEST_LOGPROBS
    elif policy.check == "top-k":
        flaws += agreement.top_k_flaws(answer, scores, unseen, policy.top_k)
        fewest = policy.top_k
    else:
        check = agreement.text_flaws if policy.check == "text" else agreement.token_flaws
        flaws += check(answer, scores, unseen)
        fewest = 0
    # An empty answer has no logprobs to give, which costs nothing where the reference ends too.
    is_plainly_right = not answer.tokens and not any(agreement.token_flaws(answer, scores, unseen))
    if answer.top_k < fewest and not is_plainly_right:
        weaknesses.append("tokens-only")
    return Judgement(answer, scores, steps, bound, tuple(flaws), tuple(weaknesses), False)
