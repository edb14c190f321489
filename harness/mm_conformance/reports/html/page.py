"""The page around the report's data."""

import html

from mm_conformance.judge.verdicts import Results
from mm_conformance.policy import Policy
from mm_conformance.recording.file import Recording
from mm_conformance.reports.context import Context
from mm_conformance.reports.escape import visible


def html_report(
    results: Results, context: Context, recording: Recording | None, policy: Policy
) -> str:
    lines = [*(p.text for p in results.problems), *(f.text for f in results.findings)]
    items = "".join(f"<li>{html.escape(visible(line))}</li>" for line in lines)
    headline = html.escape(visible(results.headline))
    return f'<!doctype html><meta charset="utf-8"><title>{headline}</title><h1>{headline}</h1><ul>{items}</ul>'
