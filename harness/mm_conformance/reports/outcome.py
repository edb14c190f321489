"""Turns a recording into complete `Results`, from which reports and comparisons are made."""

from collections.abc import Sequence
from dataclasses import replace

from mm_conformance.diagnose.findings import assess
from mm_conformance.recording.file import Recording
from mm_conformance.reports import repeat
from mm_conformance.reports.tested import cautions_about, tested_in
from mm_conformance.results.case import CaseResult
from mm_conformance.results.checks import Problem
from mm_conformance.results.run import Results
from mm_conformance.settings.policy import Policy


def results_of(
    recording: Recording, policy: Policy | None = None, stopped_by: Sequence[Problem] = ()
) -> Results:
    """Judge and diagnose a recording, and add what was tested and the commands that repeat it.

    No engine runs, since the diagnosis uses only recorded evidence. The policy is the recording's
    own by default. `stopped_by` holds what cut the run short, such as an interruption, which the
    recording does not know of.
    """
    config = recording.header.config
    policy = policy or config.policy
    results, commands = assess(recording, policy), repeat.target_commands(recording, policy)

    def case_with_commands(case: CaseResult) -> CaseResult:
        command = repeat.for_the_case(commands[case.target], case, config)
        return replace(case, repeat=command, further=repeat.further(command, case, config))

    def problem_with_command(problem: Problem) -> Problem:
        command = commands.get(problem.target or config.targets[0].label)
        return replace(problem, repeat=command and repeat.for_the_run(command, config))

    return replace(
        results,
        cases=tuple(map(case_with_commands, results.cases)),
        problems=tuple(map(problem_with_command, (*stopped_by, *results.problems))),
        findings=tuple(replace(f, example=case_with_commands(f.example)) for f in results.findings),
        cautions=(*results.cautions, *cautions_about(recording)),
        complete=results.complete and not stopped_by,
        tested=tested_in(recording),
    )
