"""Orders a run's findings and problems, and chooses what reports say after the headline."""

from dataclasses import dataclass

from mm_conformance.results.case import Finding
from mm_conformance.results.checks import Problem
from mm_conformance.results.run import Results
from mm_conformance.results.statuses import rank, verdict_for


@dataclass(frozen=True)
class Opening:
    """What a report says right after its headline: where to look, and how to see that again."""

    where: str
    """The text of the run's most important finding or problem."""
    repeat: str | None
    """The command that shows the finding or problem again, or None if there is none to offer."""


def remarks(results: Results) -> list[Finding | Problem]:
    """List a run's findings and problems, the most important first.

    Findings that fail the run or name a stage come first. The problems follow, the worst first, and
    then the other findings.
    """
    # A common bias is both a finding and a problem. The problem says more, and so comes first,
    # unless the finding names a stage.
    telling = [f for f in results.findings if verdict_for(f.example.status) == "fail" or f.stage]
    others = [f for f in results.findings if all(f is not each for each in telling)]
    return [*telling, *sorted(results.problems, key=lambda each: rank(each.verdict)), *others]


def opening(results: Results) -> Opening | None:
    """Return the text of a run's most important finding or problem, and the command to repeat it.

    Reports show these right after their headline. Return None if the run has no finding and no
    problem.
    """
    first = next(iter(remarks(results)), None)
    if isinstance(first, Finding):
        return Opening(first.text, first.example.repeat)
    if first is None:
        return None
    # Where the text says to resume, a fresh run would throw away what the recording holds.
    return Opening(first.text, None if "--resume" in first.text else first.repeat)
