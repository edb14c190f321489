"""Puts every case to a target, and records what comes back."""

import secrets
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mm_conformance.cases.model import Case
from mm_conformance.errors import ConformanceError, InputError
from mm_conformance.judge.attempt import lacking_parameter, skip_reason
from mm_conformance.judge.excuses import awaited_diagnosis, excuses_a_crash
from mm_conformance.judge.privacy import shown_message
from mm_conformance.judge.subject import Subject, subject_of
from mm_conformance.media.blank import blanked
from mm_conformance.protocol.engine import TOP_K, Answer, EngineInfo
from mm_conformance.protocol.precision import parse_precision
from mm_conformance.protocol.query import Query
from mm_conformance.recording.attempts import attempt_count, failure_of, latest
from mm_conformance.recording.differences import difference
from mm_conformance.recording.entries import Answered, Failure, Halt, TargetLoaded
from mm_conformance.recording.file import Recording
from mm_conformance.recording.manifest import of_weights
from mm_conformance.reports.progress import Progress
from mm_conformance.run.dates import today_in_utc
from mm_conformance.run.record.queries import raw_queries, target_queries, with_embeddings
from mm_conformance.run.record.target import AnotherEngine, RunningTarget, TargetFactory
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.run.stopwatch import timed
from mm_conformance.run.workers import MOST_FAILURES_IN_A_ROW
from mm_conformance.settings.config import SELF_REFERENCE, Config
from mm_conformance.settings.target import Target
from mm_conformance.worker.client import WorkerError


def record_target(
    recording: Recording,
    target: Target,
    cases: Sequence[Case],
    reference: CachedReference,
    on_case: Callable[[Case], None],
    *,
    make_target: TargetFactory,
    config: Config,
    progress: Progress,
) -> None:
    """Put each unanswered case to one target, and append the outcomes to the recording.

    `on_case` is called for each case that the target is done with, also in an earlier run. The
    target's process has ended when this function returns. A resumed target is started even with no
    case left, since a changed engine must not get the old engine's verdict.

    If the target cannot start, or fails too often in a row, the recording gets a `Halt` or a
    `Crash` and the remaining cases stay unanswered. Such a failure is raised only if no case was
    left to ask. Raise `InputError` if a resumed target is not the engine that was recorded.
    """
    todo = [case for case in cases if _next_attempt(recording, case, target) is not None]
    is_resumed = any(each.target == target.label for each in recording.of_type(TargetLoaded))
    top_k = max((logprobs_needed(case, config) for case in cases), default=TOP_K)
    running = make_target(target, top_k)
    with timed(recording, "target"):
        try:
            if todo or is_resumed:
                start_and_record(recording, running, todo, progress)
            waiting = {case.id for case in todo}
            for case in (case for case in cases if case.id not in waiting):
                on_case(case)
            subject, failures = subject_of(recording, config.policy, target), 0
            if todo:
                progress.begin(target.label, len(todo))
            for case in _in_order(todo, running, subject):
                salt = None
                waiting.remove(case.id)
                while (attempt := _next_attempt(recording, case, target)) is not None:
                    blank = Answered(case.id, target.label, attempt, (), 0.0)
                    blank = replace(blank, date=recording.header.date, asked_on=today_in_utc())
                    entry = _attempt(running, case, blank, reference, config, salt)
                    recording.append(entry)
                    # An engine's first answer is not timed, but the next attempt is. A salt keeps
                    # the engine's caches from making that attempt faster.
                    salt = (
                        secrets.token_hex(8)
                        if isinstance(entry, Answered) and entry.is_first
                        else None
                    )
                    if isinstance(entry, Failure) and entry.side == "reference":
                        break  # Without the reference's embeddings there is nothing to send.
                    is_news = not excuses_a_crash(case.id, subject)
                    failures = 0 if running.is_loaded else failures + is_news
                    if failures >= MOST_FAILURES_IN_A_ROW and waiting:
                        raise WorkerError("other", f"it failed {failures} times in a row")
                progress.advance(case.id)
                on_case(case)
            running.close()
        except WorkerError as error:
            give_up(recording, target, error, config, raises=not todo)
        finally:
            running.close(at_once=True)


