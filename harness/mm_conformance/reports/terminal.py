"""The last lines of a run."""

from collections.abc import Iterator
from pathlib import Path

from mm_conformance.judge.verdicts import Results
from mm_conformance.reports.context import Context
from mm_conformance.reports.details import details
from mm_conformance.reports.escape import one_line

_MOST_DETAILS = 3


def closing_lines(results: Results, context: Context, out: Path) -> Iterator[str]:
    """One case in full for each finding, and for each other way to go wrong."""
    examples = {
        (case.target, case.status, case.stage, case.cause): case
        for case in reversed(results.cases)
        if case.status in ("fail", "xpass", "error") and case.finished
    }
    for case in list(examples.values())[::-1][:_MOST_DETAILS]:
        yield from ("", f"{case.status.upper()} {one_line(case.id)} on {one_line(case.target)}")
        yield from (f"  {line}".rstrip() for line in details(case, context).split("\n"))
    yield ""
    yield from (f"{title}: {side.description}" for title, side in context.sides)
    yield from (f"Note: {note}" for note in results.notes)
    for problem in results.problems:
        yield from (f"  | {line}" for line in problem.log_tail.splitlines())
        yield f"{'Error' if problem.verdict == 'error' else 'Failure'}: {problem.text}"
    yield from (f"{finding.text}." for finding in results.findings)
    yield f"Reports: {out}"
