"""Adds the reference's scores to the answers in a recording."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from mm_conformance.cases.model import Case
from mm_conformance.cases.queries import load_media
from mm_conformance.config import SELF_REFERENCE, Target
from mm_conformance.judge.agreement import first_other_token
from mm_conformance.judge.case import judge_case, latest, skip_reason
from mm_conformance.judge.subject import subject_of
from mm_conformance.media.previews import preview
from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.precision import parse_precision
from mm_conformance.protocol.query import Query
from mm_conformance.recording.entries import (
    Answered,
    Failure,
    Halt,
    Preview,
    ReferenceLoaded,
    Rescored,
    Scores,
    TargetLoaded,
    Time,
    preview_key,
)
from mm_conformance.recording.file import Recording
from mm_conformance.run.dates import today, today_in_utc
from mm_conformance.run.own_weights import find_weights
from mm_conformance.run.recorder import raw_queries
from mm_conformance.run.reference import CachedReference
from mm_conformance.run.scoring import Scorer
from mm_conformance.run.session import MOST_FAILURES_IN_A_ROW, Session
from mm_conformance.worker.client import WorkerError


class Rescorer:
    def __init__(
        self,
        session: Session,
        recording: Recording,
        reference: CachedReference,
        source: Path | None = None,
    ) -> None:
        """`source` is the folder that the recording was copied from."""
        self._folders = [recording.path.parent, source or recording.path.parent]
        self._session, self._recording, self._reference = session, recording, reference
        self._failures = 0
        self._halted = False
        self.failed: set[tuple[str, str]] = set()
        """Targets and ids of the failing cases."""
        self.seconds = {"reference": 0.0, "diagnosis": 0.0}

    def scorer(self, target: Target) -> Scorer | None:
        """None for a target that never started."""
        found = [t for t in self._recording.of_type(TargetLoaded) if t.target == target.label]
        if not found:
            return None
        name = found[-1].weights
        path = find_weights(name, self._folders, self._session.cache) if name else None
        precision = parse_precision(target.dtype, target.declare)
        return Scorer(self._reference, found[-1].info, precision, str(path) if path else None, name)

    def score_case(self, case: Case, target: Target) -> None:
        scorer = self.scorer(target)
        if self._halted or scorer is None:
            return
        if self._session.config.reference != SELF_REFERENCE:
            try:
                with self.timing("reference"):
                    self._score_attempts(case, target, scorer)
            except WorkerError as error:
                self._halted, usage = True, error.kind == "usage"
                text = str(error) if usage else f"the reference could not go on: {error}"
                self._recording.append(Halt(None, text, usage, error.log_tail))
                return
        subject = subject_of(self._recording, self._session.config.policy, target)
        result = judge_case(case, self._recording.entries_of(case.id), subject)
        if result.status == "fail":
            self.failed.add((target.label, case.id))
        if result.status != "skip":
            self._add_previews(case)
        self._session.progress.result(result)

    def record_time(self) -> None:
        self._recording.append(Time("reference", self.seconds["reference"]))
        self._recording.append(Time("diagnosis", self.seconds["diagnosis"]))

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Time within a nested block counts for the inner phase alone."""
        started, counted = time.monotonic(), sum(self.seconds.values())
        try:
            yield
        finally:
            inner = sum(self.seconds.values()) - counted
            self.seconds[phase] += time.monotonic() - started - inner

    def _score_attempts(self, case: Case, target: Target, scorer: Scorer) -> None:
        loaded, label = self._reference.loaded, target.label
        if not self._recording.of_type(ReferenceLoaded):
            self._recording.append(loaded)
        if skip_reason(case, target, loaded.facts):
            return
        entries = self._recording.entries_of(case.id)
        for attempt in range(self._session.config.repeat):
            answered = latest(entries, Answered, label, attempt)
            failure = latest(entries, Failure, label, attempt)
            try:
                if answered and not self._is_scored(
                    case, latest(entries, Rescored, label, attempt)
                ):
                    readings = tuple(self._readings(scorer, case, target, answered))
                    self._recording.append(Rescored(case.id, label, attempt, readings))
                    self._failures = 0
                elif failure and failure.side == "target":
                    # If the reference refuses too, the fault is the case's, and it says why.
                    for query in raw_queries(case, target.engine_name):
                        scorer.check_request(query)
            except WorkerError as error:
                if error.kind == "usage" or (error.is_fatal and self._failed_too_often()):
                    raise
                if answered or not error.is_fatal:
                    details = error.kind, str(error), error.log_tail
                    self._recording.append(Failure(case.id, label, attempt, "reference", *details))

    def _failed_too_often(self) -> bool:
        self._failures += 1
        return self._failures >= MOST_FAILURES_IN_A_ROW

    def _wants_text(self, case: Case) -> bool:
        config = self._session.config
        return config.reference_answer or (case.check or config.policy.check) == "text"

    def _is_scored(self, case: Case, rescored: Rescored | None) -> bool:
        if rescored is None:
            return False
        texts = [scores.reference_text for readings in rescored.readings for scores in readings]
        return None not in texts or not self._wants_text(case)

    def _readings(
        self, scorer: Scorer, case: Case, target: Target, answered: Answered
    ) -> Iterator[tuple[Scores, ...]]:
        queries = raw_queries(case, target.engine_name)
        for undated, answer in zip(queries, answered.answers, strict=True):
            query = replace(undated, date=answered.date or today())
            scorer.check_media(query)
            yield tuple(
                scores
                for dated in scorer.on_its_dates(query, answer, answered.asked_on or today_in_utc())
                for scores in self._readings_of(scorer, case, dated, answer)
            )

    def _readings_of(
        self, scorer: Scorer, case: Case, query: Query, answer: Answer
    ) -> list[Scores]:
        readings = scorer.readings(query, answer)
        with self.timing("diagnosis"):
            readings = scorer.with_blank(query, answer, readings)
        if self._wants_text(case):
            same = first_other_token(answer, readings[0]) is None and answer.stop == "length"
            same = same and len(answer.tokens) == query.max_tokens
            text = readings[0].text if same else scorer.reference_text(query)
            readings = [replace(scores, reference_text=text) for scores in readings]
        return readings

    def _add_previews(self, case: Case) -> None:
        if not self._session.config.embed_media:
            return
        for request in case.requests:
            for asset in request.assets:
                key = preview_key(asset, request.resize_factor)
                if not self._recording.has_preview(key):
                    media = load_media(asset, request.resize_factor)
                    self._recording.append(Preview(key, preview(media)))
