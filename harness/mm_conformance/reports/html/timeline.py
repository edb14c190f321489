"""Draws the requests of a run of `stress` on a time line, as SVG that needs no script."""

import html
import itertools
import urllib.parse
from collections.abc import Iterator, Sequence

from mm_conformance.reports.escape import shorten, visible
from mm_conformance.reports.serving import title_of
from mm_conformance.results.run import Results
from mm_conformance.results.serving import Serving, Span

_LANE, _AXIS, _LEFT, _GAP = 9, 18, 8, 6
_CLOSE_UP_WIDTH, _PIXELS_A_BURST, _PIXELS_A_LABEL = 760, 24, 110
_LEGEND = (
    "Each bar is a request: thin until its first token, and thick from then on. A bar that ends in "
    "a stroke was cancelled. A red bar with a cross went wrong. Select a bar to see the worst "
    "answer to its request."
)


def timelines(results: Results) -> Iterator[str]:
    """Yield an HTML section for each target that has served a schedule."""
    for serving in results.serving:
        if serving.timeline:
            title = _text(f"{title_of(serving, results)}: the requests in time")
            figures = "".join(_figures(serving))
            legend = f'<p class="aside">{_LEGEND}</p>'
            is_open = " open" if serving.wrong or serving.unanswered else ""
            summary = f"<summary>{title}</summary>"
            yield f'<details class="timeline"{is_open}>{summary}{figures}{legend}</details>'


def _figures(serving: Serving) -> Iterator[str]:
    """Yield a close-up of the first failure if there is any, and then all the kept requests."""
    spans = serving.timeline
    if first := next((span for span in spans if span.is_wrong), None):
        near = [span for span in spans if first.burst - 2 <= span.burst <= first.burst]
        caption = "The first burst that went wrong, and those before it."
        yield _figure(near, serving.model, _CLOSE_UP_WIDTH, caption)
    caption = f"All {serving.requests:,} requests."
    if len(spans) < serving.requests:
        caption = (
            f"{len(spans):,} of {serving.requests:,} requests: the first, and later ones around "
            "those that went wrong."
        )
    width = max(_CLOSE_UP_WIDTH, _PIXELS_A_BURST * len({span.burst for span in spans}))
    yield _figure(spans, serving.model, width, caption)


def _figure(spans: Sequence[Span], model: str | None, width: int, caption: str) -> str:
    """Draw the bursts side by side on one scale of time, with the time between them left out."""
    bursts = [list(own) for _, own in itertools.groupby(spans, lambda span: span.burst)]
    starts = [min(span.sent for span in burst) for burst in bursts]
    lengths = [max(s.ended for s in b) - start for b, start in zip(bursts, starts, strict=True)]
    scale = width / total if (total := sum(lengths)) > 0 else 0.0
    height = _LANE * (max(span.lane for span in spans) + 1) + _AXIS
    shapes, left, next_label = list[str](), float(_LEFT), 0.0
    for burst, start, length in zip(bursts, starts, lengths, strict=True):
        if left >= next_label:
            shapes.append(f'<path class="grid" d="M{left:.1f} 0V{height}"/>')
            shapes.append(f'<text x="{left + 3:.1f}" y="{height - 3}">{start:.2f} s</text>')
            next_label = left + _PIXELS_A_LABEL
        shapes += (_bar(span, model, left - start * scale, scale) for span in burst)
        left += length * scale + _GAP
    size = f'width="{left + _PIXELS_A_LABEL / 2:.0f}" height="{height}"'
    return (
        f'<figure><div class="scrolls" tabindex="0"><svg {size} role="img" aria-label="{caption}">'
        f"{''.join(shapes)}</svg></div><figcaption>{caption}</figcaption></figure>"
    )


def _bar(span: Span, model: str | None, origin: float, scale: float) -> str:
    """Draw one request, as a link to its case. `origin` is the place of the time 0, in pixels."""
    first = span.first_token
    if first is None:  # A wave tells no time for its first token.
        first = span.sent if span.ending == "answered" else span.ended
    sent, begun, ended = (origin + time * scale for time in (span.sent, first, span.ended))
    y = _LANE * (span.lane + 0.5)
    thin = f"M{sent:.1f} {y}H{ended:.1f}"
    if span.ending == "cancelled":
        thin += "m2 -4v8m-2 -4"
    if span.is_wrong:
        thin += "m2 -3l6 6m0 -6l-6 6"
    case = f"{model}/{span.case}" if model else span.case
    outcome = "wrong" if span.is_wrong and span.ending in ("answered", "cancelled") else span.ending
    number, times = span.request + 1, f"from {span.sent:.2f} s to {span.ended:.2f} s"
    title = _text(f"{case}: request {number}, {outcome}, {times}")
    address = html.escape(urllib.parse.urlencode({"case": visible(case), "request": number}))
    return (
        f'<a href="#{address}" tabindex="-1" class="{"wrong" if span.is_wrong else "right"}">'
        f'<title>{title}</title><path d="{thin}"/>'
        f'<path class="thick" d="M{begun:.1f} {y}H{max(ended, begun + 1):.1f}"/></a>'
    )


def _text(text: str) -> str:
    return html.escape(visible(shorten(text, 300)))
