"""Judges one answer against the reference's scores, by running the checks of a request."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mm_conformance.judge import noise
from mm_conformance.judge.baseline import baselines_of
from mm_conformance.judge.checks.check import Checked, run_checks
from mm_conformance.judge.checks.observed import ScoredAnswer
from mm_conformance.judge.checks.table import OWN_WEIGHTS, REQUEST_CHECKS
from mm_conformance.judge.flips import allowing_for
from mm_conformance.judge.sampling.answer import SampledAnswer
from mm_conformance.judge.sampling.masks import before_the_mask, is_mostly_masked, stand_ins
from mm_conformance.judge.subject import Standard
from mm_conformance.protocol.engine import FEWEST_LOGPROBS, Answer
from mm_conformance.recording.scores import BEST, BEST_COUNT, CHOSEN, Scores
from mm_conformance.results.checks import CheckResult, Flaw, Problem, Weakness
from mm_conformance.results.measures import Candidate, Divergence, Figure
from mm_conformance.settings.policy import SAMPLER

# The error between the answers to unrelated inputs. A twin that is further off is broken.
_UNRELATED = 5.0
# The change in logprobs from which blank media would fail a comparison of layers.
_SHOWS_IN_LAYERS = 0.1


@dataclass(frozen=True)
class Judgement:
    """What the checks of a request have found in one answer."""

    answer: Answer
    scores: Scores
    steps: noise.Steps
    """The error and the noise floor of each step.

    They are measured against the reference on the target's own weights if that check ran and no
    check before it failed, and otherwise against the reference on the model's weights.
    """
    bound: float
    """The highest plausible noise floor for the comparison that `steps` comes from."""
    flaws: tuple[Flaw, ...]
    """The flaws other than the sampler's."""
    weaknesses: tuple[str, ...]
    problems: tuple[Problem, ...]
    checks: tuple[CheckResult, ...]
    broken_reference: bool
    """Whether the reference's own logprobs are not finite, so that most checks could not run."""
    sampler_flaws: tuple[Flaw, ...] = ()
    contradictions: tuple[Flaw, ...] = ()
    """Those of `flaws` that set the answer against itself or its request, whatever the model."""
    sampled: SampledAnswer | None = None
    """The candidates at each step, if the answer is sampled and its choices can be judged."""
    reported: Answer | None = None
    """The answer with the engine's own logprobs, if `answer` has those from before a grammar."""

    @property
    def is_mostly_masked(self) -> bool:
        """Whether a grammar has left so few logprobs that a pass says little about the model."""
        return self.reported is not None and is_mostly_masked(self.reported)

    def has(self, *kinds: str) -> bool:
        """Return whether the answer has a flaw of one of these kinds."""
        return any(flaw.kind in kinds for flaw in self.flaws)

    @property
    def errors(self) -> noise.Vector:
        """The error of each step. With too few logprobs, it is the least that explains the step."""
        if self.answer.top_k >= FEWEST_LOGPROBS:
            return self.steps.error
        return np.maximum(self.steps.gap / 2, self.steps.sparse_error)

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
    """Judge an answer against each set of scores in `readings`, and return the best judgement.

    There are several sets if the request can correctly be read in several ways, as a transparent
    image can. A judgement without flaws is best, and then the one with the smallest error. A
    sampled answer without logprobs has no error, and gets the reading that makes it likeliest.
    """
    each = []
    for scores in readings:
        raw = (
            before_the_mask(answer, stand_ins(answer, scores)) if answer.is_constrained else answer
        )
        each.append(_judge(ScoredAnswer(raw, scores, max_tokens, ignore_eos, standard)))
    best = min(each, key=lambda one: (bool(one.flaws), one.error, _unlikeliness(one)))
    return replace(best, reported=answer if answer.is_constrained else None)


def _unlikeliness(judgement: Judgement) -> float:
    """Return minus the reference's logprob of a sampled answer's tokens, and 0 for any other."""
    answer, logprobs = judgement.answer, judgement.scores.reference[:, CHOSEN]
    return -float(logprobs[: len(answer.tokens)].sum()) if answer.sampling else 0.0


def judge_numbers(answer: Answer, readings: Sequence[Scores], standard: Standard) -> Judgement:
    """Run a request's checks on an answer, but accept its length and its ending as they are.

    The diagnosis judges the answers to changed requests so. `readings` has the reference's scores
    for each correct way to read the request, and the best judgement is returned.
    """
    return judge_request(
        replace(answer, stop="length"), readings, len(answer.tokens), True, standard
    )


