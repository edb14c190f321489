"""What every report of a red run begins with, after its headline."""

from dataclasses import dataclass

from mm_conformance.results.case import Finding
from mm_conformance.results.checks import Problem
from mm_conformance.results.run import Results
from mm_conformance.results.statuses import rank, verdict_for


@dataclass(frozen=True)
class Opening:
    """The sentence that says where to look first, and the command that shows that again."""

    where: str
    repeat: str | None


def remarks(results: Results) -> list[Finding | Problem]:
    """List the findings and the problems, beginning with those that give the run its verdict."""
    # The example of a bias says less than its problem does, unless it has a stage.
    telling = [f for f in results.findings if verdict_for(f.example.status) == "fail" or f.stage]
    others = [f for f in results.findings if all(f is not each for each in telling)]
    return [*telling, *sorted(results.problems, key=lambda each: rank(each.verdict)), *others]


def opening(results: Results) -> Opening | None:
    """Return the opening of a report, or None if the run has no finding and no problem."""
    first = next(iter(remarks(results)), None)
    if isinstance(first, Finding):
        return Opening(first.text, first.example.repeat)
    if first is None:
        return None
    # Where the text says to resume, a fresh run would throw away what the recording holds.
    return Opening(first.text, None if "--resume" in first.text else first.repeat)
