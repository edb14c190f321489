"""Adds the reference's scores to a recording, many cases at a time."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from mm_conformance.cases.model import Case
from mm_conformance.judge.agreement import first_other_token
from mm_conformance.judge.attempt import skip_reason
from mm_conformance.judge.subject import subject_of
from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.precision import parse_precision
from mm_conformance.protocol.query import Query
from mm_conformance.recording.attempts import answered_in, attempt_count, failure_of, latest
from mm_conformance.recording.entries import (
    Answered,
    Failure,
    Halt,
    ReferenceLoaded,
    Rescored,
    TargetLoaded,
    WeightsChecked,
)
from mm_conformance.recording.file import Recording
from mm_conformance.recording.scores import Scores
from mm_conformance.run.dates import today, today_in_utc
from mm_conformance.run.own_weights import find_weights, missing_weights
from mm_conformance.run.record.queries import raw_queries
from mm_conformance.run.score.answers import check_request, dated_queries, reference_text
from mm_conformance.run.score.assemble import assemble
from mm_conformance.run.score.blank import Planned, fails_on_blank, with_one_blank_opening
from mm_conformance.run.score.compute import Outcome, Tables
from mm_conformance.run.score.plan import MOST_MEDIA_BYTES, Pairing, Passes
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.run.score.rounds import compute_in_rounds
from mm_conformance.run.workers import MOST_FAILURES_IN_A_ROW
from mm_conformance.settings.config import SELF_REFERENCE, Config
from mm_conformance.settings.target import Target
from mm_conformance.storage.cache import Cache
from mm_conformance.worker.client import WorkerError

_MOST_READINGS = 64
"""The number of attempts, or of readings of answers, at which a batch takes no further case.

A reading is one correct way to compute an answer, and has one `Passes`.
"""


@dataclass
class _Attempt:
    """One attempt of a target at a case, with the state of its scoring by the reference."""

    case: Case
    target: Target
    number: int
    is_last: bool
    """Whether this is the case's last attempt on this target, after which the case is done."""
    answers: int = 0
    """The number of the case's requests that have an answer to score.

    For the other requests, the passes only show whether the reference accepts the request.
    """
    planned: Planned = ()
    """The passes to compute, each with the index of its request in the case."""
    in_full: Planned = ()
    """The plan with every pass on blank media whole, while `planned` has cut those down."""
    outcomes: list[Outcome] = field(default_factory=list)
    """The outcomes that have arrived so far, in the order of `planned`."""
    error: WorkerError | None = None

    @property
    def is_computed(self) -> bool:
        return self.error is not None or len(self.outcomes) == len(self.planned)


