"""Turns the halts and crashes that belong to no case into problems of the run."""

from collections.abc import Iterator, Sequence

from mm_conformance.judge.excuses import excuses_a_crash
from mm_conformance.judge.privacy import shown_log, shown_message
from mm_conformance.judge.subject import Subject
from mm_conformance.recording.entries import Crash, Halt, ReferenceLoaded, TargetLoaded
from mm_conformance.recording.file import Recording
from mm_conformance.results.case import CaseResult
from mm_conformance.results.checks import Problem

_MOMENTS = {
    "loading": "while loading",
    "warm-up": "while warming up",
    "diagnosis": "during the diagnosis",
}


def halt_problems(recording: Recording) -> Iterator[Problem]:
    """Yield a problem for each target, and for the reference, that could not start or go on.

    If a target or the reference halted several times, only its last halt is reported.
    """
    config = recording.header.config
    for halt in {halt.target: halt for halt in recording.of_type(Halt)}.values():
        text, log_tail = halt.message, halt.log_tail
        if config.is_private and _has_seen_requests(recording, halt.target):
            why, log_tail = shown_message(text, config, may_quote=halt.may_quote), ""
            if why != text:
                text = f"{halt.target or 'the reference'} could not go on: {why}"
        yield Problem("error", text, halt.target, halt.bad_input, log_tail)


def crash_problems(
    recording: Recording, subject: Subject, results: Sequence[CaseResult]
) -> Iterator[Problem]:
    """Yield a problem for each time that the target crashed outside any case.

    A crash after the last answer is left out, since it only gets a note. So is a crash during a
    warm-up on a case whose crash is a known failure.
    """
    label = subject.target.label
    known = {r.id for r in results if r.status == "xfail" and excuses_a_crash(r.id, subject)}
    for crash in recording.of_type(Crash):
        if crash.target == label and crash.during != "shutdown" and crash.case not in known:
            message, log_tail = crash.message, crash.log_tail
            if _has_seen_requests(recording, label):
                message = shown_message(message, subject.config, may_quote=crash.may_quote)
                log_tail = shown_log(log_tail, subject.config)
            text = f"{label} failed {_MOMENTS[crash.during]}: {message}"
            yield Problem("error", text, label, log_tail=log_tail)


def _has_seen_requests(recording: Recording, target: str | None) -> bool:
    """Return whether a target, or with None the reference, may have been sent a request yet.

    That is assumed once it has loaded. Targets and models can share a server, so a target also
    counts if another target has loaded, or if another model of the run has private requests.
    """
    if target is None:
        return bool(recording.of_type(ReferenceLoaded))
    return bool(recording.of_type(TargetLoaded)) or recording.header.config.beside_private_requests