def give_up(
    recording: Recording, target: Target, error: WorkerError, config: Config, *, raises: bool
) -> None:
    """Record that the target cannot go on. With `raises`, also raise an error that says so."""
    usage = error.kind == "usage"
    prefix = "" if usage else f"{target.label} could not go on: "
    if not error.is_fatal:  # A crash or timeout is in the recording already.
        text = f"{prefix}{error}"
        recording.append(Halt(target.label, text, usage, error.log_tail, error.may_quote))
    if raises:
        why = shown_message(str(error), config, may_quote=error.may_quote)
        raise (InputError if usage else ConformanceError)(prefix + why) from None


def _in_order(cases: Sequence[Case], running: RunningTarget, subject: Subject) -> Iterator[Case]:
    """Yield the cases in order, but put off known failures while the engine has not answered yet.

    A known failure is excused, so as an engine's first case it would hide a fault that only a first
    answer has.
    """
    left = deque(cases)
    while left:
        plain = (n for n, case in enumerate(left) if awaited_diagnosis(case.id, subject) is None)
        index = 0 if running.has_answered else next(plain, 0)
        yield left[index]
        del left[index]


def _next_attempt(recording: Recording, case: Case, target: Target) -> int | None:
    """Return the number of the next attempt that the case needs on the target, or None if none.

    Attempts count from 0. An attempt on which the target crashed, hung or refused is not made again
    on resuming, since a retry must not turn a crash into a pass. A case that is skipped on this
    target needs no attempt.
    """
    if skip_reason(case, target, None):
        return None
    entries, label = recording.entries_of(case.id), target.label
    for n in range(attempt_count(entries, label, recording.header.config.repeat)):
        if not latest(entries, Answered, label, n) and not failure_of("target", entries, label, n):
            return n
    return None


def logprobs_needed(case: Case, config: Config) -> int:
    """Return how many top logprobs a step needs: `TOP_K`, or more if the policy or case asks so."""
    return max(TOP_K, config.policy.top_k, case.top_k or 0)


def start_and_record(
    recording: Recording, running: RunningTarget, cases: Sequence[Case], progress: Progress
) -> None:
    """Start the target, record what has loaded, and warn of cases that the engine cannot take.

    A target with declared quantised weights is also asked to save them beside the recording. Raise
    `InputError` if a resumed recording was begun with a different engine.
    """
    target = running.target
    try:
        info = running.load()
    except AnotherEngine as other:
        raise _changed_since(recording, target, other.what) from None
    try:
        quantised = parse_precision(target.dtype, target.declare).weight_bits
        weights = running.save_weights() if quantised else None
    except WorkerError as error:
        if error.is_fatal:
            running.record_crash("loading", error)
        raise
    manifest = running.loaded.manifest | of_weights(target.label, weights)
    if found := difference(recording.manifest, manifest, "target"):
        raise _changed_since(recording, target, found.what)
    recording.append(replace(running.loaded, weights=weights, manifest=manifest))
    for text in dict.fromkeys(text for case in cases for text in inabilities(info, case)):
        progress.say(f"{target.label}: {text}")


def _changed_since(recording: Recording, target: Target, what: str) -> InputError:
    return InputError(
        f"--resume: {target.label}'s model, device or versions have changed since {recording.path} "
        f"was begun. What differs is {what}. Undo that change, or run again without --resume."
    )


def inabilities(info: EngineInfo, case: Case) -> Iterator[str]:
    """Yield a message for each need of the case that the engine cannot meet.

    The needs are the case's modalities, taking or giving embeddings, and its sampling parameters.
    """
    for modality in sorted(case.modalities & set(info.lacks)):
        yield f"{info.lacks[modality]}. To skip such cases, pass --lacks {modality}."
    if case.sends_embeddings and not info.takes_embeddings:
        yield "this engine takes no embeddings. Leave such cases out with --only or --tag."
    elif case.sends("own-embeddings") and not info.gives_embeddings:
        yield "this engine gives no embeddings of its own. Leave such cases out with --exclude."
    if case.samplings and not info.sampler:
        yield (
            "this engine only decodes greedily, so it cannot be asked for `sampling`. A plugin "
            "that has a sampler says so in `EngineInfo.sampler`."
        )
    elif lacking := lacking_parameter(case, info):
        remedy = "are skipped" if case.skip_if_unsupported else 'need "skip_if_unsupported": true'
        yield f"{lacking}. Such cases {remedy}."


