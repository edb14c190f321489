"""Gives the steps that `run` and `stress` share the few things of a `Session` that each needs."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from mm_conformance.cases.model import Case
from mm_conformance.recording.file import Recording
from mm_conformance.run.investigate.investigation import investigate
from mm_conformance.run.record.recorder import record_target
from mm_conformance.run.record.target import RunningTarget, TargetFactory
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
