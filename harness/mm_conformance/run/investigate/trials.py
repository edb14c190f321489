"""Lets the reference make known mistakes on failing requests."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mm_conformance.cases.queries import build_query
from mm_conformance.diagnose.causes import fits, is_promising, sole_cause
from mm_conformance.diagnose.failing import Failing
from mm_conformance.diagnose.hypotheses import HYPOTHESES, Hypothesis, TrialMaterial
from mm_conformance.media.images import decode_image, open_image
from mm_conformance.protocol.codec import digest
from mm_conformance.protocol.query import Media, Query
from mm_conformance.protocol.reference import Job
from mm_conformance.recording.entries import Trial
from mm_conformance.recording.scores import TOP, Scores
from mm_conformance.run.investigate.history import likely_sources
from mm_conformance.run.investigate.investigator import Investigator
from mm_conformance.run.score.answers import scores_of
from mm_conformance.worker.client import WorkerError


class TrialRunner:
    """A mistake that does nothing for one failing case is not tried on the next."""

    def __init__(self, investigator: Investigator) -> None:
        self._investigator, self._recording, self._target = (
            investigator,
            investigator.recording,
            investigator.target,
        )
        self._reference, self._pairing, self._cases = (
            investigator.reference,
            investigator.pairing,
            investigator.cases,
        )
        self._dropped: set[tuple[str, str]] = set()
        self._best: dict[str, str] = {}

    @property
    def has_found(self) -> bool:
        return bool(self._best)

    def try_on(self, failing: Failing, stages: Sequence[str]) -> bool:
        """Records all of a case's trials or none, since an untried rival could be the cause."""
        if not stages or not np.isfinite(failing.judgement.error):
            return False
        material = self._material(failing, build_query(failing.case, failing.request, self._engine))
        trials = [
            trial
            for hypothesis in HYPOTHESES.values()
            if hypothesis.stage in stages
            for trial in self._trials(failing, material, hypothesis)
        ]
        self._recording.append(*trials)
        if found := sole_cause(failing, trials):
            self._best[found.cause] = found.variant
        return found is not None

    def screen(self, control: Failing, query: Query, stage: str) -> None:
        """Drops what does nothing for a request without media, where a trial is cheap."""
        material = self._material(control, query)
        for hypothesis in HYPOTHESES.values():
            if hypothesis.stage == stage:
                list(self._trials(control, material, hypothesis))

    @property
    def _engine(self) -> str:
        return self._target.engine_name

    def _trials(
        self, failing: Failing, material: TrialMaterial, hypothesis: Hypothesis
    ) -> Iterator[Trial]:
        cause, unchanged = hypothesis.cause, digest(material.job)
        variants = [
            (name, job) for name, job in hypothesis.variants(material) if digest(job) != unchanged
        ]
        variants.sort(key=lambda variant: variant[0] != self._best.get(cause))
        for name, job in variants:
            # "a, b" refines "a", and falls with it.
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

    def _score(self, failing: Failing, job: Job) -> Scores | None:
        """None if the reference cannot make the mistake, or if it makes no difference."""
        self._investigator.seconds_left()
        original = failing.judgement
        try:
            scores = scores_of(self._reference, self._pairing.alone(job, original.answer))
            if np.allclose(scores.reference[:, TOP], original.scores.reference[:, TOP], 0, 1e-5):
                return None
            # Against the model's weights, a coarse floor would hide what the mistake explains.
            if self._pairing.weights or is_promising(failing, scores):
                return scores_of(self._reference, self._pairing.with_twins(job, original.answer))
            return scores
        except WorkerError as error:
            if error.is_fatal:
                raise
            return None

    def _material(self, failing: Failing, query: Query) -> TrialMaterial:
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
    image = open_image(item.file) if item.file and item.modality == "image" else None
    return item if image is None else replace(item, data=decode_image(image, upright=False).data)