class ScoringQueue:
    """A queue of answered cases, which the reference scores in batches into the recording.

    One thread may call `add` while another thread is in `work`.
    """

    def __init__(
        self,
        recording: Recording,
        reference: CachedReference,
        config: Config,
        cache: Cache,
        on_case: Callable[[Case, Target], None],
        source: Path | None = None,
    ) -> None:
        """Make an empty queue that calls `on_case` for each case and target that it has finished.

        `source` is the folder that the recording was copied from, if any. A target's dequantised
        weights are looked for there too.
        """
        self._recording, self._reference = recording, reference
        self._config, self._cache = config, cache
        self._on_case, self._folders = on_case, [recording.path.parent, *filter(None, [source])]
        self._waiting: deque[tuple[Case, Target]] = deque()
        self._failures, self._is_halted = 0, False

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, case: Case, target: Target) -> None:
        """Queue a case for scoring, unless the target never loaded."""
        if _loaded(self._recording, target):
            self._waiting.append((case, target))

    def work(self) -> None:
        """Score cases until the queue is empty. If the reference cannot go on, record a `Halt`.

        After a halt, nothing more is scored. Under `--reference self` there is nothing to score,
        and each case is only passed to `on_case`.
        """
        try:
            while self._waiting and not self._is_halted:
                if self._config.reference == SELF_REFERENCE:
                    self._on_case(*self._waiting.popleft())
                else:
                    self._compute(self._next_batch())
        except WorkerError as error:
            self._is_halted = True
            self._recording.append(halt_of_the_reference(error))

    def _next_batch(self) -> deque[_Attempt]:
        if not self._recording.of_type(ReferenceLoaded):
            self._recording.append(self._reference.loaded)
        batch, readings, media_bytes = deque[_Attempt](), 0, 0
        while (
            self._waiting
            and max(readings, len(batch)) < _MOST_READINGS
            and media_bytes < MOST_MEDIA_BYTES
        ):
            for attempt in self._plan_case(*self._waiting.popleft()):
                batch.append(attempt)
                readings += len(attempt.planned)
                media_bytes += sum(p.media_bytes for _, p in attempt.in_full or attempt.planned)
        return batch

    def _plan_case(self, case: Case, target: Target) -> Iterator[_Attempt]:
        """Yield each attempt at the case, with no passes if it is skipped or already scored."""
        entries, label = self._recording.entries_of(case.id), target.label
        info = _loaded(self._recording, target)[-1].info
        is_skipped = skip_reason(case, target, self._reference.loaded.facts, info)
        count = attempt_count(entries, label, self._config.repeat)
        for number in range(count):
            attempt = _Attempt(case, target, number, is_last=number == count - 1)
            answered = answered_in(entries, label, number)
            if is_skipped or self._is_scored(case, latest(entries, Rescored, label, number)):
                yield attempt
                continue
            try:
                if answered:
                    attempt.answers = len(answered.answers)
                    attempt.planned = [*self._plan_answers(case, target, answered)]
                if failure_of("target", entries, label, number):
                    unanswered = self._plan_requests(case, target, attempt.answers)
                    attempt.planned = [*attempt.planned, *unanswered]
                elif shorter := with_one_blank_opening(attempt.planned, self._pairing(target)):
                    attempt.planned, attempt.in_full = shorter, attempt.planned
            except WorkerError as error:
                attempt.error = self._raise_if_final(error)
            yield attempt

    def _plan_answers(
        self, case: Case, target: Target, answered: Answered
    ) -> Iterator[tuple[int, Passes]]:
        """Yield the passes that score an attempt's answers, each with its request's index."""
        pairing = pairing_for_verdict(
            self._recording, self._reference, target, self._cache, self._folders
        )
        pairs = zip(raw_queries(case, target.engine_name), answered.answers, strict=False)
        for index, (undated, answer) in enumerate(pairs):
            query, day = replace(undated, date=answered.date or today()), answered.asked_on
            check_request(self._reference, pairing, query)
            for dated in dated_queries(
                self._reference, pairing, query, answer, day or today_in_utc()
            ):
                yield from ((index, p) for p in pairing.readings(dated, answer, with_blank=True))

    def _plan_requests(
        self, case: Case, target: Target, first: int
    ) -> Iterator[tuple[int, Passes]]:
        """Yield a pass for each request, from index `first` on, that the target failed to answer.

        If the reference refuses the request too, the case is at fault, and the reference says why.
        """
        pairing = self._pairing(target)
        for index, query in enumerate(raw_queries(case, target.engine_name)[first:], first):
            check_request(self._reference, pairing, query)
            longest = Answer((0,) * query.max_tokens, "length")
            yield index, pairing.alone(pairing.job(query, longest), longest)

    def _compute(self, batch: deque[_Attempt]) -> None:
        """Compute the batch's passes, and record each attempt in order as it becomes ready.

        This empties `batch`. If the reference crashes, the attempt that it was on fails and the
        others go on, unless scoring must halt.
        """
        vocabulary = self._reference.vocabulary  # Fetched now, while the worker is free.

        def finish_the_computed(*, is_worker_free: bool) -> None:
            while batch and batch[0].is_computed:
                if not is_worker_free and self._wants_text(batch[0].case):
                    return
                self._finish(batch.popleft(), vocabulary)

        while batch:
            left = [(a, p) for a in batch if not a.error for _, p in a.planned[len(a.outcomes) :]]
            owners = deque(attempt for attempt, _ in left)

            def on_outcome(_: int, outcome: Outcome, owners: deque[_Attempt] = owners) -> None:
                self._add_outcome(owners.popleft(), outcome)
                finish_the_computed(is_worker_free=False)

            try:
                compute_in_rounds(self._reference, [passes for _, passes in left], on_outcome)
            except WorkerError as error:
                if not owners:
                    raise
                owners[0].error = self._raise_if_final(error)
            finish_the_computed(is_worker_free=True)

    def _add_outcome(self, attempt: _Attempt, outcome: Outcome) -> None:
        """Add the next outcome, and plan blank media whole if its opening has settled nothing."""
        attempt.outcomes.append(outcome)
        computed = [each for each in attempt.outcomes if isinstance(each, Tables)]
        if not attempt.answers or len(computed) < len(attempt.planned):
            return
        if not self._wants_text(attempt.case):
            self._failures = 0  # The attempt may be recorded only after a later one has crashed.
        facts, vocabulary = self._reference.loaded.facts, self._reference.vocabulary
        is_settled = not attempt.in_full or all(
            fails_on_blank(attempt.case, p, assemble(p, tables, facts, vocabulary), facts.end_ids)
            for (_, p), tables in zip(attempt.planned, computed, strict=True)
            if "blank" in p.others
        )
        if not is_settled:  # The passes that have been computed so far will come from the cache.
            attempt.planned, attempt.in_full, attempt.outcomes = attempt.in_full, (), []

    def _finish(self, attempt: _Attempt, vocabulary: list[str]) -> None:
        """Record the scores of a computed attempt, or else the reference's failure on it.

        A crash of the reference on an attempt with no answers is not recorded. After the case's
        last attempt, `on_case` is called.
        """
        case, label = attempt.case, attempt.target.label
        errors = (outcome for outcome in attempt.outcomes if isinstance(outcome, WorkerError))
        error = attempt.error or next(errors, None)
        if attempt.answers and not error:
            try:
                readings = self._readings(attempt, vocabulary)
                self._recording.append(Rescored(case.id, label, attempt.number, readings))
                self._failures = 0
            except WorkerError as late:
                error = self._raise_if_final(late)
        if error and (attempt.answers or not error.is_fatal):
            place = case.id, label, attempt.number
            self._recording.append(failure_of_the_reference(place, error, self._reference))
        if attempt.is_last:
            self._on_case(case, attempt.target)

    def _readings(self, attempt: _Attempt, vocabulary: list[str]) -> tuple[tuple[Scores, ...], ...]:
        """Return, for each answered request, the scores under each correct way to compute it.

        They are assembled from the attempt's outcomes. If the case needs the reference's own
        answer, that is added too, which may have the reference generate it.
        """
        readings: list[list[Scores]] = [[] for _ in range(attempt.answers)]
        for (index, passes), tables in zip(attempt.planned, attempt.outcomes, strict=True):
            if index >= attempt.answers:
                break
            assert not isinstance(tables, WorkerError)
            scores = assemble(passes, tables, self._reference.loaded.facts, vocabulary)
            if self._wants_text(attempt.case):
                text = self._text(attempt.target, passes.reference.query, passes.answer, scores)
                scores = replace(scores, reference_text=text)
            readings[index].append(scores)
        return tuple(map(tuple, readings))

    def _text(self, target: Target, query: Query, answer: Answer, scores: Scores) -> str:
        """Return the text of the reference's own greedy answer to the query.

        If the target's `answer` reached its limit of tokens, and `scores` show that the reference
        would have chosen each of them, nothing is generated and that answer's text is returned.
        """
        is_whole = answer.stop == "length" and len(answer.tokens) == query.max_tokens
        if is_whole and first_other_token(answer, scores) is None:
            return scores.text
        return reference_text(self._reference, self._pairing(target), query)

    def _wants_text(self, case: Case) -> bool:
        """Return whether the reference's own answer to the case must be generated and recorded too.

        That is so if `reference_answer` is on, or if the case's check is `text`.
        """
        config = self._config
        return config.reference_answer or case.check_under(config.policy) == "text"

    def _is_scored(self, case: Case, rescored: Rescored | None) -> bool:
        if rescored is None:
            return False
        texts = [scores.reference_text for readings in rescored.readings for scores in readings]
        return None not in texts or not self._wants_text(case)

    def _raise_if_final(self, error: WorkerError) -> WorkerError:
        """Return the error if only one attempt is lost, and raise it if scoring must halt.

        Scoring halts on a wrong setup, or once the reference has crashed or hung
        `MOST_FAILURES_IN_A_ROW` times with no attempt scored in between.
        """
        self._failures += error.is_fatal
        if error.kind == "usage" or self._failures >= MOST_FAILURES_IN_A_ROW:
            raise error
        return error

    def _pairing(self, target: Target) -> Pairing:
        return _pairing_with(self._recording, self._reference, target)


