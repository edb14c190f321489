"""Plots how often a sampler should draw each rank against how often it did, as plain SVG."""

import html
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from mm_conformance.reports.escape import shorten, visible
from mm_conformance.reports.sampler import title_of
from mm_conformance.results.run import Results
from mm_conformance.results.sampling import RANK_STARTS, independent

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 460, 170, 46, 8, 22
_MOST_CASES = 6
# A count that lies this many standard deviations from the expected one is marked.
_FAR = 4.0
_LEGEND = (
    "Each bar is the number of tokens that a correct sampler would draw at a rank, and its dot is "
    "the number that the target drew. Rank 1 is the best token after any penalties. A red dot is "
    "further from its bar than chance explains. The scale is logarithmic."
)


def frequency_plots(results: Results) -> Iterator[str]:
    """Yield an HTML section for each target that has drawn random tokens.

    It has a plot of all those tokens, and one for each of the first cases that fail in the sampler.
    """
    for account in (each for each in results.samplers if each.tokens):
        figures = [
            _figure(account.expected, account.observed, f"All {account.tokens:,} random tokens.")
        ]
        own = (c for c in results.cases if (c.target, c.model) == (account.target, account.model))
        failing = [case for case in own if case.mistake and case.status == "fail"]
        drawn = ((case, independent(case.sampler.draws)) for case in failing if case.sampler)
        for case, totals in itertools.islice((each for each in drawn if each[1]), _MOST_CASES):
            total = sum(totals[1:], totals[0])
            figures.append(_figure(total.expected, total.observed, f"{case.id}, which fails."))
        title = _text(
            f"{title_of('Sampler', account, results)}: expected and observed tokens by rank"
        )
        is_open = " open" if any(finding.example.mistake for finding in results.findings) else ""
        yield (
            f'<details class="frequencies"{is_open}><summary>{title}</summary>'
            f'<div>{"".join(figures)}</div><p class="aside">{_LEGEND}</p></details>'
        )


def _figure(expected: Sequence[float], observed: Sequence[float], caption: str) -> str:
    base, slot = _HEIGHT - _BOTTOM, (_WIDTH - _LEFT) / len(RANK_STARTS)
    decades = max(1, math.ceil(np.log10(max(1, *expected, *observed))))

    def y(count: float) -> float:
        """Return the height of a count. The axis begins at a third, where 0 is drawn too."""
        return base - (math.log10(max(count, 10**-0.5)) + 0.5) / (decades + 0.5) * (base - _TOP)

    shapes = []
    for count in (10**power for power in range(decades + 1)):
        shapes.append(f'<path class="grid" d="M{_LEFT} {y(count):.1f}H{_WIDTH}"/>')
        shapes.append(
            f'<text x="{_LEFT - 6}" y="{y(count) + 4:.1f}" text-anchor="end">{count:,}</text>'
        )
    for place, (name, wanted, drawn) in enumerate(
        zip(_rank_names(), expected, observed, strict=True)
    ):
        left, middle = _LEFT + (place + 0.1) * slot, _LEFT + (place + 0.5) * slot
        is_far = abs(drawn - wanted) > _FAR * math.sqrt(wanted)
        shapes.append(
            f"<g><title>Rank {name}: expected {wanted:,.1f}, observed {drawn:,.0f}</title>"
            f'<rect x="{left:.1f}" y="{y(wanted):.1f}" width="{0.8 * slot:.1f}" '
            f'height="{base - y(wanted):.1f}"/><circle class="{"far" if is_far else "near"}" '
            f'cx="{middle:.1f}" cy="{y(drawn):.1f}" r="3.5"/>'
            f'<text x="{middle:.1f}" y="{base + 16}" text-anchor="middle">{name}</text></g>'
        )
    label = "Expected and observed tokens by rank"
    return (
        f'<figure><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}">'
        f"{''.join(shapes)}</svg><figcaption>{_text(caption)}</figcaption></figure>"
    )


def _rank_names() -> Iterator[str]:
    for start, end in itertools.pairwise(RANK_STARTS):
        yield str(end) if end == start + 1 else f"≤{end}"
    yield f"{RANK_STARTS[-1] + 1}+"


def _text(text: str) -> str:
    return html.escape(visible(shorten(text, 300)))
