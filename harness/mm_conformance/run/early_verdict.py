"""Prints and writes a failing verdict before its diagnosis starts, so that nobody waits for it."""

from dataclasses import replace
from pathlib import Path

from mm_conformance.diagnose.failing import most_biased
from mm_conformance.judge.excuses import awaited_diagnosis
from mm_conformance.judge.serving.tally import Tallies
from mm_conformance.judge.subject import subjects
from mm_conformance.reports.files import write_reports
from mm_conformance.reports.outcome import results_of
from mm_conformance.run.scoreboard import Scoreboard
from mm_conformance.run.stopwatch import Stopwatch
from mm_conformance.settings.config import SELF_REFERENCE

UNDER_WAY = "The diagnosis had not finished when this report was written, so causes are missing."


def report_before_diagnosis(
    board: Scoreboard, out: Path, stopwatch: Stopwatch, tallies: Tallies | None = None
) -> None:
    """Write the reports of a failing run that is about to be diagnosed, and print its verdict.

    Nothing is done if the diagnosis could change any case's status, as it can for a known failure
    that names a stage or a cause. A verdict other than `fail` is never written early, since a
    target can still crash during its diagnosis.
    """
    if not _is_settled_and_due_for_diagnosis(board):
        return
    results = results_of(board.recording, tallies=tallies)
    if results.verdict != "fail":
        return
    unrecorded: dict[str, float] = {entry.phase: entry.seconds for entry in stopwatch.entries()}
    seconds = {phase: spent + unrecorded.get(phase, 0) for phase, spent in results.seconds.items()}
    early = replace(results, cautions=(UNDER_WAY, *results.cautions), seconds=seconds)
    write_reports(out, early, {"": board.recording})
    if name := board.config.name:  # The reports of several models are joined afterwards.
        whose, then = f" on {name}", " until its diagnosis ends"
    else:
        whose, then = "", ", and the diagnosis will add to them"
    board.progress.say(
        f"The verdict{whose} is fail ({results.tally}). Its reports are in {out}{then}."
    )


def _is_settled_and_due_for_diagnosis(board: Scoreboard) -> bool:
    config, is_due = board.config, False
    if config.diagnosis_seconds == 0 or config.reference == SELF_REFERENCE:
        return False
    for subject in subjects(board.recording, config.policy):
        results = board.results[subject.target.label]
        failed = [result for result in results if result.status == "fail"]
        if any(awaited_diagnosis(result.id, subject) for result in failed):
            return False
        # `stress` diagnoses failing cases, but no common bias.
        biased = not config.stress and most_biased(results, board.recording, subject)
        is_due = is_due or bool(failed or biased)
    return is_due
