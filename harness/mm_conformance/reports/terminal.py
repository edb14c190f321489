"""Makes the lines that a run prints in the terminal when it ends."""

from collections.abc import Iterator
from pathlib import Path

from mm_conformance.reports.details import details
from mm_conformance.reports.escape import one_line
from mm_conformance.reports.facts import facts_of
from mm_conformance.reports.opening import opening, remarks
from mm_conformance.results.checks import Problem
from mm_conformance.results.run import Results

_MOST_DETAILS = 3


def closing_lines(results: Results, out: Path) -> Iterator[str]:
    """Yield the lines that end a run in the terminal, just above the headline.

    They describe one case in full for each of up to three kinds of failure. Then they say what was
    tested, give the notes, the cautions and the reports' folder `out`, and list the findings and
    the problems. The last line is the command that repeats the most important of those, if there is
    such a command.
    """
    examples = {
        case.failure: case for case in reversed(results.cases) if case.is_red and case.finished
    }
    for case in [*reversed(examples.values()), *results.biased][:_MOST_DETAILS]:
        yield from ("", f"{case.status.upper()} {one_line(case.id)} on {one_line(case.target)}")
        yield from (f"  {line}".rstrip() for line in details(case).split("\n"))
    yield ""
    yield from (f"{title}: {text}" for title, text in facts_of(results))
    yield from (f"Note: {note}" for note in results.notes)
    yield from (f"Caution: {caution}" for caution in results.cautions)
    yield f"Reports: {out}"
    # A terminal is read from its end, so what matters most comes last, above the headline.
    for remark in reversed(remarks(results)):
        if isinstance(remark, Problem):
            yield from (f"  | {line}" for line in remark.log_tail.splitlines())
            yield f"{'Error' if remark.verdict == 'error' else 'Failure'}: {remark.text}"
        else:
            yield f"{remark.text}."
    if (start := opening(results)) and start.repeat:
        yield f"Repeat: {start.repeat}"
