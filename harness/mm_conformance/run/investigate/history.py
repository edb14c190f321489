"""Finds the earlier requests whose cached data a target may have reused for a failing request."""

from collections.abc import Iterator, Sequence

from mm_conformance.cases.model import Case, Request
from mm_conformance.diagnose.failing import FailingRequest

_LOOK_BACK = 200
"""The most earlier requests with the same kinds of media that are considered."""


def likely_sources(cases: Sequence[Case], failing: FailingRequest) -> list[tuple[Case, Request]]:
    """Return up to five earlier requests that a cache might mistake for the failing request.

    All have the same kinds of media as the failing request, and other content. Of such requests,
    these are the latest, the first in the same case, the latest and the first with the same
    messages, and the first, in that order. Each request comes with its case.
    """
    own = failing.request
    before = [pair for pair in _before(cases, failing) if pair[1].content() != own.content()]
    kinds = [asset.modality for asset in own.assets]
    alike = [pair for pair in before if [a.modality for a in pair[1].assets] == kinds][-_LOOK_BACK:]
    same_case = [pair for pair in alike if pair[0].id == failing.case.id]
    same_prompt = [pair for pair in alike if pair[1].messages == own.messages]
    candidates = [*alike[-1:], *same_case[:1], *same_prompt[-1:], *same_prompt[:1], *alike[:1]]
    return [pair for n, pair in enumerate(candidates) if pair not in candidates[:n]]


def _before(cases: Sequence[Case], failing: FailingRequest) -> Iterator[tuple[Case, Request]]:
    """Yield each request, with its case, that precedes the failing request in the cases' order.

    Requests of the failing request's own case count only if that case sends them one after another.
    """
    for case in cases:
        if case.id == failing.case.id:
            if case.sequential:
                yield from ((case, request) for request in case.requests[: failing.index])
            return
        yield from ((case, request) for request in case.requests)
