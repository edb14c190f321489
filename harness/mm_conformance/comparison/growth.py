"""Finds logprob errors that have grown by more than chance between two runs of the same cases."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from mm_conformance.results.case import CaseResult

# The errors of two healthy kernels can differ by this factor on every request, so a smaller growth
# is never reported, however many requests show it.
_LEAST_GROWTH = 1.25
# The number of standard errors that a growth must exceed: over many cases, and in a single case.
_STANDARD_ERRORS, _STANDARD_ERRORS_OF_ONE = 3.3, 4.5
_FEWEST_SOURCES = 4
# Between healthy kernels, the logarithm of one request's growth has a variance of two parts. The
# first is constant, and the second is divided by the number of steps in the answer.
_VARIANCE, _VARIANCE_OF_A_STEP = 0.04, 0.4
# An error counts as at least this share of the noise floor. Far below the floor, an error may
# double merely because sums were reordered.
_LEAST_RATIO = 0.25


@dataclass(frozen=True)
class _Change:
    """How much one request's logprob error has changed between two runs."""

    logarithm: float
    """The natural logarithm of the new error divided by the old error."""
    variance: float
    """The variance that the logarithm of the errors' ratio has between two healthy engines."""


def grown_errors(pairs: Iterable[tuple[CaseResult, CaseResult]]) -> Iterator[str]:
    """Yield a sentence wherever the logprob error has grown by more than chance explains.

    `pairs` holds each case's old and new result. The growth is tested over all of a target's
    requests, over the target's requests of each modality, and for each case alone. A test over
    several cases needs at least four different inputs. If a target's error has grown as a whole,
    its modalities get no sentence of their own.
    """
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
    """Yield the source of each request of a case, with the change in the request's logprob error.

    The source (`Noise.source`) identifies the request's media or text. A request whose source
    differs between the two results is left out.
    """
    for before, now in zip(old.noise, new.noise, strict=False):
        if before.source == now.source:
            least = _LEAST_RATIO * min(before.floor, now.floor)
            logarithm = math.log(max(now.error, least) / max(before.error, least))
            steps = min(before.steps, now.steps)
            yield now.source, _Change(logarithm, _VARIANCE + _VARIANCE_OF_A_STEP / steps)


def _growth(sources: Iterable[Sequence[_Change]], standard_errors: float) -> float | None:
    """Return the factor by which the error has grown, or None if at most 1.25 or maybe chance.

    Each item of `sources` holds the changes of requests with the same media or text. Such requests
    share their rounding, so they count as one sample. The mean change must exceed `standard_errors`
    times its standard error.
    """
    each = [
        (statistics.fmean(c.logarithm for c in own), 1 / statistics.fmean(c.variance for c in own))
        for own in sources
    ]
    total = sum(weight for _, weight in each)
    mean = sum(value * weight for value, weight in each) / total
    scatter = sum(weight * (value - mean) ** 2 for value, weight in each) / max(1, len(each) - 1)
    is_sure = mean > standard_errors * math.sqrt(max(1, scatter) / total)
    return math.exp(mean) if is_sure and mean > math.log(_LEAST_GROWTH) else None