def figure_of(judgement: Judgement, standard: Standard) -> Figure | None:
    """Return the first flaw's size in noise floors, or without a flaw the whole answer's error.

    Return None if there is no such number, as when the target gives too few logprobs.
    """
    if judgement.flaws:
        return judgement.flaws[0].figure
    if judgement.answer.top_k < FEWEST_LOGPROBS or standard.policy.check != "noise":
        return None
    limit = noise.ratio_limit(len(judgement.steps)) * standard.policy.tolerance
    return Figure(judgement.ratio, limit) if np.isfinite(judgement.ratio) else None


def is_swamped(judgement: Judgement, standard: Standard) -> bool:
    """Return whether the answer's flaws may come only from resizing or resampling the media.

    That is so if the twin, with another correct resizer or resampler, exceeds the bound on the
    noise floor, and the answer would pass against the unbounded floor. A twin that is as far off as
    the answer to an unrelated input is broken, and does not count.
    """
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
    """Return whether the answer would fail against a reference that was given blank media.

    The noise check decides that, whatever `--check` is. Return None if the reference was not run on
    blank media.
    """
    answer, scores = judgement.answer, judgement.scores
    if scores.blank is None:
        return None
    if judgement.is_mostly_masked:
        return False
    # The change that blank media causes in the reference is added to the tightest baseline.
    effect = scores.blank - scores.reference
    if scores.layers and not scores.layers.gap:  # The language model's input was held to its dtype.
        return noise.rms(effect[:, BEST].std(axis=1)) > _SHOWS_IN_LAYERS
    tightest = baselines_of(answer, scores, standard)[-1]
    twin = None if tightest.twin is None else tightest.twin + effect
    tables = tightest.reference + effect, twin
    banned = standard.banned_ids(ignore_eos=True)
    steps = noise.measure(answer, standard.facts.end_ids, scores.ids, *tables, banned)
    steps = allowing_for(tightest.flips, steps, tightest.bound)
    return any(noise.noise_flaws(steps, judgement.bound, standard.policy.tolerance))


def divergence(judgement: Judgement, request: int) -> Divergence | None:
    """Describe the earliest step that any flaw points to, with both sides' top tokens there.

    `request` is the request's index in its case. Return None if no flaw has a step.
    """
    answer, scores, steps = judgement.answer, judgement.scores, judgement.steps
    flaws = judgement.flaws or judgement.sampler_flaws[:1]
    places = [flaw.step for flaw in flaws if flaw.step is not None]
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


def _judge(seen: ScoredAnswer) -> Judgement:
    checked = run_checks(REQUEST_CHECKS, seen.standard, seen)
    found = [each for check in checked for each in check.found]
    flaws = [each for each in found if isinstance(each, Flaw)]
    baseline = seen.baselines[-1 if _was_left_to_own_weights(checked) else 0]
    return Judgement(
        seen.answer,
        seen.scores,
        baseline.steps,
        baseline.bound,
        flaws=tuple(each for each in flaws if each.kind != SAMPLER),
        weaknesses=tuple(each.id for each in found if isinstance(each, Weakness)),
        problems=tuple(each for each in found if isinstance(each, Problem)),
        checks=tuple(check.result for check in checked),
        broken_reference=not seen.has_finite_reference,
        sampler_flaws=tuple(each for each in flaws if each.kind == SAMPLER),
        contradictions=_contradictions(checked),
        sampled=seen.sampled,
    )


def _contradictions(checked: Sequence[Checked]) -> tuple[Flaw, ...]:
    """Return the flaws in an answer's shape and text that no mistake of the model can cause.

    The model can give logprobs that are not finite, and those account for any choice of tokens.
    """
    found = (each for c in checked if c.result.id in ("shape", "spelling") for each in c.found)
    flaws = [each for each in found if isinstance(each, Flaw) and each.kind != SAMPLER]
    if any(flaw.kind == "not-finite" for flaw in flaws):
        return tuple(flaw for flaw in flaws if flaw.kind in ("stop", "spelling"))
    return tuple(flaws)


def _was_left_to_own_weights(checked: Sequence[Checked]) -> bool:
    """Return whether the check against the target's own weights ran, and none before it failed."""
    for check in checked:
        if check.result.id == OWN_WEIGHTS:
            return check.result.status != "not-run"
        if check.result.status == "fail":
            break
    return False