def _attempt(
    running: RunningTarget,
    case: Case,
    blank: Answered,
    reference: CachedReference,
    config: Config,
    cache_salt: str | None,
) -> Answered | Failure:
    """Put the case to the target once, and return the entry with its answers or its failure.

    `blank` is an entry without answers, to be filled. A `cache_salt` keeps the engine from reusing
    what an earlier attempt left in its caches. Under `--reference self`, the target also answers
    the raw media and blank media. The failure is the reference's if the reference cannot make the
    case's embeddings.
    """
    info, engine = running.load(), running.target.engine_name
    place = case.id, blank.target, blank.attempt
    for text in inabilities(info, case):
        return Failure(*place, "target", "refusal", text, may_quote=False)
    try:
        queries = target_queries(case, engine, reference, info)
    except WorkerError as error:
        details = error.kind, str(error), error.log_tail
        return Failure(*place, "reference", *details, may_quote=error.may_quote)
    queries = [replace(query, cache_salt=cache_salt) for query in queries]
    answered = replace(blank, is_first=not running.has_answered)
    answered = replace(answered, start=running.start if case.samplings else "")

    def ask(asked: list[Query], field: str) -> None:
        nonlocal answered
        for batch in _batches(case, asked):
            generated = running.generate(batch)
            width, choices = logprobs_needed(case, config), map(_choices, generated.answers)
            answers = (narrowed(a, width, running.top_k) for own in choices for a in own)
            changes: dict[str, Any] = {field: (*getattr(answered, field), *answers)}
            if field == "answers":
                changes["seconds"] = answered.seconds + generated.seconds
                (counts := Counter(answered.counts)).update(generated.counts)
                changes["counts"] = dict(counts)
            answered = replace(answered, **changes)

    try:
        ask(with_embeddings(case, queries, "own-embeddings", running.embed), "answers")
        if config.reference == SELF_REFERENCE and case.sends_embeddings:
            raw = raw_queries(case, engine)
            ask(raw, "on_raw_media")
            ask([replace(q, media=tuple(map(blanked, q.media))) for q in raw], "on_blank_media")
    except WorkerError as error:
        details, so_far = (error.kind, str(error), error.log_tail), answered.answers and answered
        return Failure(*place, "target", *details, so_far or None, error.may_quote)
    return answered


def narrowed(answer: Answer, width: int, asked: int) -> Answer:
    """Return the answer with only its best `width` logprobs at each step.

    The engine was asked for `asked` logprobs, which is the most that any case of the run needs.
    `width` is what this answer's case needs. An answer is left whole if that is all of its
    logprobs, or if any logprob is not finite.
    """
    if width >= min(asked, answer.top_k) or not np.isfinite(answer.top_logprobs).all():
        return answer
    best = np.argsort(-answer.top_logprobs, axis=1, kind="stable")[:, :width]
    ids = np.take_along_axis(answer.top_ids, best, 1)
    return replace(
        answer, top_ids=ids, top_logprobs=np.take_along_axis(answer.top_logprobs, best, 1)
    )


def _batches(case: Case, queries: list[Query]) -> list[list[Query]]:
    """Return the calls that ask for the case's answers. One query asks for all its `n` answers."""
    sent = [
        query for query, request in zip(queries, case.requests, strict=True) if not request.choice
    ]
    return [[query] for query in sent] if case.sequential else [sent]


def _choices(answer: Answer) -> list[Answer]:
    """Return an answer and its `others`, as many as its `sampling` asked for.

    The first answer stands in for any that are missing. The check `n` fails them all.
    """
    first, count = replace(answer, others=()), answer.sampling.n if answer.sampling else 1
    return [first, *answer.others, *[first] * count][:count]