def halt_of_the_reference(error: WorkerError) -> Halt:
    """Return the entry which says that scoring could not go on after this error."""
    usage = error.kind == "usage"
    text = str(error) if usage else f"the reference could not go on: {error}"
    return Halt(None, text, usage, error.log_tail, error.may_quote)


def failure_of_the_reference(
    place: tuple[str, str, int], error: WorkerError, reference: CachedReference
) -> Failure:
    """Return the entry for the reference's error at `place`: a case, a target and an attempt."""
    # The built-in references say in their own words why a request does not fit the model.
    is_ours = error.kind == "input" and reference.worker.is_built_in
    may_quote = error.may_quote and not is_ours
    return Failure(*place, "reference", error.kind, str(error), error.log_tail, may_quote=may_quote)


def pairing_for_verdict(
    recording: Recording,
    reference: CachedReference,
    target: Target,
    cache: Cache,
    folders: list[Path],
) -> Pairing:
    """Return the planner of the passes that score a target's answers, on its own weights too.

    Any dequantised weights that the target handed over are looked for in `folders` and in the
    cache. Raise `WorkerError` if their file is missing. The first call also compares those weights
    with the model's, and records what it finds.
    """
    if not (name := _loaded(recording, target)[-1].weights):
        return _pairing_with(recording, reference, target)
    if not (path := find_weights(name, folders, cache)):
        raise WorkerError("usage", missing_weights(name))
    if not any(each.target == target.label for each in recording.of_type(WeightsChecked)):
        found = reference.check_weights(path, parse_precision(target.dtype, target.declare))
        recording.append(WeightsChecked(target.label, found))
    return _pairing_with(recording, reference, target, path)


