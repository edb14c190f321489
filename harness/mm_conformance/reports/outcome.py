"""Turns a recording into complete `Results`, from which reports and comparisons are made."""

from collections.abc import Sequence
from dataclasses import replace

from mm_conformance.cases.schedule_file import file_name
from mm_conformance.diagnose.findings import assess
from mm_conformance.judge.serving.tally import Tallies
from mm_conformance.recording.file import Recording
from mm_conformance.reports import repeat
from mm_conformance.reports.tested import cautions_about, tested_in
from mm_conformance.results.case import CaseResult
from mm_conformance.results.checks import Problem
from mm_conformance.results.run import Results
from mm_conformance.settings.policy import SERVING, Policy


def results_of(
    recording: Recording,
    policy: Policy | None = None,
    stopped_by: Sequence[Problem] = (),
    tallies: Tallies | None = None,
) -> Results:
    """Judge and diagnose a recording, and add what was tested and the commands that repeat it.

    No engine runs, since the diagnosis uses only recorded evidence. The policy is the recording's
    own by default. `stopped_by` holds what cut the run short, such as an interruption, which the
    recording does not know of. For a run of `stress`, a caller that already has the `tallies` under
    this policy may pass them.
    """
    config = recording.header.config
    policy = policy or config.policy
    results = assess(recording, policy, tallies)
    commands = repeat.target_commands(recording, policy, "stress" if config.stress else "run")
    serving = {
        each.target: replace(
            each, schedule_file=str(recording.path.parent / file_name(each.schedule))
        )
        if each.schedule
        else each
        for each in results.serving
    }
    without_load = repeat.target_commands(recording, policy, "run")

    def case_with_commands(case: CaseResult) -> CaseResult:
        if case.target not in commands:
            return case
        if config.stress and not repeat.needs_no_load(case):
            saved = serving[case.target] if case.stage == SERVING else None
            command = repeat.under_load(commands[case.target], recording, case.id, saved)
            more = repeat.under_load(commands[case.target], recording, case.id, None)
            is_late = case.inquiry.is_out_of_time
            further = repeat.with_more_time(more, recording) if is_late else None
            return replace(case, repeat=command, further=further)
        command = repeat.for_the_case(without_load[case.target], case, config)
        return replace(case, repeat=command, further=repeat.further(command, case, recording))

    def problem_with_command(problem: Problem) -> Problem:
        command = commands.get(problem.target or config.targets[0].label)
        if command and config.stress:
            return replace(problem, repeat=repeat.under_load(command, recording, None, None))
        return replace(problem, repeat=command and repeat.for_the_run(command, config))

    return replace(
        results,
        cases=tuple(map(case_with_commands, results.cases)),
        problems=tuple(map(problem_with_command, (*stopped_by, *results.problems))),
        findings=tuple(replace(f, example=case_with_commands(f.example)) for f in results.findings),
        cautions=(*results.cautions, *cautions_about(recording)),
        complete=results.complete and not stopped_by,
        tested=tested_in(recording),
        serving=tuple(serving.values()),
    )
