"""The first step of scoring: plans which forward passes of the reference an answer needs."""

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
"""The purpose of a further pass for an answer. The recording's fields are named after these.

`twin` is at the target's precision, `own` is on the target's dequantised weights, `blank` has blank
media, and `flipped` has every nearly tied router of experts flipped.
"""
MOST_MEDIA_BYTES = 96 << 20
"""The size of decoded media, in bytes, at which a command to the reference is about full.

Both processes keep all of a command's media in memory until the command ends.
"""


@dataclass(frozen=True)
class Passes:
    """The forward passes that score one answer, under one correct reading of its request."""

    answer: Answer
    reference: Job
    """The main pass, by which the answer is judged."""
    ids: NDArray[np.int64]
    """The ids to score, in a row for each step.

    They are the target's token, the tokens that its `logit_bias` makes likelier, the end tokens,
    and its top ids.
    """
    others: dict[Role, Job] = field(default_factory=dict)
    """The further passes by role, such as the twin's. They also score the main pass's best ids.

    The pass on blank media may cover only the answer's first tokens, as blank.py explains.
    """
    second_input: bool = False
    """Whether the twin's media is prepared with a second correct resizer or resampler."""
    has_floor: bool = False
    """Whether a noise floor will be taken from these passes.

    If so, a mixture of experts may get further passes, for its nearly tied routers.
    """

    @property
    def tightest(self) -> tuple[Job, Job | None]:
        """The pass on the target's own weights, or else the main pass, and that pass's twin."""
        if "own" in self.others:
            return self.others["own"], self.others.get("own_twin")
        return self.reference, self.others.get("twin")

    @property
    def media_bytes(self) -> int:
        jobs = self.reference, *self.others.values()
        return sum(item.data.nbytes for job in jobs for item in job.query.media)


@dataclass(frozen=True)
class Pairing:
    """Plans the reference's passes for one target, from what is known of both engines."""

    reference: ReferenceLoaded
    target: EngineInfo
    precision: Precision
    """The precision at which the target computes, and which the twin imitates."""
    weights: str | None = None
    """The path of the target's dequantised weights. None if no pass is to use such weights."""

    def readings(self, query: Query, answer: Answer, *, with_blank: bool = False) -> list[Passes]:
        """Return the passes for each correct way to compute the answer, called a reading.

        Transparency may be flattened as the processor does it, or onto white. On some engines, RoPE
        may be scaled for the sequence or for the whole context. If the query has media,
        `with_blank` adds to each reading a pass with blank media, which shows whether the media
        matters to the answer.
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
        """Return the reference's plain forward pass over the query and the answer's tokens.

        The pass is only described here, and not run. Ids outside the vocabulary are clipped. The
        pass replays the target's choice of experts if it can, and scales pictures with a bicubic
        filter if the target falls back to that.
        """
        query = scaled_as_on(self.target, self.reference.facts, query)
        return Job(query, tuple(self.in_vocabulary(answer.tokens).tolist()), routing=answer.routing)

    def alone(self, job: Job, answer: Answer) -> Passes:
        """Plan the scoring of `answer` by `job` alone, with no twin and so no noise floor."""
        facts, rows = self.reference.facts, len(job.tokens) + 1
        chosen = np.array([*job.tokens, 0]).reshape(rows, 1)
        ends = np.tile([*facts.end_ids, *facts.optional_end_ids], (rows, 1))
        top = np.zeros((rows, answer.top_k), np.int64)
        if answer.top_k:
            top[:-1] = self.in_vocabulary(answer.top_ids)
        boosted = self.in_vocabulary(answer.sampling.boosted_ids if answer.sampling else [])
        ids = np.hstack([chosen, np.tile(boosted, (rows, 1)), ends, top])
        return Passes(answer, self.at_model_rate(job), ids)

    def with_twins(self, job: Job, answer: Answer) -> Passes:
        """Return `job` together with the passes that give its noise floor.

        These are the twin, which runs at the target's precision, and both again on the target's
        dequantised weights if there are any. `job.precision` is the reference's own precision,
        which only the trial of a known mistake changes. There is no twin if it would compute just
        what `job` does.
        """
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
        """Return the job with its audio as mono, at the sample rate that the model expects."""
        rate = self.reference.facts.audio_rate
        if not rate or not job.query.media_of("audio"):
            return job
        media = tuple(
            to_mono(m, rate, second_resampler=second_resampler) if m.modality == "audio" else m
            for m in job.query.media
        )
        return replace(job, query=replace(job.query, media=media))

    def in_vocabulary(self, ids: Any) -> NDArray[np.int64]:
        """Return the token ids clipped to the model's vocabulary, so none crashes the reference.

        The judge still fails an answer that has an id out of range.
        """
        size = self.reference.facts.vocabulary_size
        return np.asarray(np.clip(np.asarray(ids, dtype=object), 0, size - 1), np.int64)

    def _with_second_input(self, job: Job) -> Job:
        """Return `job` with another correct resizer or resampler, if the target's is not the same.

        The twin uses the result, so that the noise floor covers such a difference. If the target
        prepares media as the reference does, return `job` itself.
        """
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
