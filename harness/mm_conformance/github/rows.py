"""Makes, merges and stores rows. A row is one job's result, as the pull request shows it.

Comments and check runs carry their rows in a hidden marker, from which other jobs read them back.
"""

import base64
import json
import re
import time
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import get_args

from mm_conformance.comparison.changes import Changes
from mm_conformance.github.context import GitHubContext
from mm_conformance.protocol.codec import digest
from mm_conformance.reports.escape import one_line, shorten
from mm_conformance.reports.opening import opening, remarks
from mm_conformance.reports.parity import parity_facts
from mm_conformance.results.case import CaseResult
from mm_conformance.results.run import Results
from mm_conformance.results.statuses import Verdict, rank
from mm_conformance.storage.redaction import find_secrets, redact

MARKER = "<!-- mm-conformance:1 "
MOST_CASES = 50
WHOLE_RUN = "run"
"""The `origin` of a row that stands for a whole workflow run, and not for one of its jobs."""
UNNAMED = "~"
"""The prefix of a job's `origin` if the user gave the job no name.

Such a job may post several results, and each set of targets then gets a row of its own.
"""
_NO_TARGET = "-"
"""The suffix of an unnamed job's `origin` if the job's results name no target."""
_MOST_REMARKS, _MOST_CAUTIONS = 5, 3
_LARGEST_STATE = 16 * 2**20


@dataclass(frozen=True)
class WorkflowJob:
    """The job of a GitHub workflow on whose behalf results are posted."""

    name: str
    origin: str = ""
    """A short id that tells apart two jobs of one run that have the same name."""
    artifact: str = ""
    """The name under which the workflow uploads the reports, or "" if that is not known."""


@dataclass(frozen=True)
class Row:
    """One job's result, cut down to what the pull request's comment and the job's check show."""

    name: str
    origin: str
    """A short id that tells apart two jobs of one run that have the same name."""
    sha: str
    pull: int | None
    run: int
    attempt: int
    time: float
    """The Unix time at which the row was made, which orders the rows of one attempt."""
    verdict: Verdict
    tally: str
    """The number of cases of each status in words, as in "1 fail, 4 pass"."""
    changes: tuple[int, ...]
    """The numbers of newly failing, fixed and still failing cases, against the base branch.

    The tuple is empty if the results were not compared with the base branch's.
    """
    listable: int
    """The number of cases that keep the run from passing or were fixed, listed or not."""
    remarks: tuple[str, ...]
    """Lines of text about the run: its headline, its findings, what changed and what was tested."""
    cases: tuple[tuple[str, ...], ...]
    """Three texts for each listed case: what happened, the case's name, and why it did not pass."""
    repeat: str
    """The command that reproduces the job's first failure, or "" if there is none to show."""
    by_hand: bool = False
    """Whether the row was published from outside GitHub Actions."""
    cautions: tuple[str, ...] = ()
    artifact: str = ""
    parity: tuple[str, ...] = ()
    """A line of figures for each target, on how closely it follows the reference."""

    def url(self, context: GitHubContext) -> str:
        if self.by_hand or not self.run:
            return f"{context.server_url}/{context.repository}/commit/{self.sha}"
        return context.run_url(self.run, self.attempt)

    @property
    def identity(self) -> tuple[str, str, int, int, float]:
        """A key that is equal for all copies of this row, however many details they have lost."""
        return self.name, self.origin, self.run, self.attempt, self.time

    def cut_to(self, cases: int) -> "Row":
        """Return the row with at most this many cases listed.

        With 0, also drop the remarks, the parity, the Repeat command and all but one caution.
        """
        if cases:
            return replace(self, cases=self.cases[:cases])
        return replace(self, cases=(), remarks=(), repeat="", cautions=self.cautions[:1], parity=())


def make_row(
    job: WorkflowJob, context: GitHubContext, results: Results, changes: Changes | None
) -> Row:
    listed = list(listed_cases(results, changes))
    start = opening(results)
    commands = start.repeat if start else None, *(case.repeat for _, case in listed if case.is_red)
    repeat = next(filter(None, commands), "")
    secrets, growth = find_secrets(), changes.growth if changes else ()
    several_targets = len({case.target for case in results.cases}) > 1
    return Row(
        name=_short(job.name, 100),
        origin=_origin(job, results),
        sha=context.sha,
        pull=context.pull,
        run=context.run,
        attempt=context.attempt,
        time=round(time.time(), 3),
        verdict=results.verdict,
        tally=results.tally,
        changes=changes.counts if changes else (),
        listable=len(listed),
        remarks=tuple(
            _short(redact(text, secrets), 400)
            for text in dict.fromkeys(_remarks(results, changes))
            if text
        ),
        cases=tuple(
            (
                what,
                _short(
                    redact(f"{case.id} ({case.target})" if several_targets else case.id, secrets),
                    120,
                ),
                _short(case.explanation, 300) if case.is_red else "",
            )
            for what, case in listed[:MOST_CASES]
        ),
        # A long command is left out, not shortened, since half a command would do something else.
        repeat=one_line(repeat) if len(repeat) <= 1500 else "",
        cautions=tuple(
            _short(redact(caution, secrets), 400)
            for caution in (*results.cautions[:_MOST_CAUTIONS], *growth[:_MOST_CAUTIONS])
        ),
        artifact=_short(job.artifact, 100),
        parity=tuple(
            _short(redact(f"{title}: {figures}", secrets), 400)
            for title, figures in list(parity_facts(results))[:_MOST_REMARKS]
        ),
    )


