"""Gives the steps that `run` and `stress` share the few things of a `Session` that each needs."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from mm_conformance.cases.model import Case
from mm_conformance.recording.file import Recording
from mm_conformance.run.investigate.investigation import investigate
from mm_conformance.run.record.recorder import record_target
from mm_conformance.run.record.target import RunningTarget, TargetFactory
from mm_conformance.run.score.cases import pairing_for_diagnosis
from mm_conformance.run.score.layers import LayerTracer
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.run.scoreboard import Scoreboard
from mm_conformance.run.session import Session
from mm_conformance.settings.target import Target


def target_factory(session: Session, recording: Recording) -> TargetFactory:
    return functools.partial(
        RunningTarget,
        session.config,
        session.progress,
        session.workers,
        session.model_files,
        session.commit,
        recording,
    )


def record(
    session: Session,
    recording: Recording,
    target: Target,
    cases: Sequence[Case],
    reference: CachedReference,
    on_case: Callable[[Case], None],
) -> None:
    record_target(
        recording,
        target,
        cases,
        reference,
        on_case,
        make_target=target_factory(session, recording),
        config=session.config,
        progress=session.progress,
    )


def compare_layers(
    session: Session,
    board: Scoreboard,
    target: Target,
    cases: Sequence[Case],
    reference: CachedReference,
) -> None:
    """Compare the target's layers on each of the scored cases, and then enter it on `board`."""
    recording = board.recording
    pairing = pairing_for_diagnosis(recording, reference, target, session.cache, None)
    running = target_factory(session, recording)(target)
    tracer = LayerTracer(recording, running, reference, pairing, session.config.case_timeout)
    try:
        for case in cases:
            session.progress.waiting_for(f"the layers of {target.label}")
            tracer.add_layers(case)
            board.enter(case, target)
        running.close()
    finally:
        running.close(at_once=True)


def diagnose(
    session: Session,
    board: Scoreboard,
    cases: Sequence[Case],
    reference: CachedReference,
    *,
    probe_targets: bool,
    source: Path | None = None,
) -> None:
    investigate(
        board.recording,
        board.results,
        cases,
        reference,
        probe_targets=probe_targets,
        make_target=target_factory(session, board.recording),
        config=session.config,
        cache=session.cache,
        progress=session.progress,
        out=session.out,
        source=source,
    )
