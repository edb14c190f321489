"""Puts every case to a target, and records what comes back."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from mm_conformance.cases.model import Case
from mm_conformance.cases.queries import build_query
from mm_conformance.config import SELF_REFERENCE, Config, Target
from mm_conformance.errors import ConformanceError, InputError
from mm_conformance.judge.case import failure_of, latest, skip_reason
from mm_conformance.judge.excuses import excuses_a_crash
from mm_conformance.judge.subject import subject_of
from mm_conformance.media.blank import blanked
from mm_conformance.protocol.engine import TOP_K, EngineInfo
from mm_conformance.protocol.precision import parse_precision
from mm_conformance.protocol.query import Media, Message, Query
from mm_conformance.recording.entries import Answered, Failure, Halt, TargetLoaded
from mm_conformance.recording.file import Recording
from mm_conformance.recording.manifest import Manifest, difference, of_weights
from mm_conformance.recording.provenance import manifest_of
from mm_conformance.run.dates import today_in_utc
from mm_conformance.run.record.target import AnotherEngine, RunningTarget
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.run.session import MOST_FAILURES_IN_A_ROW, Session, timed
from mm_conformance.worker.client import WorkerError


def raw_queries(case: Case, engine: str) -> list[Query]:
    return [build_query(case, request, engine) for request in case.requests]


def with_embeddings(
    case: Case, queries: Sequence[Query], send: str, embed: Callable[[Media, Query], Any]
) -> list[Query]:
    """With `embed`'s output for each asset that is sent so."""
    return [
        replace(
            query,
            media=tuple(
                replace(item, embeddings=embed(item, query)) if asset.send == send else item
                for asset, item in zip(request.assets, query.media, strict=True)
            ),
        )
        for request, query in zip(case.requests, queries, strict=True)
    ]


def target_queries(
    case: Case, engine: str, reference: CachedReference, target: EngineInfo | None = None
) -> list[Query]:
    """All that the target is sent, but for its own embeddings."""
    embed = functools.partial(reference.embed, target=target)
    return with_embeddings(case, raw_queries(case, engine), "embeddings", embed)


def record_target(
    session: Session,
    recording: Recording,
    target: Target,
    cases: Sequence[Case],
    reference: CachedReference,
    on_case: Callable[[Case], None],
) -> None:
    """`on_case` is told of each case that the target is done with. The target ends before this.

    It is started even with no case left, or resuming would give an old verdict for a new engine.
    """
    config = session.config
    pending = {case.id: _attempts_left(recording, case, target, config.repeat) for case in cases}
    todo = [case for case in cases if pending[case.id]]
    is_resumed = any(each.target == target.label for each in recording.of_type(TargetLoaded))
    top_k = max(TOP_K, config.policy.top_k, *(case.top_k or 0 for case in cases))
    running = RunningTarget(session, recording, target, top_k)
    with timed(recording, "target"):
        try:
            if todo or is_resumed:
                _announce(session, recording, running, todo)
            for case in cases:
                if not pending[case.id]:
                    on_case(case)
            if todo:
                _warm_up(session, running, todo[0])
                session.progress.begin(target.label, len(todo))
            subject, failures = subject_of(recording, config.policy, target), 0
            for case in todo:
                for attempt in pending[case.id]:
                    if not running.is_loaded:
                        _warm_up(session, running, case)
                    entry = _attempt(running, case, attempt, reference, config)
                    if isinstance(entry, Answered):
                        entry = replace(entry, date=recording.header.date, asked_on=today_in_utc())
                    recording.append(entry)
                    is_news = not excuses_a_crash(case.id, subject)
                    failures = 0 if running.is_loaded else failures + is_news
                    if failures >= MOST_FAILURES_IN_A_ROW and case is not todo[-1]:
                        raise WorkerError("other", f"it failed {failures} times in a row")
                session.progress.advance(case.id)
                on_case(case)
            running.close()
        except WorkerError as error:
            usage = error.kind == "usage"
            text = str(error) if usage else f"{target.label} could not go on: {error}"
            if not error.is_fatal:  # That is in the recording already.
                recording.append(Halt(target.label, text, usage, error.log_tail))
            if not todo:
                raise (InputError if usage else ConformanceError)(text) from None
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
        and not failure_of("target", entries, target.label, attempt)
    ]


