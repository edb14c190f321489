"""The order of the steps that a run of `stress` takes in place of putting each case once."""

import time
from collections.abc import Sequence
from pathlib import Path

from mm_conformance.cases.model import Case
from mm_conformance.diagnose.budget import budget_seconds
from mm_conformance.diagnose.findings import assess
from mm_conformance.diagnose.serving.explanation import Explanation
from mm_conformance.judge.serving.tally import Tallies, Tally, tallies_of
from mm_conformance.recording.file import Recording
from mm_conformance.reports.progress import Progress
from mm_conformance.run import steps
from mm_conformance.run.plan import Plan
from mm_conformance.run.score.cases import ScoringQueue
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.run.scoreboard import Scoreboard
from mm_conformance.run.session import Session
from mm_conformance.run.stopwatch import Stopwatch
from mm_conformance.run.stress.investigation import shrink_failure
from mm_conformance.run.stress.recorder import sender_for, serve_schedule
from mm_conformance.run.stress.rescoring import score_schedules, scorer_for
from mm_conformance.settings.target import Target

# Of the cases that fail without any load, the ordinary diagnosis takes so many, up to this size.
_MOST_QUIET_CASES, _MOST_QUIET_REQUESTS = 8, 8


def serve(
    session: Session,
    recording: Recording,
    plan: Plan,
    reference: CachedReference,
    modalities: tuple[str, ...],
) -> None:
    """Put the schedule to each target in turn. `modalities` are those that the model takes."""
    config, make_target = session.config, steps.target_factory(session, recording)
    for target in config.targets:
        sender = sender_for(recording, target, plan.cases, reference, make_target, config)
        serve_schedule(
            recording, sender, plan, modalities, config=config, progress=session.progress
        )


def score(
    session: Session,
    board: Scoreboard,
    cases: Sequence[Case],
    reference: CachedReference,
    stopwatch: Stopwatch,
    source: Path | None = None,
) -> Tallies:
    """Score and judge all that was served, show each case's verdict, and return the tallies.

    `source` is the folder that the recording was copied from, if any.
    """
    recording, config = board.recording, session.config
    with stopwatch.timing("reference"):
        score_schedules(
            recording,
            cases,
            reference,
            config=config,
            cache=session.cache,
            progress=session.progress,
            source=source,
        )
    tallies, by_id = tallies_of(recording, config.policy), {case.id: case for case in cases}
    for result in assess(recording, config.policy, tallies).cases:
        if result.finished or result.status == "fail":
            board.show(by_id[result.id], result)
    return tallies


def diagnose(
    session: Session,
    board: Scoreboard,
    tallies: Tallies,
    cases: Sequence[Case],
    reference: CachedReference,
) -> None:
    """Shrink each target's failure, and give what fails without any load the ordinary diagnosis.

    All targets share one budget of time for shrinking. The ordinary diagnosis has as much again.
    """
    recording, config = board.recording, session.config
    if not (budget := budget_seconds(config, recording)):
        return
    deadline, quiet = time.monotonic() + budget, dict[str, list[Case]]()
    for target in config.targets:
        tally = tallies[target.label]
        red = {result.id for result in board.results[target.label] if result.is_red}
        red |= {s.case for s in tally.serving.timeline if s.ending in ("crashed", "hung")}
        if not (mishaps := [each for each in tally.mishaps if each.arrival.case in red]):
            continue
        session.progress.loading(f"the diagnosis of {target.label}")
        session.progress.begin(f"shrinking on {target.label}", 0)
        make_target = steps.target_factory(session, recording)
        sender = sender_for(recording, target, cases, reference, make_target, config)
        scorer = scorer_for(recording, target, cases, reference, config, session.cache)
        shrunk = shrink_failure(
            recording, tally, mishaps, sender, scorer, deadline=deadline, progress=session.progress
        )
        recording.append(shrunk)
        quiet[target.label] = _failing_without_load(Explanation(tally, shrunk), tally, cases)
    _diagnose_without_load(session, recording, quiet, cases, reference)


def _failing_without_load(
    explanation: Explanation, tally: Tally, cases: Sequence[Case]
) -> list[Case]:
    """Return a few small cases that have a wrong answer even to a request that is sent alone."""
    alone = explanation.shrunk.wrong_alone if explanation.shrunk else ()
    wrong = (each.arrival for each in tally.mishaps if each.is_wrong and each.arrival.key in alone)
    ids = {arrival.case for arrival in wrong if not explanation.needs_load(arrival)}
    small = [
        case for case in cases if case.id in ids and len(case.requests) <= _MOST_QUIET_REQUESTS
    ]
    return small[:_MOST_QUIET_CASES]


def _diagnose_without_load(
    session: Session,
    recording: Recording,
    quiet: dict[str, list[Case]],
    cases: Sequence[Case],
    reference: CachedReference,
) -> None:
    """Put the `quiet` cases of each target to it as `run` does, and diagnose their failures."""
    config = session.config
    board = Scoreboard(recording, config, Progress(None))
    queue = ScoringQueue(recording, reference, config, session.cache, board.enter)

    def ask(target: Target, own: Sequence[Case]) -> None:
        steps.record(session, recording, target, own, reference, lambda c: queue.add(c, target))

    for target in config.targets:
        if own := quiet.get(target.label):
            ask(target, own)
    queue.work()
    steps.diagnose(session, board, cases, reference, probe_targets=True)
