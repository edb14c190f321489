"""What every report of a red run begins with, after its headline."""

from dataclasses import dataclass

from mm_conformance.judge.verdicts import Finding, Problem, Results
from mm_conformance.reports.context import Context


@dataclass(frozen=True)
class Opening:
    where: str
    repeat: str | None


def remarks(results: Results) -> list[Finding | Problem]:
    """Those that give the run its verdict come first, and of these the one that tells most."""
    # The example of a bias says less than its problem does, unless it has a stage.
    telling = [f for f in results.findings if f.example.status in ("fail", "xpass") or f.stage]
    others = [f for f in results.findings if all(f is not each for each in telling)]
    problems = sorted(results.problems, key=lambda problem: problem.verdict != "fail")
    return [*telling, *problems, *others]


def opening(results: Results, context: Context) -> Opening | None:
    first = next(iter(remarks(results)), None)
    if isinstance(first, Finding):
        return Opening(first.text, context.repeat_command(first.example))
    if first is None:
        return None
    # A fresh run would throw away what the recording holds.
    is_resumable = "--resume" in first.text
    command = None if is_resumable else context.run_command(first.target, first.model)
    return Opening(first.text, command)
