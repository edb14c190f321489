"""Sends one burst to a running target, and returns the entry that says what became of it."""

import time
from collections.abc import Mapping
from dataclasses import replace

from mm_conformance.cases.model import Case
from mm_conformance.protocol.commands import Serve
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.serving import Arrival, Burst, BurstReport, Ending, Outcome
from mm_conformance.recording.entries import Served
from mm_conformance.run.dates import today_in_utc
from mm_conformance.run.record.queries import target_queries, with_embeddings
from mm_conformance.run.record.recorder import logprobs_needed, narrowed
from mm_conformance.run.record.target import RunningTarget, as_asked
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.settings.config import Config
from mm_conformance.worker.client import WorkerError

# Queries are kept up to this size, so that their media is not decoded for each burst again.
_KEPT_BYTES, _BYTES_OF_TEXT = 256 << 20, 16 << 10


class BurstSender:
    """Sends bursts of the given cases' requests to one target."""

    def __init__(
        self,
        running: RunningTarget,
        cases: Mapping[str, Case],
        reference: CachedReference,
        config: Config,
        date: str | None,
    ) -> None:
        self.running, self._cases, self._reference = running, cases, reference
        self._config, self._date = config, date
        self._kept, self._room = dict[str, Query](), _KEPT_BYTES

    def send(self, burst: Burst, salt_prefix: str, seconds: float | None = None) -> Served:
        """Leave the target idle as the burst asks, have it serve the burst, and return the entry.

        The entry has the number 0. A crash or a hang becomes the outcome of each request that had
        not ended. The target has hung if no request ends for the case timeout, or for `seconds`.
        Raise `WorkerError` if the target cannot start, or a query cannot be built.
        """
        self.running.load()
        try:
            queries = {arrival.key: self._query(arrival) for arrival in burst.arrivals}
        except WorkerError as error:
            text = f"a request's embeddings could not be made: {error}"
            raise WorkerError("other", text, error.log_tail, may_quote=error.may_quote) from None
        is_first, report, log_tail = not self.running.has_answered, BurstReport(), ""
        time.sleep(burst.idle)
        ended, began = dict[int, Outcome](), time.monotonic()
        ending: Ending = "lost"
        message = ""

        def keep(outcome: Outcome) -> None:
            ended.setdefault(outcome.index, outcome)

        try:
            report = self.running.serve(Serve(burst.arrivals, queries, salt_prefix), keep, seconds)
        except WorkerError as error:
            if error.kind == "usage":
                raise
            # An error in the middle of a burst leaves requests in the engine, so it must restart.
            self.running.close(at_once=True)
            ending = "hung" if error.kind == "timeout" else "crashed"
            message, log_tail = str(error), error.log_tail
            if len(ended) >= len(burst.arrivals):  # The failure must show in some request.
                last = max(ended)
                ended[last] = replace(ended[last], ending=ending, message=message)
        now = time.monotonic() - began
        outcomes = tuple(
            self._as_recorded(
                ended.get(n) or Outcome(n, ending, ended=now, message=message),
                self._cases[arrival.case],
                queries[arrival.key],
            )
            for n, arrival in enumerate(burst.arrivals)
        )
        label, shard, day = self.running.target.label, self._config.shard, today_in_utc()
        served = Served(label, shard, 0, burst, outcomes, report, is_first, self._date, day)
        return replace(served, log_tail=log_tail, salt_prefix=salt_prefix)

    def _as_recorded(self, outcome: Outcome, case: Case, query: Query) -> Outcome:
        """Return the outcome with its query's `sampling`, and only the logprobs that it needs."""
        if not outcome.answer:
            return outcome
        answer, width = as_asked(outcome.answer, query), logprobs_needed(case, self._config)
        return replace(outcome, answer=narrowed(answer, width, self.running.top_k))

    def _query(self, arrival: Arrival) -> Query:
        if query := self._kept.get(arrival.key):
            return query
        case, running = self._cases[arrival.case], self.running
        request = case.requests[arrival.request]
        if request.sampling:  # An arrival has one answer, so each of `n` is asked for by itself.
            request = replace(request, sampling=request.sampling.of_answer(request.choice or 0))
        alone = replace(case, requests=(request,))
        queries = target_queries(alone, running.target.engine_name, self._reference, running.load())
        query = running.as_sent(with_embeddings(alone, queries, "own-embeddings", running.embed)[0])
        size = _BYTES_OF_TEXT + sum(item.data.nbytes for item in query.media)
        if size <= self._room:
            self._kept[arrival.key], self._room = query, self._room - size
        return query
