"""Holds the target, the reference and the time budget that the steps of a diagnosis share."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from mm_conformance.cases.model import Case
from mm_conformance.cases.queries import build_query
from mm_conformance.diagnose.evidence import Evidence
from mm_conformance.diagnose.failing import FailingRequest
from mm_conformance.diagnose.probes import ProbeMaterial
from mm_conformance.judge.request import Judgement, judge_numbers
from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.engine import Answer, Switch
from mm_conformance.protocol.query import Media, Query
from mm_conformance.recording.entries import Probe
from mm_conformance.reports.progress import Progress
from mm_conformance.run.dates import today_in_utc
from mm_conformance.run.investigate.history import likely_sources
from mm_conformance.run.investigate.meanwhile import Rehearsal, rehearsing
from mm_conformance.run.record.queries import target_queries, with_embeddings
from mm_conformance.run.record.target import RunningTarget
from mm_conformance.run.score.answers import dated_queries, scores_of
from mm_conformance.run.score.plan import Pairing, Passes
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.worker.client import WorkerError

# The most of the remaining budget that loading the target may take, so that trials get some too.
_SHARE_FOR_LOADING = 0.7


class OutOfTime(Exception):
    """The time budget for the diagnosis is spent."""


class Investigator:
    """Asks one target and the reference about the target's failures, within a time budget.

    `deadline` is a time of `time.monotonic`. `start_target` returns the target with the given
    features switched off, and that target's process starts when it is first asked. `may_rehearse`
    lets the reference work while the target loads.
    """

    def __init__(
        self,
        evidence: Evidence,
        reference: CachedReference,
        pairing: Pairing,
        cases: Sequence[Case],
        deadline: float,
        *,
        start_target: Callable[[Sequence[Switch]], RunningTarget],
        progress: Progress,
        out: Path,
        writes_reproducers: bool,
        may_rehearse: bool,
    ) -> None:
        self.evidence, self.reference, self.pairing = evidence, reference, pairing
        self.cases, self.progress = cases, progress
        self.out, self.writes_reproducers = out, writes_reproducers
        self.recording, self.target = evidence.recording, evidence.subject.target
        self.deadline, self._off = deadline, tuple[Switch, ...]()
        self._start_target, self._running = start_target, start_target(())
        self._may_rehearse = may_rehearse and not self.target.is_loaded
        self.rehearsal: Rehearsal | None = None
        """What the reference computes ahead of time whenever the target is loading."""
        self._load_seconds = 0.0
        self.is_out_of_time = False
        self.has_target = True
        """Whether the target may be asked: not under `score`, nor after it crashed or hung."""
        self.can_compare_modules = True
        """Whether to try comparing modules with the reference's. False once that has failed."""
        self.gaps: list[str] = []
        """Sentences for the report that say why some steps of the diagnosis were not taken."""
        self.kinds_seen: set[str] = set()
        """The kinds of request, such as `image` or `text`, sent since the target last started.

        A probe that needs a fresh target restarts the target only if its request's kind is here.
        """

    def note(self, gap: str) -> None:
        """Add a sentence on a step that was not taken, unless the report has it already."""
        if gap not in self.gaps:
            self.gaps.append(gap)

    def seconds_left(self) -> float:
        """Return the seconds left in the diagnosis's budget, or raise `OutOfTime` if none are."""
        if (left := self.deadline - time.monotonic()) <= 0:
            raise OutOfTime
        return left

    def probe_material(self, failing: FailingRequest) -> ProbeMaterial:
        """Return what is needed to build probes, which are variations of the failing request.

        This decodes the media of the request's whole case, and asks the reference or the target for
        any embeddings that the case sends. Probes are greedy, so that they can be repeated.
        """
        engine, info = self.target.engine_name, self.pairing.target

        def own_embeddings(item: Media, query: Query) -> dict[str, Array]:
            with self.asking(self._off) as target:
                return target.embed(item, query, self.seconds_left())

        def earlier() -> list[Query]:
            sources = likely_sources(self.cases, failing)[:2]
            return [replace(build_query(*s, engine), sampling=None) for s in reversed(sources)]

        def embedded(query: Query) -> Query:
            media = (
                replace(m, embeddings=self.reference.embed(m, query, info)) for m in query.media
            )
            return replace(query, media=tuple(media))

        together = target_queries(failing.case, engine, self.reference, info)
        together = [replace(query, sampling=None) for query in together]
        return ProbeMaterial(
            failing,
            with_embeddings(failing.case, together, "own-embeddings", own_embeddings),
            self.evidence.of_type(Probe),
            earlier,
            embedded if info.takes_embeddings else None,
        )

    @contextlib.contextmanager
    def asking(
        self, off: Sequence[Switch] = (), *, is_traced: bool = False
    ) -> Iterator[RunningTarget]:
        """Yield the loaded target with the features in `off` switched off, restarting it if needed.

        A timeout in the block ends all asking of the target. So does a crash or a failed start, but
        only if no feature is off and no modules are traced, since otherwise the diagnosis itself
        may have caused that failure. The `WorkerError` always reaches the caller.
        """
        if tuple(off) != self._off:
            self.stop()
            self._off = tuple(off)
            self._running = self._start_target(off)
        is_loading = not self._running.is_loaded
        try:
            if is_loading:
                self._load()
                self.progress.waiting_for(f"the diagnosis of {self.target.label}")
            is_loading = False
            yield self._running
        except WorkerError as error:
            if error.kind == "timeout":  # The only deadline here is the end of the budget.
                self.has_target, self.is_out_of_time = False, True
            elif not off and not is_traced and (error.is_fatal or is_loading):
                self.has_target = False
                self.gaps.append(f"The target could be asked no more: {error}")
                if not is_loading:
                    self._running.record_crash("diagnosis", error)
            raise

    def _load(self) -> None:
        """Start the target, and have the reference go on with its rehearsal meanwhile.

        The wait for the rehearsal's last pass is added to the budget, so that it costs no step.
        """
        seconds, began = _SHARE_FOR_LOADING * self.seconds_left(), time.monotonic()
        with (
            rehearsing(self.rehearsal, self.reference)
            if self.rehearsal and self._may_rehearse
            else contextlib.nullcontext()
        ):
            self._running.load(seconds)
            loaded = time.monotonic()
        self._load_seconds = loaded - began
        self.deadline += time.monotonic() - loaded

    def ask(
        self, queries: Sequence[Query], off: Sequence[Switch], *, is_batch: bool
    ) -> list[Answer]:
        """Return the target's answers to the queries, with the features in `off` switched off.

        With `is_batch` the queries are sent together, and otherwise one at a time.
        """
        batches = [queries] if is_batch else [[query] for query in queries]
        with self.asking(off) as target:
            return [
                a for batch in batches for a in target.generate(batch, self.seconds_left()).answers
            ]

    def judge(
        self, failing: FailingRequest, query: Query, answer: Answer
    ) -> tuple[Judgement, Passes]:
        """Score a new answer to `query`, and judge its numbers by the limits that `failing` had.

        Return the judgement, and the reference's passes behind it. If the request has several
        correct readings, the passes are for the reading that suits the answer best.
        """
        query = replace(query, date=self.recording.header.date)
        planned = [
            passes
            for dated in dated_queries(self.reference, self.pairing, query, answer, today_in_utc())
            for passes in self.pairing.readings(dated, answer)
        ]
        readings = [scores_of(self.reference, passes) for passes in planned]
        judgement = judge_numbers(answer, readings, failing.standard)
        pairs = zip(readings, planned, strict=True)
        return judgement, next(passes for scores, passes in pairs if scores is judgement.scores)

    def stop(self) -> None:
        """End the target's process, so that the next request meets a freshly started engine."""
        self._running.close(at_once=time.monotonic() > self.deadline)
        self.kinds_seen.clear()

    def restart_beyond_the_budget(self) -> None:
        """End the target's process, and add the time that it takes to load again to the budget."""
        self.stop()
        self.deadline += self._load_seconds / _SHARE_FOR_LOADING
