"""Puts report.html together. The verdict and the findings are plain HTML, and need no script."""

import base64
import hashlib
import html
from collections.abc import Iterator, Sequence
from pathlib import Path
from string import Template

from mm_conformance.reports.escape import shorten, visible
from mm_conformance.reports.facts import facts_of
from mm_conformance.reports.html.data import Recordings, page_data
from mm_conformance.reports.html.frequencies import frequency_plots
from mm_conformance.reports.html.prose import as_html
from mm_conformance.reports.html.timeline import timelines
from mm_conformance.reports.opening import opening, remarks
from mm_conformance.results.checks import Problem
from mm_conformance.results.run import Results
from mm_conformance.version import VERSION

_SCRIPTS = (
    *("elements.js", "overflow.js", "theme.js", "plot.js", "modules.js", "answer.js"),
    *("request.js", "case.js", "list.js", "address.js", "start.js"),
)
_SIGNS = {"pass": "✓", "fail": "✗", "error": "!"}
_LONGEST = 8000


def html_report(results: Results, recordings: Recordings) -> str:
    data = page_data(results, recordings)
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
        title=_text(results.headline),
        headline=_prose(results.headline),
        findings="".join(_findings(results)),
        facts="".join(_facts(results)),
        notes="".join(
            f"<li>{as_html(visible(note))}</li>" for note in _notes(results, data.left_out)
        ),
        timelines="".join(timelines(results)),
        frequencies="".join(frequency_plots(results)),
        cases=data.cases,
        details=data.details,
        media=data.media,
    )


def _findings(results: Results) -> Iterator[str]:
    start = opening(results)
    numbers = {id(finding): number for number, finding in enumerate(results.findings)}
    for place, remark in enumerate(remarks(results)):
        repeat = _command(start.repeat) if start and start.repeat and not place else ""
        if isinstance(remark, Problem):
            log = f"<pre>{_text(remark.log_tail)}</pre>" if remark.log_tail else ""
            yield f"<li>{_prose(remark.text)}{repeat}{log}</li>"
        else:
            number = numbers[id(remark)]
            # A finding on passing cases, such as a common bias, has diagnosed only one of them.
            which = "the diagnosed case" if remark.example.status == "pass" else "these cases"
            show = f'<button type="button" data-finding="{number}">Show {which}</button>'
            yield f"<li>{_prose(remark.text)}. {show}{repeat}</li>"
    yield from (f"<li>⚠️ {_prose(caution)}</li>" for caution in results.cautions)


def _command(command: str) -> str:
    """Return the HTML that shows a shell command under the label "Repeat", with a Copy button.

    The markup matches that of `commandView` in elements.js. The command is never shortened, since
    half a command would do something else.
    """
    copy = '<button type="button" class="copy">Copy</button>'
    return f'<p class="command"><b>Repeat</b><code>{html.escape(visible(command))}</code>{copy}</p>'


def _facts(results: Results) -> Iterator[str]:
    facts = list(facts_of(results))
    if results.seconds:
        spent = (f"{phase} {seconds:.1f} s" for phase, seconds in results.seconds.items())
        facts.append(("Time", ", ".join(spent)))
    for title, text in facts:
        yield f"<dt>{_text(title)}</dt><dd>{_prose(text)}</dd>"


def _notes(results: Results, left_out: Sequence[str]) -> Iterator[str]:
    yield from results.notes
    if left_out:
        yield (
            f"To stay small, this page leaves out {', and '.join(left_out)}. Failing cases come "
            "first, and results.json has every case."
        )


def _text(text: str) -> str:
    return html.escape(visible(shorten(text, _LONGEST)))


def _prose(text: str) -> str:
    return as_html(visible(shorten(text, _LONGEST)))


def _source(name: str) -> str:
    return (Path(__file__).parent / name).read_text("utf-8")


def _hash(text: str) -> str:
    """Return the hash by which the Content-Security-Policy allows this inline script or style."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