def _announce(
    session: Session, recording: Recording, running: RunningTarget, cases: Sequence[Case]
) -> None:
    target = running.target
    try:
        info = running.load()
    except AnotherEngine as other:
        raise _changed_since(recording, target, other.field) from None
    try:
        quantised = parse_precision(target.dtype, target.declare).weight_bits
        weights = running.save_weights() if quantised else None
    except WorkerError as error:
        if error.is_fatal:
            running.record_crash("loading", error)
        raise
    manifest = (running.loaded.manifest or Manifest()) | of_weights(target.label, weights)
    if found := difference(manifest_of(recording), manifest, "target"):
        raise _changed_since(recording, target, found.field)
    recording.append(replace(running.loaded, weights=weights, manifest=manifest))
    for text in dict.fromkeys(text for case in cases for text in _inabilities(info, case)):
        session.progress.say(f"{target.label}: {text}")


def _changed_since(recording: Recording, target: Target, field: str) -> InputError:
    return InputError(
        f"--resume: {target.label}'s model, device or versions have changed since {recording.path} "
        f"was begun. What differs is {field}. Undo that change, or run again without --resume."
    )


def _inabilities(info: EngineInfo, case: Case) -> Iterator[str]:
    for modality in sorted(case.modalities & set(info.lacks)):
        yield f"{info.lacks[modality]}. To skip such cases, pass --lacks {modality}."
    if case.sends_embeddings and not info.takes_embeddings:
        yield "this engine takes no embeddings. Leave such cases out with --only or --tag."
    elif case.sends("own-embeddings") and not info.gives_embeddings:
        yield "this engine gives no embeddings of its own. Leave such cases out with --exclude."


def _warm_up(session: Session, running: RunningTarget, case: Case) -> None:
    """So that no case's time holds the engine's first-call work."""
    info, policy = running.load(), session.config.policy
    query, borrowed_from = Query((Message("user", ("Hello.",)),), max_tokens=2), None
    # On a CPU an encoder takes seconds, which is worth it only where time is judged.
    budgeted = policy.max_latency or policy.max_first_token or policy.min_tokens_per_second
    if budgeted or info.device != "cpu":
        first = build_query(case, case.requests[0], running.target.engine_name)
        query = replace(first, media=tuple(map(blanked, first.media)), max_tokens=2)
        borrowed_from = case.id
    try:
        running.generate([query])
    except WorkerError as error:  # No case asked for this request, so the run is charged for it.
        if error.is_fatal:
            running.record_crash("warming up", error, borrowed_from)
    running.load()


def _attempt(
    running: RunningTarget, case: Case, attempt: int, reference: CachedReference, config: Config
) -> Answered | Failure:
    label, engine = running.target.label, running.target.engine_name
    for text in _inabilities(running.load(), case):
        return Failure(case.id, label, attempt, "target", "refusal", text)
    try:
        queries = target_queries(case, engine, reference, running.load())
    except WorkerError as error:
        return Failure(case.id, label, attempt, "reference", error.kind, str(error), error.log_tail)
    try:
        queries = with_embeddings(case, queries, "own-embeddings", running.embed)
        answered = Answered(case.id, label, attempt, (), 0.0)
        for batch in _batches(case, queries):
            generated = running.generate(batch)
            answers, seconds = (
                answered.answers + generated.answers,
                answered.seconds + generated.seconds,
            )
            answered = replace(answered, answers=answers, seconds=seconds)
        if config.reference == SELF_REFERENCE and case.sends_embeddings:
            batches = _batches(case, raw_queries(case, engine))
            raw = tuple(answer for batch in batches for answer in running.generate(batch).answers)
            answered = replace(answered, on_raw_media=raw)
    except WorkerError as error:
        return Failure(case.id, label, attempt, "target", error.kind, str(error), error.log_tail)
    return answered


def _batches(case: Case, queries: list[Query]) -> list[list[Query]]:
    return [[query] for query in queries] if case.sequential else [queries]
