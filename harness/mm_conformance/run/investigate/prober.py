"""Puts changed requests to a fresh target, and records how they fare."""

import time
from collections.abc import Sequence
from dataclasses import replace

from mm_conformance.cases.model import Case, Request
from mm_conformance.cases.queries import build_query
from mm_conformance.config import Target
from mm_conformance.diagnose import probes
from mm_conformance.diagnose.failing import Failing
from mm_conformance.diagnose.findings import recorded
from mm_conformance.diagnose.stages import SHARED_PROBES, Observe
from mm_conformance.judge.request import Judgement, judge_numbers
from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.query import Query
from mm_conformance.recording.entries import Probe, Scores
from mm_conformance.recording.file import Recording
from mm_conformance.run.dates import today_in_utc
from mm_conformance.run.investigate.history import likely_sources
from mm_conformance.run.record.recorder import target_queries
from mm_conformance.run.record.target import RunningTarget
from mm_conformance.run.score.answers import on_its_dates, scores_of
from mm_conformance.run.score.cases import pairing_for_diagnosis
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.run.session import Session
from mm_conformance.worker.client import WorkerError

# A slow load must leave the hypotheses some of the budget.
_SHARE_FOR_LOADING = 0.6


class Prober:
    def __init__(
        self,
        session: Session,
        recording: Recording,
        target: Target,
        reference: CachedReference,
        cases: Sequence[Case],
        deadline: float,
        available: bool,
    ) -> None:
        self._recording, self._reference, self._cases = recording, reference, cases
        self._pairing = pairing_for_diagnosis(session, recording, reference, target)
        self._deadline, self._available = deadline, available
        self._target, self._progress = target, session.progress
        self._running = RunningTarget(session, recording, target)
        self._kinds_seen: set[str] = set()
        self._control: Query | None = None

    def observer(self, failing: Failing) -> Observe:
        def observe(name: str) -> Sequence[Judgement] | None:
            if self._recorded(failing, name) is None and self._available:
                self._probe(failing, name)
            return self._recorded(failing, name)

        return observe

    def control(self, failing: Failing) -> tuple[Failing, Query] | None:
        """The request without media, if that fails as well."""
        outcome, query = self._recorded(failing, "text"), self._control
        if not outcome or not outcome[0].has("error") or query is None:
            return None
        request = Request(query.messages, max_tokens=query.max_tokens, ignore_eos=True)
        return Failing(Case("", None, (request,)), 0, outcome[0], failing.standard), query

    def close(self) -> None:
        self._running.close(at_once=time.monotonic() > self._deadline)
        self._kinds_seen.clear()

    def _recorded(self, failing: Failing, name: str) -> Sequence[Judgement] | None:
        own = [p for p in self._recording.of_type(Probe) if p.target == self._target.label]
        return recorded(failing, own, failing.group)(name)

    def _probe(self, failing: Failing, name: str) -> None:
        if name == "alone" and failing.kind in self._kinds_seen:
            self.close()
        try:
            queries = self._queries(failing, name)
            if not queries or self._seconds_left() <= 0:
                return
            if not self._running.is_loaded:
                self._running.load(_SHARE_FOR_LOADING * self._seconds_left())
                self._progress.waiting_for(f"the diagnosis of {self._target.label}")
            self._kinds_seen.add("text" if name in SHARED_PROBES else failing.kind)
            batches = [queries] if name == "together" else [[query] for query in queries]
            answers = [answer for batch in batches for answer in self._ask(batch)]
            scores = [self._score(failing, *pair) for pair in zip(queries, answers, strict=True)]
        except WorkerError as error:
            self._available = not error.is_fatal and self._running.is_loaded
            return
        group = "" if name in SHARED_PROBES else failing.group
        self._recording.append(
            Probe(self._target.label, group, name, tuple(answers), tuple(scores))
        )

    def _ask(self, queries: Sequence[Query]) -> Sequence[Answer]:
        try:
            return self._running.generate(queries, self._seconds_left()).answers
        except WorkerError as error:
            if error.kind == "crash":  # A time-out here is only the end of the budget.
                self._running.record_crash("the diagnosis", error)
            raise

    def _queries(self, failing: Failing, name: str) -> list[Query]:
        engine, reference = self._target.engine_name, self._reference
        together = target_queries(failing.case, engine, reference)
        query, facts = together[failing.index], failing.standard.facts
        if name == "text":
            self._control = probes.text_control(failing.judgement)
            return [self._control]
        if name in ("prefill", "text-prefill"):
            base = query if name == "prefill" else self._control
            outcome = self._recorded(failing, "alone" if name == "prefill" else "text")
            return probes.prefilled(base, outcome[0]) if base and outcome else []
        if name == "after":
            sources = likely_sources(self._cases, failing)[:2]
            return [*(build_query(*source, engine) for source in reversed(sources)), query]
        if name == "embeddings":
            if not self._pairing.target.takes_embeddings:
                return []
            media = tuple(replace(m, embeddings=reference.embed(m, query)) for m in query.media)
            return [replace(query, media=media)]
        if name == "plain-sound":
            return [probes.plain_sound(query, facts.audio_rate)] if facts.audio_rate else []
        if name == "neutral":
            return [] if query.media_of("audio") else [probes.neutral(query, facts.image_edge)]
        return {"alone": [query], "together": together, "flat": [probes.flat(query)]}[name]

    def _score(self, failing: Failing, query: Query, answer: Answer) -> Scores:
        query = replace(query, date=self._recording.header.date)
        readings = [
            scores_of(self._reference, passes)
            for dated in on_its_dates(self._reference, self._pairing, query, answer, today_in_utc())
            for passes in self._pairing.readings(dated, answer)
        ]
        return judge_numbers(answer, readings, failing.standard).scores

    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()
