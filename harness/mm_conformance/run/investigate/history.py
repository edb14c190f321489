"""The requests that a target had seen before a given one."""

from collections.abc import Iterator, Sequence

from mm_conformance.cases.model import Case, Request
from mm_conformance.diagnose.failing import Failing

_LOOK_BACK = 200


def likely_sources(cases: Sequence[Case], failing: Failing) -> list[tuple[Case, Request]]:
    """The earlier requests that a cache would most easily mistake for this one."""
    own = failing.request
    before = [pair for pair in _before(cases, failing) if pair[1].content() != own.content()]
    kinds = [asset.modality for asset in own.assets]
    alike = [pair for pair in before if [a.modality for a in pair[1].assets] == kinds][-_LOOK_BACK:]
    same_case = [pair for pair in alike if pair[0].id == failing.case.id]
    same_prompt = [pair for pair in alike if pair[1].messages == own.messages]
    candidates = [*alike[-1:], *same_case[:1], *same_prompt[-1:], *same_prompt[:1], *alike[:1]]
    return [pair for n, pair in enumerate(candidates) if pair not in candidates[:n]]


def _before(cases: Sequence[Case], failing: Failing) -> Iterator[tuple[Case, Request]]:
    for case in cases:
        if case.id == failing.case.id:
            if case.sequential:
                yield from ((case, request) for request in case.requests[: failing.index])
            return
        yield from ((case, request) for request in case.requests)