def _remarks(results: Results, changes: Changes | None) -> Iterator[str]:
    """Yield the lines of text that a job's result shows on the pull request.

    They are the headline, the findings and problems, the remarks on `changes` from the base branch,
    the excluded cases, the targets and the imported packages. A kind gets about five lines at most.
    """
    yield results.headline
    texts = list(dict.fromkeys(remark.text for remark in remarks(results) if remark.text))
    yield from texts[:_MOST_REMARKS]
    if (more := len(texts) - _MOST_REMARKS) > 0:
        yield f"{more} more findings were cut"
    yield from changes.remarks[:_MOST_REMARKS] if changes else ()
    if results.excluded:
        yield f"excluded: {', '.join(results.excluded)}"
    yield from (f"target: {target}" for target in _targets(results)[:_MOST_REMARKS])
    for package in results.tested.packages[:_MOST_REMARKS]:
        yield f"imported: {package.name} from {package.path}"


def _targets(results: Results) -> list[str]:
    """Describe each target by its engine, its model, its device and its dtype."""
    sides = results.tested.targets
    return [", ".join(filter(None, (s.engine, s.model, s.device, s.dtype))) for s in sides]


def listed_cases(results: Results, changes: Changes | None) -> Iterator[tuple[str, CaseResult]]:
    """Yield (label, case) for each case that deserves a line in a comment.

    Without `changes`, these are the cases that keep the run from passing, the worst first, and the
    label is the status. With `changes` from the base branch, the fixed cases are listed too. The
    labels are then "newly failing", "fixed" and "still failing", in that order.
    """
    if changes is None:
        bad = sorted((c for c in results.cases if c.is_red), key=lambda c: rank(c.status))
        yield from ((case.status, case) for case in bad)
    else:
        yield from (("newly failing", case) for case in changes.newly_failing)
        yield from (("fixed", case) for case in changes.fixed)
        yield from (("still failing", case) for case in changes.still_failing)


def merge(rows: Iterable[Row]) -> list[Row]:
    """Reduce posted results to one row for each job, and keep those of the last two commits.

    A job's newest row wins, except that an unnamed job's pass does not replace its failure or error
    from the same attempt. The newest commit's rows come first. The order of `rows` does not matter,
    so jobs that have seen the same rows agree.
    """
    ordered = sorted(rows, key=_recency)
    last = {row.name: row for row in ordered}
    newest = {(row.name, row.origin): row for row in ordered if _is_current(row, last[row.name])}
    # A job that is missing from two commits in a row has left the workflow.
    commits = list(dict.fromkeys(row.sha for row in reversed(ordered)))[:2]
    # A row for a whole workflow stands in for its jobs, until a later run or attempt names them.
    by_workflow = {row.name.partition(" / ")[0]: (row.run, row.attempt) for row in ordered}
    kept = (
        row
        for row in newest.values()
        if row.sha in commits
        and (row.origin != WHOLE_RUN or (row.run, row.attempt) >= by_workflow.get(row.name, ()))
    )
    return sorted(kept, key=lambda row: (commits.index(row.sha), row.name, row.origin))


def _recency(row: Row) -> tuple[float, ...]:
    """Return a sort key that puts a job's result after the results that it may replace.

    Rows are ordered by workflow run, attempt and time. But within one attempt, a pass replaces a
    failure or an error only if the user has named the job. Between copies of one row, the copy with
    the most details comes last.
    """
    outlasts_passes = row.origin.startswith(UNNAMED) and row.verdict != "pass"
    return row.run, row.attempt, outlasts_passes, row.time, len(row.cases), len(row.remarks)


def _is_current(row: Row, last: Row) -> bool:
    """Return whether a job's result still counts, given `last`, the newest row of the same name.

    It must have the workflow run and the commit of `last`. A row that is posted by hand under a
    job's name replaces all others, and a later attempt replaces an unnamed job's row that names no
    target.
    """
    if (row.run, row.sha) != (last.run, last.sha):
        return False
    if last.by_hand and not last.origin.startswith(UNNAMED):
        return row is last  # A row posted by hand under a job's name replaces that job's rows.
    return not (row.attempt < last.attempt and row.origin.endswith(_NO_TARGET))


def _origin(job: WorkflowJob, results: Results) -> str:
    """Return the id that tells this job's row apart from other rows of the same name.

    For an unnamed job, the id includes a digest of the targets, so that results for other targets
    get a row of their own.
    """
    if not job.origin.startswith(UNNAMED):
        return job.origin
    targets = _targets(results)
    return job.origin + (digest(targets)[:8] if targets else _NO_TARGET)


def to_marker(rows: Iterable[Row]) -> str:
    """Pack rows into an HTML comment, which GitHub stores but does not show."""
    state = zlib.compress(json.dumps(list(map(asdict, rows))).encode(), 9)
    return f"{MARKER}{base64.b64encode(state).decode()} -->"


def from_marker(text: str) -> list[Row]:
    """Return the rows in the hidden marker with which a comment or a check run's text begins.

    Return no rows if the marker is missing or damaged. The next results then replace it.
    """
    match = re.match(re.escape(MARKER) + r"(\S+) -->", text)
    try:
        packed = base64.b64decode(match[1]) if match else b""
        rows = [
            Row(**r) for r in json.loads(zlib.decompressobj().decompress(packed, _LARGEST_STATE))
        ]
        return [
            replace(
                row,
                changes=tuple(row.changes),
                remarks=tuple(row.remarks),
                cautions=tuple(row.cautions),
                parity=tuple(row.parity),
                cases=tuple(map(tuple, row.cases)),
            )
            for row in rows
            if row.verdict in get_args(Verdict)
        ]
    except (ValueError, TypeError, zlib.error):
        return []


def _short(text: str, limit: int) -> str:
    return shorten(one_line(text[: limit + 1]), limit)
