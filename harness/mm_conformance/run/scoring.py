"""One answer through the reference and its twin."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mm_conformance.judge.structure import first_prompt_difference
from mm_conformance.media.audio import to_mono
from mm_conformance.media.blank import blanked
from mm_conformance.media.images import on_white
from mm_conformance.protocol.engine import Answer, EngineInfo
from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import KEPT_IDS, Job, Scored
from mm_conformance.recording.entries import BEST, BEST_COUNT, CHOSEN, END, Scores
from mm_conformance.run.dates import dates_in, days_around
from mm_conformance.run.own_weights import missing_weights
from mm_conformance.run.reference import CachedReference, logprobs_at
from mm_conformance.worker.client import WorkerError


@dataclass(frozen=True)
class Scorer:
    """The reference, set up to stand beside one target."""

    reference: CachedReference
    info: EngineInfo
    precision: Precision
    weights: str | None = None
    """The file of the target's own weights."""
    weights_hash: str | None = None
    """Set if it gave them, whether or not the file is still there."""

    def on_its_dates(self, query: Query, answer: Answer, asked_on: str) -> list[Query]:
        """With the date that the target used, or without its prompt with each that it may have."""
        facts, theirs = self.reference.loaded.facts, answer.prompt_ids
        if not facts.dated_template or query.template is not None:
            return [query]
        nearby = [query.date, *days_around(asked_on)]
        if theirs is None:
            return [replace(query, date=day) for day in dict.fromkeys(nearby)]

        def candidates() -> Iterator[str | None]:
            yield query.date
            pieces = self.reference.vocabulary
            prompt = "".join(pieces[token] for token in self._in_vocabulary(theirs))
            yield from dates_in(prompt, facts.dated_template, asked_on)
            yield from nearby  # For a template that does more to a date than print it.

        for dated in (replace(query, date=day) for day in candidates()):
            ours = self.scores(self.job(dated, answer), answer, with_twin=False).prompt_ids
            if first_prompt_difference(theirs, ours, facts.placeholder_ids) is None:
                return [dated]
        return [query]

    def readings(self, query: Query, answer: Answer) -> list[Scores]:
        """The processor's own reading of the media, and for transparency also a viewer's."""
        queries = [query]
        if any(item.data.shape[-1] == 4 for item in query.media_of("image")):
            flat = (
                replace(m, data=on_white(m.data)) if m.modality == "image" else m
                for m in query.media
            )
            queries.append(replace(query, media=tuple(flat)))
        return [self.scores(self.job(each, answer), answer) for each in queries]

    def job(self, query: Query, answer: Answer) -> Job:
        return Job(query, tuple(self._in_vocabulary(answer.tokens).tolist()))

    def scores(self, job: Job, answer: Answer, *, with_twin: bool = True) -> Scores:
        """`job.precision` is the reference's own, which only a hypothesis changes."""
        facts = self.reference.loaded.facts
        rows = len(job.tokens) + 1
        chosen = np.array([*job.tokens, 0]).reshape(rows, 1)
        top = np.zeros((rows, answer.top_k), np.int64)
        if answer.top_k:
            top[:-1] = self._in_vocabulary(answer.top_ids)
        ends = np.tile([*facts.end_ids, *facts.optional_end_ids], (rows, 1))
        scored = self.reference.score(self._at_model_rate(job), np.hstack([chosen, ends, top]))
        end = np.take_along_axis(ends, logprobs_at(scored, ends).argmax(axis=1)[:, None], 1)
        ids = np.hstack([chosen, end, _best_ids(scored), top])

        def table(other: Job) -> NDArray[np.float64]:
            return logprobs_at(
                self.reference.score(self._at_model_rate(other), ids, scored.ids), ids
            )

        reference = logprobs_at(scored, ids)
        scores = Scores(
            scored.prompt_ids,
            ids,
            reference,
            pieces=self._pieces(answer, scored, ids),
            text=scored.text,
            ranks=_ranks(scored, np.append(reference[:-1, CHOSEN], reference[-1, END])),
            date=job.query.date if facts.dated_template else None,
        )
        if not with_twin:
            return scores
        twin = self._with_second_input(job)
        scores = replace(scores, second_input=twin is not job)
        precision = self.precision
        if job.precision.weight_bits:
            precision = replace(job.precision, dtype=precision.dtype)
        if twin is not job or precision != job.precision:
            scores = replace(scores, twin=table(replace(twin, precision=precision)))
        if self.weights_hash and not self.weights:
            raise WorkerError("usage", missing_weights(self.weights_hash))
        if self.weights:
            plain = precision.without_quantised_weights()
            scores = replace(
                scores,
                own=table(replace(job, weights=self.weights)),
                own_twin=table(replace(twin, precision=plain, weights=self.weights)),
            )
        return scores

    def with_blank(self, query: Query, answer: Answer, readings: list[Scores]) -> list[Scores]:
        if not query.media:
            return readings
        job = self.job(replace(query, media=tuple(map(blanked, query.media))), answer)
        plain = self.reference.score(self._at_model_rate(self.job(query, answer)), readings[0].ids)
        needed = np.hstack([scores.ids for scores in readings])
        blank = self.reference.score(self._at_model_rate(job), needed, plain.ids)
        return [replace(scores, blank=logprobs_at(blank, scores.ids)) for scores in readings]

    def reference_text(self, query: Query) -> str:
        job = self._at_model_rate(Job(query, ()))
        answer = self.reference.answer(job.query)
        return self.scores(replace(job, tokens=answer.tokens), answer, with_twin=False).text

    def check_media(self, query: Query) -> None:
        """Raises if the model's processor would cut a sound or a clip."""
        if query.media_of("audio") or query.media_of("video"):
            self.reference.check(self._at_model_rate(Job(query, ())).query)

    def check_request(self, query: Query) -> None:
        """Raises if the reference does not take the request either."""
        self.check_media(query)
        job = self._at_model_rate(Job(query, (0,) * query.max_tokens))
        self.reference.score(job, np.zeros((query.max_tokens + 1, 1), np.int64))

    def _at_model_rate(self, job: Job, *, second_resampler: bool = False) -> Job:
        rate = self.reference.loaded.facts.audio_rate
        if not rate or not job.query.media_of("audio"):
            return job
        media = tuple(
            to_mono(m, rate, second_resampler=second_resampler) if m.modality == "audio" else m
            for m in job.query.media
        )
        return replace(job, query=replace(job.query, media=media))

    def _with_second_input(self, job: Job) -> Job:
        """Where the target prepares media in its own way, the twin does so in a second one."""
        loaded = self.reference.loaded
        if job.query.media_of("image") and self.info.resizer != loaded.info.resizer:
            job = job if job.pillow_resizer else replace(job, pillow_resizer=True)
        rates = {item.rate for item in job.query.media_of("audio")} - {loaded.facts.audio_rate}
        if rates and not self.info.audio_rate:
            job = self._at_model_rate(job, second_resampler=True)
        return job

    def _in_vocabulary(self, ids: Any) -> NDArray[np.int64]:
        """The judge fails an id that is out of range. Here it must only not crash the reference."""
        size = self.reference.loaded.facts.vocabulary_size
        return np.asarray(np.clip(np.asarray(ids, dtype=object), 0, size - 1), np.int64)

    def _pieces(self, answer: Answer, scored: Scored, ids: NDArray[Any]) -> dict[str, str]:
        shown = {*answer.tokens, *ids[:, BEST].ravel().tolist(), *answer.top_ids.ravel().tolist()}
        ours, theirs = answer.prompt_ids or scored.prompt_ids, scored.prompt_ids
        placeholders = self.reference.loaded.facts.placeholder_ids
        if (at := first_prompt_difference(ours, theirs, placeholders)) is not None:
            shown.update(ours[at : at + 4], theirs[at : at + 4])
        vocabulary = self.reference.vocabulary
        return {str(n): vocabulary[n] for n in sorted(shown) if 0 <= n < len(vocabulary)}


def _ranks(scored: Scored, logprobs: NDArray[Any]) -> tuple[int, ...]:
    """How many tokens are likelier, as far as the best ids that a reference gives can tell."""
    rows = zip(scored.ids, scored.logprobs, logprobs, strict=True)
    return tuple(min(len(set(ids[row > own].tolist())), KEPT_IDS) for ids, row, own in rows)


def _best_ids(scored: Scored) -> NDArray[Any]:
    """An id can stand twice in a row, and ties must fall alike on a cache hit and on a miss."""
    best = []
    for ids, logprobs in zip(scored.ids, scored.logprobs, strict=True):
        distinct, first = np.unique(ids, return_index=True)
        best.append(distinct[np.argsort(-logprobs[first], kind="stable")[:BEST_COUNT]])
    return np.array(best, np.int64)
