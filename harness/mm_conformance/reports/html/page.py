"""The page around the report's data. The verdict and the findings need no script."""

import base64
import hashlib
import html
from collections.abc import Iterator, Sequence
from pathlib import Path
from string import Template

from mm_conformance.judge.verdicts import Results
from mm_conformance.policy import Policy
from mm_conformance.recording.file import Recording
from mm_conformance.reports.context import Context
from mm_conformance.reports.escape import shorten, visible
from mm_conformance.reports.html.data import page_data
from mm_conformance.version import VERSION

_SCRIPTS = ("elements.js", "plot.js", "answer.js", "case.js", "list.js")
_SIGNS = {"pass": "✓", "fail": "✗", "error": "!"}
_LONGEST = 8000


def html_report(
    results: Results, context: Context, recording: Recording | None, policy: Policy
) -> str:
    data = page_data(results, context, recording, policy)
    style, script = _source("report.css"), "\n".join(map(_source, _SCRIPTS))
    return Template(_source("page.html")).substitute(
        policy=(
            "default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; "
            f"media-src data:; style-src {_hash(style)}; script-src {_hash(script)}"
        ),
        style=style,
        script=script,
        version=_text(VERSION),
        verdict=results.verdict,
        sign=_SIGNS[results.verdict],
        headline=_text(results.headline),
        findings="".join(_findings(results)),
        facts="".join(_facts(results, context)),
        notes="".join(
            f"<li>{html.escape(visible(note))}</li>" for note in _notes(results, data.left_out)
        ),
        cases=data.cases,
        details=data.details,
        media=data.media,
    )


def _findings(results: Results) -> Iterator[str]:
    for problem in results.problems:
        log = f"<pre>{_text(problem.log_tail)}</pre>" if problem.log_tail else ""
        yield f"<li>{_text(problem.text)}{log}</li>"
    for index, finding in enumerate(results.findings):
        button = f'<button type="button" data-finding="{index}" aria-pressed="false">Show</button>'
        yield f"<li>{_text(finding.text)}. {button}</li>"


def _facts(results: Results, context: Context) -> Iterator[str]:
    facts = [(title, side.description) for title, side in context.sides]
    if results.seconds:
        spent = (f"{phase} {seconds:.1f} s" for phase, seconds in results.seconds.items())
        facts.append(("Time", ", ".join(spent)))
    for title, text in facts:
        yield f"<dt>{_text(title)}</dt><dd>{_text(text)}</dd>"


def _notes(results: Results, left_out: Sequence[str]) -> Iterator[str]:
    yield from results.notes
    if left_out:
        yield (
            f"To stay small, this page leaves out {', and '.join(left_out)}. Failing cases come "
            "first, and results.json has every case."
        )


def _text(text: str) -> str:
    return html.escape(visible(shorten(text, _LONGEST)))


def _source(name: str) -> str:
    return (Path(__file__).parent / name).read_text("utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
