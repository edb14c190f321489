"""Puts every case to a target, and records what comes back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from mm_conformance.cases.model import Case
from mm_conformance.cases.queries import build_query
from mm_conformance.config import SELF_REFERENCE, Config, Target
from mm_conformance.engines.protocol import TOP_K, EngineInfo
from mm_conformance.engines.worker.client import WorkerError
from mm_conformance.errors import ConformanceError, InputError
from mm_conformance.judge.case import latest, skip_reason
from mm_conformance.media.blank import blanked
from mm_conformance.precision import parse_precision
from mm_conformance.query import Message, Query
from mm_conformance.recording.entries import Answered, Failure, Halt, TargetLoaded
from mm_conformance.recording.file import Recording
from mm_conformance.recording.merging import target_traits
from mm_conformance.run.reference import CachedReference
from mm_conformance.run.session import MOST_FAILURES_IN_A_ROW, Session, timed
from mm_conformance.run.target import RunningTarget


def sends_embeddings(case: Case) -> bool:
    return any(a.send == "embeddings" for request in case.requests for a in request.assets)


def raw_queries(case: Case, engine: str) -> list[Query]:
    return [build_query(case, request, engine) for request in case.requests]


def target_queries(case: Case, engine: str, reference: CachedReference) -> list[Query]:
    return [
        replace(
            query,
            media=tuple(
                replace(item, embeddings=reference.embed(item, query))
                if asset.send == "embeddings"
                else item
                for asset, item in zip(request.assets, query.media, strict=True)
            ),
        )
        for request, query in zip(case.requests, raw_queries(case, engine), strict=True)
    ]


def record_target(
    session: Session,
    recording: Recording,
    target: Target,
    cases: Sequence[Case],
    reference: CachedReference,
    on_case: Callable[[Case], None],
) -> None:
    """`on_case` is told of each case that the target is done with. The target ends before this."""
    config = session.config
    pending = {case.id: _attempts_left(recording, case, target, config.repeat) for case in cases}
    todo = [case for case in cases if pending[case.id]]
    for case in cases:
        if not pending[case.id]:
            on_case(case)
    top_k = max(TOP_K, config.policy.top_k, *(case.top_k or 0 for case in cases))
    running = RunningTarget(session, target, recording.header.model_identity, top_k)
    if not todo:
        _check_still_the_same(recording, running)
        return
    with timed(recording, "target"):
        try:
            _announce(session, recording, running, todo)
            session.progress.begin(target.label, len(todo))
            failures = 0
            for case in todo:
                for attempt in pending[case.id]:
                    if not running.is_loaded:
                        _warm_up(session, running, case)
                    entry = _attempt(running, case, attempt, reference, config)
                    recording.append(entry)
                    failures = 0 if running.is_loaded else failures + 1
                    if failures >= MOST_FAILURES_IN_A_ROW and case is not todo[-1]:
                        raise WorkerError("crash", f"it failed {failures} times in a row")
                session.progress.advance(case.id)
                on_case(case)
            running.close()
        except WorkerError as error:
            usage = error.kind == "usage"
            text = str(error) if usage else f"{target.label} could not go on: {error}"
            recording.append(Halt(target.label, text, usage, error.log_tail))
        finally:
            running.close(at_once=True)


def _attempts_left(recording: Recording, case: Case, target: Target, repeat: int) -> list[int]:
    """A crash is not tried again on resuming, since a retry must not turn it into a pass."""
    if skip_reason(case, target, None):
        return []
    entries = recording.entries_of(case.id)
    return [
        attempt
        for attempt in range(repeat)
        if not latest(entries, Answered, target.label, attempt)
        and not (
            (failed := latest(entries, Failure, target.label, attempt)) and failed.side == "target"
        )
    ]


def _announce(
    session: Session, recording: Recording, running: RunningTarget, cases: Sequence[Case]
) -> None:
    target, info = running.target, running.load()
    quantised = parse_precision(target.dtype, target.declare).weight_bits
    weights = running.save_weights() if quantised else None
    _refuse_another_target(recording, running)
    recording.append(TargetLoaded(target.label, running.identity, info, weights))
    for text in dict.fromkeys(text for case in cases for text in _inabilities(info, case)):
        session.progress.say(f"{target.label}: {text}")
    _warm_up(session, running, cases[0])


def _check_still_the_same(recording: Recording, running: RunningTarget) -> None:
    """With no case left to run, resuming would give an old verdict for a new engine."""
    try:
        _refuse_another_target(recording, running)
        running.close()
    except WorkerError as error:
        raise ConformanceError(f"{running.target.label} no longer starts: {error}") from None
    finally:
        running.close(at_once=True)


def _refuse_another_target(recording: Recording, running: RunningTarget) -> None:
    label = running.target.label
    for earlier in recording.of_type(TargetLoaded):
        if earlier.target != label:
            continue
        info = running.load()
        if target_traits(earlier) != target_traits(TargetLoaded(label, running.identity, info)):
            raise InputError(
                f"--resume: {label}'s model, device or versions have changed since "
                f"{recording.path} was begun. Run again without --resume."
            )


def _inabilities(info: EngineInfo, case: Case) -> Iterator[str]:
    for modality in sorted(case.modalities & set(info.lacks)):
        yield f"{info.lacks[modality]}. To skip such cases, pass --lacks {modality}."
    if sends_embeddings(case) and not info.takes_embeddings:
        yield "this engine takes no embeddings. Leave such cases out with --only or --tag."


def _warm_up(session: Session, running: RunningTarget, case: Case) -> None:
    """So that no case's time holds the engine's first-call work."""
    info, policy = running.load(), session.config.policy
    query = Query((Message("user", ("Hello.",)),), max_tokens=2)
    # On a CPU an encoder takes seconds, which is worth it only where time is judged.
    budgeted = policy.max_latency or policy.max_first_token or policy.min_tokens_per_second
    if budgeted or info.device != "cpu":
        first = build_query(case, case.requests[0], running.target.engine_name)
        query = replace(first, media=tuple(map(blanked, first.media)), max_tokens=2)
    try:
        running.generate([query])
    except WorkerError as error:  # No case asked for this request, so none is charged for it.
        if error.is_fatal:
            session.progress.say(f"{running.target.label} failed while warming up: {error}")
    running.load()


def _attempt(
    running: RunningTarget, case: Case, attempt: int, reference: CachedReference, config: Config
) -> Answered | Failure:
    label, engine = running.target.label, running.target.engine_name
    for text in _inabilities(running.load(), case):
        return Failure(case.id, label, attempt, "target", "refusal", text)
    try:
        queries = target_queries(case, engine, reference)
    except WorkerError as error:
        return Failure(case.id, label, attempt, "reference", error.kind, str(error), error.log_tail)
    try:
        answered = Answered(case.id, label, attempt, (), 0.0)
        for batch in _batches(case, queries):
            generated = running.generate(batch)
            answers, seconds = (
                answered.answers + generated.answers,
                answered.seconds + generated.seconds,
            )
            answered = replace(answered, answers=answers, seconds=seconds)
        if config.reference == SELF_REFERENCE and sends_embeddings(case):
            batches = _batches(case, raw_queries(case, engine))
            raw = tuple(answer for batch in batches for answer in running.generate(batch).answers)
            answered = replace(answered, on_raw_media=raw)
    except WorkerError as error:
        return Failure(case.id, label, attempt, "target", error.kind, str(error), error.log_tail)
    return answered


def _batches(case: Case, queries: list[Query]) -> list[list[Query]]:
    return [[query] for query in queries] if case.sequential else [queries]
