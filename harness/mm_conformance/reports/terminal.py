"""The last lines of a run."""

from collections.abc import Iterator
from pathlib import Path

from mm_conformance.judge.verdicts import Problem, Results
from mm_conformance.reports.context import Context
from mm_conformance.reports.details import details
from mm_conformance.reports.escape import one_line
from mm_conformance.reports.opening import opening, remarks
from mm_conformance.reports.parity import parity_facts

_MOST_DETAILS = 3


def closing_lines(results: Results, context: Context, out: Path) -> Iterator[str]:
    """One case in full for each finding, and for each other way to go wrong."""
    examples = {
        case.failure: case
        for case in reversed(results.cases)
        if case.status in ("fail", "xpass", "error") and case.finished
    }
    for case in [*reversed(examples.values()), *results.biased][:_MOST_DETAILS]:
        yield from ("", f"{case.status.upper()} {one_line(case.id)} on {one_line(case.target)}")
        yield from (f"  {line}".rstrip() for line in details(case, context).split("\n"))
    yield ""
    yield from (f"{title}: {text}" for title, text in (*context.facts, *parity_facts(results)))
    yield from (f"Note: {note}" for note in results.notes)
    yield from (f"Caution: {caution}" for caution in context.cautions(results))
    yield f"Reports: {out}"
    # A terminal is read from its end, so what matters most comes last, above the headline.
    for remark in reversed(remarks(results)):
        if isinstance(remark, Problem):
            yield from (f"  | {line}" for line in remark.log_tail.splitlines())
            yield f"{'Error' if remark.verdict == 'error' else 'Failure'}: {remark.text}"
        else:
            yield f"{remark.text}."
    if (start := opening(results, context)) and start.repeat:
        yield f"Repeat: {start.repeat}"