def _pairing_with(
    recording: Recording, reference: CachedReference, target: Target, weights: Path | None = None
) -> Pairing:
    """Return the planner of the reference's passes for a target that the recording has loaded.

    `weights` is the file of the target's dequantised weights. No pass is planned on them if the
    target has quantised its embedding and left it out, since that would be another model.
    """
    subject = subject_of(recording, recording.header.config.policy, target)
    precision = subject.precision.on(reference.loaded.facts.storage)
    is_whole = not precision.embedding or (subject.weights and "embedding" in subject.weights.words)
    own = str(weights) if weights and is_whole else None
    return Pairing(reference.loaded, _loaded(recording, target)[-1].info, precision, own)


def pairing_for_diagnosis(
    recording: Recording,
    reference: CachedReference,
    target: Target,
    cache: Cache,
    source: Path | None,
) -> Pairing:
    """Return the planner of the reference's passes for diagnosing a target's failures.

    It uses the target's dequantised weights if their file lies beside the recording, in the folder
    `source` that the recording was copied from, or in the cache. Otherwise it goes without. On the
    model's weights, a quantised target's noise floor is so coarse that it would hide a fault.
    """
    name = _loaded(recording, target)[-1].weights
    folders = [recording.path.parent, *filter(None, [source])]
    path = find_weights(name, folders, cache) if name else None
    return _pairing_with(recording, reference, target, path)


def _loaded(recording: Recording, target: Target) -> list[TargetLoaded]:
    return [loaded for loaded in recording.of_type(TargetLoaded) if loaded.target == target.label]
