"""Plan: which passes of the reference one answer needs."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling

from mm_conformance.media.audio import to_mono
from mm_conformance.media.blank import blanked
from mm_conformance.media.images import on_white
from mm_conformance.protocol.engine import Answer, EngineInfo
from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import Job
from mm_conformance.protocol.resizers import have_two_torchvisions, scaled_as_on
from mm_conformance.recording.entries import ReferenceLoaded

Role = Literal["twin", "own", "own_twin", "blank", "flipped", "own_flipped"]
"""Named after the tables of a `Scores`."""
MOST_MEDIA_BYTES = 96 << 20
"""In one command to the reference. Both sides keep all its media meanwhile."""


@dataclass(frozen=True)
class Passes:
    """Those for one reading of one answer's request."""

    answer: Answer
    reference: Job
    ids: NDArray[np.int64]
    """For each row: the chosen token, the end tokens, and the target's top ids."""
    others: dict[Role, Job] = field(default_factory=dict)
    """They are wanted at the reference's best ids too."""
    second_input: bool = False
    has_floor: bool = False
    """The answer will be judged by these, so they must come to hold all that its floor needs."""

    @property
    def media_bytes(self) -> int:
        jobs = self.reference, *self.others.values()
        return sum(item.data.nbytes for job in jobs for item in job.query.media)


@dataclass(frozen=True)
class Pairing:
    """A reference, set up to stand beside one target."""

    reference: ReferenceLoaded
    target: EngineInfo
    precision: Precision
    weights: str | None = None
    """The file of the target's own weights."""

    def readings(self, query: Query, answer: Answer, *, with_blank: bool = False) -> list[Passes]:
        """Plan each correct way to compute the answer.

        Transparency may be flattened as the processor does it, or as a viewer does. On some
        engines, RoPE may be scaled for the sequence or for the whole context.
        """
        queries = [query]
        if any(item.data.shape[-1] == 4 for item in query.media_of("image")):
            flat = (
                replace(m, data=on_white(m.data)) if m.modality == "image" else m
                for m in query.media
            )
            queries.append(replace(query, media=tuple(flat)))
        jobs = [self.job(each, answer) for each in queries]
        if self.reference.facts.rope_switch and self.target.may_fix_rope:
            jobs += [replace(job, fixed_rope=True) for job in jobs]
        planned = [self.with_twins(job, answer) for job in jobs]
        if not with_blank or not query.media:
            return planned
        empty = self.job(replace(query, media=tuple(map(blanked, query.media))), answer)
        blanks = (self.at_model_rate(replace(empty, fixed_rope=job.fixed_rope)) for job in jobs)
        pairs = zip(planned, blanks, strict=True)
        return [replace(each, others={**each.others, "blank": blank}) for each, blank in pairs]

    def job(self, query: Query, answer: Answer) -> Job:
        query = scaled_as_on(self.target, self.reference.facts, query)
        return Job(query, tuple(self.in_vocabulary(answer.tokens).tolist()), routing=answer.routing)

    def alone(self, job: Job, answer: Answer) -> Passes:
        facts, rows = self.reference.facts, len(job.tokens) + 1
        chosen = np.array([*job.tokens, 0]).reshape(rows, 1)
        ends = np.tile([*facts.end_ids, *facts.optional_end_ids], (rows, 1))
        top = np.zeros((rows, answer.top_k), np.int64)
        if answer.top_k:
            top[:-1] = self.in_vocabulary(answer.top_ids)
        return Passes(answer, self.at_model_rate(job), np.hstack([chosen, ends, top]))

    def with_twins(self, job: Job, answer: Answer) -> Passes:
        """`job.precision` is the reference's own, which only a hypothesis changes."""
        twin, precision, others = self._with_second_input(job), self.precision, dict[Role, Job]()
        if job.precision.weight_bits:
            precision = replace(job.precision, dtype=precision.dtype)
            precision = precision.on(self.reference.facts.storage)
        if twin is not job or precision != job.precision:
            others["twin"] = replace(twin, precision=precision)
        if self.weights:
            others["own"] = replace(job, weights=self.weights)
            plain = precision.without_quantised_weights()
            others["own_twin"] = replace(twin, precision=plain, weights=self.weights)
        others = {role: self.at_model_rate(other) for role, other in others.items()}
        alone = self.alone(job, answer)
        return replace(alone, others=others, second_input=twin is not job, has_floor=True)

    def at_model_rate(self, job: Job, *, second_resampler: bool = False) -> Job:
        rate = self.reference.facts.audio_rate
        if not rate or not job.query.media_of("audio"):
            return job
        media = tuple(
            to_mono(m, rate, second_resampler=second_resampler) if m.modality == "audio" else m
            for m in job.query.media
        )
        return replace(job, query=replace(job.query, media=media))

    def in_vocabulary(self, ids: Any) -> NDArray[np.int64]:
        """The judge fails an id that is out of range. Here it must only not crash the reference."""
        size = self.reference.facts.vocabulary_size
        return np.asarray(np.clip(np.asarray(ids, dtype=object), 0, size - 1), np.int64)

    def _with_second_input(self, job: Job) -> Job:
        """Where the target prepares media in its own way, the twin does so in a second one."""
        if job.query.media_of("image") and self.target.resizer != self.reference.info.resizer:
            job = job if job.pillow_resizer else replace(job, pillow_resizer=True)
        resample = job.query.processor_options.get("resample")
        seen = {item.modality for item in job.query.media} - {"audio"}
        bilinear = self.reference.facts.bilinear if resample is None else seen
        is_bilinear = seen.intersection(bilinear) and resample in (None, Resampling.BILINEAR)
        if is_bilinear and have_two_torchvisions(self.target, self.reference.info):
            job = replace(job, float_resizer=True)
        rates = {item.rate for item in job.query.media_of("audio")}
        if rates - {self.reference.facts.audio_rate} and not self.target.audio_rate:
            job = self.at_model_rate(job, second_resampler=True)
        return job
