"""Renders jobs' results as markdown that fits GitHub's size limits.

Text from users and models is always set as code, in which GitHub makes no links or mentions.
"""

from collections.abc import Iterator, Sequence

from mm_conformance.github.context import GitHubContext
from mm_conformance.github.rows import MOST_CASES, Row, to_marker
from mm_conformance.reports.escape import code_block, code_span
from mm_conformance.results.statuses import rank

# GitHub allows a comment 65,536 characters and a check run's summary 65,535 bytes.
LARGEST_BODY = 65_000
VERDICTS = {"fail": "failed", "error": "could not be judged", "pass": "passed"}
_SIGNS = {"fail": "❌", "error": "⚠️", "pass": "✅"}
_DETAIL_LEVELS = (MOST_CASES, 10, 3, 1, 0)


def comment_body(rows: Sequence[Row], context: GitHubContext) -> str:
    """Return the markdown of the pull request's comment for these jobs' results.

    It begins with a hidden marker that stores the rows, and lists up to ten cases for each job.
    Cases, and then jobs, are cut until it fits GitHub's size limit. `rows` must have the newest
    commit's rows first, as `merge` returns them.
    """
    sha = rows[0].sha
    urgent = sorted(rows, key=lambda row: (row.sha != sha, rank(row.verdict)))
    # Each shape is the number of cases listed for a row, of rows in the table, and of rows in the
    # hidden marker. A row that is left out of the table still counts while the marker holds it.
    shapes = [(level, len(rows), len(rows)) for level in _DETAIL_LEVELS[1:]]
    shapes += [(0, 20, len(rows) >> halvings) for halvings in range(len(rows).bit_length())]
    for level, shown, stored in shapes:
        kept = [row.cut_to(level if row.sha == sha else 0) for row in urgent]
        body = f"{to_marker(kept[:stored])}\n\n{_page(kept, shown, context)}"
        if len(body.encode()) <= LARGEST_BODY:
            break
    return body


def check_output(row: Row, context: GitHubContext) -> dict[str, str]:
    """Return the `title`, `summary` and `text` of a job's check run, cut to GitHub's size limit.

    The summary lists up to 50 cases. The text is only the hidden marker from which other jobs read
    the row back.
    """
    for level in _DETAIL_LEVELS:
        output = {
            "title": title(row),
            "summary": _page([row.cut_to(level)], 1, context),
            "text": to_marker([row.cut_to(min(level, _DETAIL_LEVELS[1]))]),
        }
        if all(len(part.encode()) <= LARGEST_BODY for part in output.values()):
            break
    return output


def title(row: Row) -> str:
    """Return a job's verdict and its counts of cases, as in "Failed: 1 fail, 4 pass".

    The line holds no text from users or models, and is short enough for a commit status.
    """
    return f"{VERDICTS[row.verdict].capitalize()}: {row.tally}"


def changes_line(counts: Sequence[int]) -> str:
    """Return the line that gives the numbers of newly failing, fixed and still failing cases."""
    return f"**Against the base branch:** {_changes(counts)}."


def case_line(what: str, case: str, why: str) -> str:
    """Return a markdown list item: the label `what`, such as "fixed", the case, and any reason."""
    return f"- **{what}** {code_span(case)}" + (f": {code_span(why)}" if why else "")


def _changes(counts: Sequence[int]) -> str:
    return "{} newly failing, {} fixed, {} still failing".format(*counts) if counts else ""


def _page(rows: Sequence[Row], shown: int, context: GitHubContext) -> str:
    sha = rows[0].sha
    current = [row for row in rows if row.sha == sha]
    parts = [_heading(current, waiting=len(rows) - len(current))]
    if compared := [row.changes for row in current if row.changes]:
        parts.append(changes_line([sum(counts) for counts in zip(*compared, strict=True)]))
    opener = current[0] if current[0].verdict != "pass" else None
    parts += _opening(opener) if opener else ()
    cautions = dict.fromkeys(caution for row in current[:shown] for caution in row.cautions)
    parts += [f"⚠️ {code_span(caution)}" for caution in cautions]
    parts.append("\n".join(_table(rows[:shown], sha, context)))
    if len(rows) > shown:
        parts.append(f"{len(rows) - shown} more jobs were cut to fit; each has its own check.")
    figures = [(row.name, line) for row in current[:shown] for line in row.parity]
    if figures:
        parts.append("\n".join(f"- {code_span(name)}: {code_span(line)}" for name, line in figures))
    for row in current[:shown]:
        if row.verdict != "pass" or row.listable or "excluded" in row.tally:
            parts.extend(_details(row, has_opened=row is opener))
    parts.append(f"For commit {sha}.")
    return "\n\n".join(parts) + "\n"


def _opening(row: Row) -> Iterator[str]:
    """Yield the markdown that opens a page about a job that did not pass.

    It has the job's first two remarks, which are its headline and usually its main finding, and
    then its Repeat command if it has one.
    """
    yield from map(code_span, row.remarks[:2])
    if row.repeat:
        yield code_block(row.repeat, "sh")


def _heading(current: Sequence[Row], waiting: int) -> str:
    verdict = current[0].verdict
    if verdict == "pass" and waiting:
        jobs = "1 job has" if waiting == 1 else f"{waiting} jobs have"
        return f"## ⏳ mm-conformance: {jobs} not reported on this commit"
    agreeing = sum(row.verdict == verdict for row in current)
    share = f" in {agreeing} of {len(current)} jobs" if len(current) > 1 else ""
    return f"## {_SIGNS[verdict]} mm-conformance: {VERDICTS[verdict]}{share}"


def _table(rows: Sequence[Row], sha: str, context: GitHubContext) -> Iterator[str]:
    compared = any(row.changes for row in rows)
    yield "| Job | Verdict | Cases |" + (" Against the base branch |" if compared else "")
    yield "| --- | --- | --- |" + (" --- |" if compared else "")
    for row in rows:
        link = f"[{VERDICTS[row.verdict]}]({row.url(context)})"
        cells = [code_span(row.name, in_table=True)]
        if row.sha == sha:
            if row.artifact and row.run and not row.by_hand:
                name = code_span(row.artifact, in_table=True)
                link += f", [report.html]({context.artifacts_url(row.run)}) in {name}"
            cells += [f"{_SIGNS[row.verdict]} {link}", row.tally, _changes(row.changes)]
        else:
            cells += [f"⏳ not yet; {link} at {row.sha[:7]}", "", ""]
        yield "| " + " | ".join(cells if compared else cells[:3]) + " |"


def _details(row: Row, *, has_opened: bool) -> Iterator[str]:
    """Yield the markdown section about one job: its name, remarks, cases and Repeat command.

    `has_opened` says that the first two remarks and the command already stand at the top of the
    page, so that they are left out here.
    """
    yield f"### {code_span(row.name)}"
    yield from map(code_span, row.remarks[2:] if has_opened else row.remarks)
    if row.cases:
        yield "\n".join(case_line(*case) for case in row.cases)
    if cut := row.listable - len(row.cases):
        yield f"{cut} more cases were cut; the job's `results.json` has them all."
    elif not (row.remarks or row.cases):
        yield "The details were cut; see the job's summary."
    if row.repeat and not has_opened:
        yield f"To repeat it:\n\n{code_block(row.repeat, 'sh')}"
