"""Has the reference imitate known mistakes of engines, to see which one explains a failure."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from mm_conformance.cases.queries import build_query
from mm_conformance.diagnose.causes import fits, is_promising, sole_cause
from mm_conformance.diagnose.constants import Constant, best_value, differences, next_value, spelt
from mm_conformance.diagnose.failing import FailingRequest
from mm_conformance.diagnose.hypotheses import HYPOTHESES, Hypothesis, TrialMaterial
from mm_conformance.diagnose.modules import wrong_module
from mm_conformance.media.images import decode_image, open_image
from mm_conformance.protocol.codec import digest
from mm_conformance.protocol.engine import FEWEST_LOGPROBS
from mm_conformance.protocol.query import Media, Query
from mm_conformance.protocol.reference import Job
from mm_conformance.recording.entries import Trial
from mm_conformance.recording.scores import TOP, Scores
from mm_conformance.run.investigate.history import likely_sources
from mm_conformance.run.investigate.investigator import Investigator
from mm_conformance.run.score.answers import scores_of
from mm_conformance.worker.client import WorkerError

_MOST_REFINEMENTS = 8


class TrialRunner:
    """Runs trials, in each of which the reference scores a failing answer with a known mistake.

    A variant of a mistake that does not help to explain one failure is not tried on later failures,
    unless it is a mistake of caching.
    """

    def __init__(self, investigator: Investigator) -> None:
        self._investigator = investigator
        self._recording = investigator.recording
        self._target = investigator.target
        self._reference = investigator.reference
        self._pairing = investigator.pairing
        self._cases = investigator.cases
        self._before_a_pass: Callable[[], object] = investigator.seconds_left
        self._dropped: set[tuple[str, str]] = set()
        """The mistakes that are not tried again, each as a cause and the name of its variant."""
        self._best: dict[str, str] = {}
        """For each cause that has explained a failure, the name of the variant that did so."""
        self._values: dict[str, float] = {}
        """For each wrong constant that has helped to explain a failure, the value that did so."""

    @property
    def has_found(self) -> bool:
        """Whether a known mistake has explained any failure so far."""
        return bool(self._best)

    def try_on(self, failing: FailingRequest, stages: Sequence[str]) -> bool:
        """Try the known mistakes of these stages, and return whether exactly one cause fits.

        The failing request's trials are appended to the recording all together or not at all, since
        a mistake that was left untried could be the real cause. Nothing is tried if the answer's
        error is not finite.
        """
        trials = self._all_trials(failing, stages)
        self._recording.append(*trials)
        return self._learn_from(failing, trials)

    def expect(self, upcoming: Sequence[tuple[FailingRequest, Sequence[str]]]) -> None:
        """Say which failures `try_on` is likely to get next, each with its stages.

        Whenever the target is loading, the reference then computes their trials into its cache.
        """

        def rehearse(stop_if_over: Callable[[], None]) -> None:
            understudy = copy.copy(self)
            understudy._before_a_pass, understudy._dropped = stop_if_over, set(self._dropped)
            understudy._best, understudy._values = dict(self._best), dict(self._values)
            for failing, stages in upcoming:
                understudy._learn_from(failing, understudy._all_trials(failing, stages))

        self._investigator.rehearsal = rehearse if upcoming else None

    def _all_trials(self, failing: FailingRequest, stages: Sequence[str]) -> list[Trial]:
        if not stages or not np.isfinite(failing.judgement.error):
            return []
        material = self._material(failing, build_query(failing.case, failing.request, self._engine))
        wrong = [flaw.module for flaw in failing.judgement.flaws if flaw.module]
        if traced := wrong_module(self._investigator.evidence.modules(failing)):
            wrong.append(traced.module)
        return [
            trial
            for hypothesis in HYPOTHESES.values()
            if hypothesis.stage in stages
            and not any(module.endswith(hypothesis.spares) for module in wrong)
            for trial in self._trials(failing, material, hypothesis)
        ]

    def _learn_from(self, failing: FailingRequest, trials: Sequence[Trial]) -> bool:
        """Return whether exactly one cause fits the trials, and remember its variant if so."""
        if found := sole_cause(failing, trials):
            self._best[found.cause] = found.variant
        return found is not None

    def screen(self, control: FailingRequest, query: Query, stage: str) -> None:
        """Try a stage's known mistakes on a failing text-only request, and drop the unhelpful ones.

        `query` is the query of that request, `control`. The dropped mistakes are not tried on later
        failures, which saves time since trials are cheap without media. These trials are not
        recorded.
        """
        material = self._material(control, query)
        for hypothesis in HYPOTHESES.values():
            if hypothesis.stage == stage:
                list(self._trials(control, material, hypothesis))

    @property
    def _engine(self) -> str:
        return self._target.engine_name

    def _trials(
        self, failing: FailingRequest, material: TrialMaterial, hypothesis: Hypothesis
    ) -> Iterator[Trial]:
        """Yield a trial for each variant of one known mistake that is still worth trying.

        A variant that does not help is dropped for later failures, unless it is a mistake of
        caching. The variant that explained an earlier failure goes first, and if it fits again no
        other is tried.
        """
        if hypothesis.constant:
            yield from self._search(failing, material, hypothesis.cause, hypothesis.constant)
            return
        cause, unchanged = hypothesis.cause, digest(material.job)
        variants = [
            (name, job) for name, job in hypothesis.variants(material) if digest(job) != unchanged
        ]
        variants.sort(key=lambda variant: variant[0] != self._best.get(cause))
        for name, job in variants:
            # A variant named "a, b" refines the variant "a", and is dropped when "a" is.
            if {(cause, name), (cause, name.partition(",")[0])} & self._dropped:
                continue
            scores = self._score(failing, job)
            if scores is None:
                continue
            if not is_promising(failing, scores) and hypothesis.stage != "cache":
                self._dropped.add((cause, name))
            answer = failing.attempt, failing.index
            yield Trial(failing.case.id, self._target.label, cause, name, scores, *answer)
            if fits(failing, scores) and self._best.get(cause) == name:
                return

    def _search(
        self, failing: FailingRequest, material: TrialMaterial, cause: str, constant: Constant
    ) -> Iterator[Trial]:
        """Yield the trial of the value that best explains the failure, if the model has one.

        A value that has helped before is refined, in place of the usual values. If no value helps,
        the constant is not tried on later failures.
        """
        own, answer = failing.standard.facts.constants.get(cause), failing.judgement.answer
        if own is None or (cause, "") in self._dropped or answer.top_k < FEWEST_LOGPROBS:
            return
        tried = {own: differences(answer, failing.judgement.scores)} if own else {}
        scored: dict[float, Scores] = {}

        def try_value(value: float) -> None:
            self._before_a_pass()
            alone = self._pairing.alone(material.with_mistake(cause, value), answer)
            scored[value] = scores_of(self._reference, alone)
            tried[value] = differences(answer, scored[value])

        usual = [self._values[cause]] if cause in self._values else constant.usual(own)
        try:
            for value in (value for value in usual if value and value not in tried):
                try_value(value)
            for _ in range(_MOST_REFINEMENTS):
                if (refined := next_value(constant, tried)) is None:
                    break
                try_value(refined)
        except WorkerError as error:
            if error.is_fatal:
                raise
            return
        value = best_value({each: tried[each] for each in scored})
        if not (scores := self._score(failing, material.with_mistake(cause, value))):
            return
        if is_promising(failing, scores):
            self._values[cause] = value
        elif cause not in self._values:
            self._dropped.add((cause, ""))
        name = (
            f"{spelt(value)} in place of {spelt(own)}" if own else f"{spelt(value)} in all layers"
        )
        yield Trial(
            failing.case.id, self._target.label, cause, name, scores, failing.attempt, failing.index
        )

    def _score(self, failing: FailingRequest, job: Job) -> Scores | None:
        """Return the reference's scores for the failing answer, with the mistake in `job`.

        The passes for the noise floor are computed too if the mistake looks promising. They always
        are for a mixture of experts that hands over its weights but not its routing, since only
        those passes allow for flipped routers. Return None if the reference cannot make the
        mistake, or if the mistake leaves the logprobs of the target's top tokens as they were.
        """
        self._before_a_pass()
        answer, before = failing.judgement.answer, failing.judgement.scores
        first, unchanged = job, before.reference
        if self._pairing.weights and before.own is not None:
            # On the model's weights, the quantisation error would hide what the mistake explains.
            first, unchanged = replace(job, weights=self._pairing.weights), before.own
        try:
            scores = scores_of(self._reference, self._pairing.alone(first, answer))
            if np.allclose(scores.reference[:, TOP], unchanged[:, TOP], 0, 1e-5):
                return None
            may_flip = before.own_routers and not before.own_routers.is_replayed
            if may_flip or is_promising(failing, scores):
                return scores_of(self._reference, self._pairing.with_twins(job, answer))
            return scores
        except WorkerError as error:
            if error.is_fatal:
                raise
            return None

    def _material(self, failing: FailingRequest, query: Query) -> TrialMaterial:
        sources = likely_sources(self._cases, failing) if query.media else []
        return TrialMaterial(
            self._pairing.job(
                replace(query, date=failing.judgement.scores.date), failing.judgement.answer
            ),
            as_stored=tuple(map(_as_stored, query.media)),
            earlier=tuple(build_query(*source, self._engine).media for source in sources),
            model_rate=failing.standard.facts.audio_rate,
            target_uses_pillow=self._pairing.target.resizer != "torchvision",
            declares_weights=self._pairing.precision.weight_bits is not None,
        )


def _as_stored(item: Media) -> Media:
    """Return an image as its file stores the pixels, without EXIF rotation. Other media is kept."""
    image = open_image(item.file) if item.file and item.modality == "image" else None
    return item if image is None else replace(item, data=decode_image(image, upright=False).data)
