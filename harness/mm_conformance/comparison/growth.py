"""Errors that have grown beyond chance between two runs of the same requests."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from mm_conformance.results.case import CaseResult

# Two healthy kernels can differ by this much for good, so no number of requests makes it news.
_LEAST_GROWTH = 1.25
_STANDARD_ERRORS, _STANDARD_ERRORS_OF_ONE = 3.3, 4.5
_FEWEST_SOURCES = 4
# Of the logarithm of one request's growth between healthy kernels: a part that stays, and a part
# that falls with the answer's steps.
_VARIANCE, _VARIANCE_OF_A_STEP = 0.04, 0.4
# Far below the floor, an error may double because sums were reordered.
_LEAST_RATIO = 0.25


@dataclass(frozen=True)
class _Change:
    logarithm: float
    variance: float


def grown(pairs: Iterable[tuple[CaseResult, CaseResult]]) -> Iterator[str]:
    """Over each target's requests, over each of its modalities', and for each case alone."""
    groups: dict[tuple[str, str, str], dict[str, list[_Change]]] = defaultdict(
        lambda: defaultdict(list)
    )
    alone = []
    for old, new in pairs:
        own = defaultdict(list)
        for source, change in _changes(old, new):
            own[source].append(change)
            for kind in ("", source.partition(":")[0]):
                groups[new.model or "", new.target, kind][source].append(change)
        if own and (factor := _growth(own.values(), _STANDARD_ERRORS_OF_ONE)):
            alone.append(f"{new.id} on {new.target} still passes, at {factor:.1f} times the error")
    told = set()
    for (model, target, kind), sources in groups.items():
        if (model, target) in told or len(sources) < _FEWEST_SOURCES:
            continue
        if factor := _growth(sources.values(), _STANDARD_ERRORS):
            told |= set() if kind else {(model, target)}
            inputs = " ".join(filter(None, (str(len(sources)), kind, "inputs")))
            whose = f"{target}'s error on {model}" if model else f"{target}'s error"
            yield f"{whose} has grown {factor:.2f} times over {inputs} that still pass"
    yield from alone


def _changes(old: CaseResult, new: CaseResult) -> Iterator[tuple[str, _Change]]:
    for before, now in zip(old.noise, new.noise, strict=False):
        if before.source == now.source:
            least = _LEAST_RATIO * min(before.floor, now.floor)
            logarithm = math.log(max(now.error, least) / max(before.error, least))
            steps = min(before.steps, now.steps)
            yield now.source, _Change(logarithm, _VARIANCE + _VARIANCE_OF_A_STEP / steps)


def _growth(sources: Iterable[Sequence[_Change]], standard_errors: float) -> float | None:
    """Requests with one source share their rounding, and so count as one."""
    each = [
        (statistics.fmean(c.logarithm for c in own), 1 / statistics.fmean(c.variance for c in own))
        for own in sources
    ]
    total = sum(weight for _, weight in each)
    mean = sum(value * weight for value, weight in each) / total
    scatter = sum(weight * (value - mean) ** 2 for value, weight in each) / max(1, len(each) - 1)
    is_sure = mean > standard_errors * math.sqrt(max(1, scatter) / total)
    return math.exp(mean) if is_sure and mean > math.log(_LEAST_GROWTH) else None
