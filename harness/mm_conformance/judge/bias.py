"""Finds a common bias: an excess of error that many requests share, though each passes alone."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from mm_conformance.results.measures import Noise

# A healthy engine may be this much noisier than the twin. Against this margin, more requests make a
# false alarm less likely. Against a ratio of 1, enough requests would make a false alarm certain.
HONEST_RATIO = 1.2
_STANDARD_ERRORS = 3.5
FEWEST_REQUESTS = 4
# A few requests can agree by chance, so their spread is taken to be at least the usual one.
_LEAST_SPREAD = 0.15
# Requests on the same media share this part of the spread, which therefore does not average out.
# They share the whole spread if the target scales or resamples the media in its own way.
_SHARED_SPREAD = 0.07
_LEAST_RATIO = 0.25


@dataclass(frozen=True)
class Bias:
    """An estimate of the ratio of error to noise floor that a group of requests have in common."""

    kind: str
    """The modality of the requests in the group, or `all` if they were not chosen by modality."""
    mean: float
    """The geometric mean of the requests' ratios of error to noise floor.

    Requests on the same media together weigh as one, and no ratio counts as less than 0.25.
    """
    lowest: float
    """The lower confidence bound of the common ratio.

    It lies 3.5 standard errors below the mean, on a logarithmic scale.
    """
    limit: float
    requests: int
    """The number of requests in the group that differ in their media or their text."""
    noises: tuple[Noise, ...]


def common_bias(noises: Iterable[Noise], tolerance: float = 1.0) -> Bias | None:
    """Return the estimate for the first group of requests that shares too much error, or None.

    The groups are all requests together, and each modality's requests. A group needs
    `FEWEST_REQUESTS` distinct requests, and its mean ratio of error to noise floor must be over the
    limit by more than chance explains. The limit is `HONEST_RATIO` times `tolerance` and the cases'
    own tolerance.
    """
    found = (each for each in _estimates(noises, tolerance) if each.requests >= FEWEST_REQUESTS)
    return next((each for each in found if each.lowest > each.limit), None)


def unproven_bias(noises: Iterable[Noise], tolerance: float = 1.0) -> Bias | None:
    """Return the estimate of a bias that requests of any modality seem to share, or None.

    Their mean ratio of error to noise floor must be more than 15% over the limit for a bias, which
    `tolerance` scales. Chance is not ruled out, so even one request can be enough.
    """
    found = (each for each in _estimates(noises, tolerance) if each.kind == "all")
    return next((each for each in found if each.mean > each.limit * (1 + _LEAST_SPREAD)), None)


def distinct_requests(noises: Iterable[Noise]) -> int:
    """Count the requests that differ in their media or their text."""
    return len({(noise.source, noise.prompt) for noise in noises})


def _estimates(noises: Iterable[Noise], tolerance: float) -> Iterator[Bias]:
    """Yield an estimate of the bias over all requests, and one for each modality.

    A fault may touch only one modality. The estimates are made once for each tolerance that a case
    sets, over the requests with at most that tolerance. So a few loose cases never hide the bias of
    the others.
    """
    everyone = list(noises)
    for own in sorted({noise.tolerance for noise in everyone}):
        groups = defaultdict(list)
        for noise in everyone:
            if noise.tolerance <= own:
                for kind in ("all", noise.source.partition(":")[0]):
                    groups[kind].append(noise)
        for kind, group in groups.items():
            yield _estimate(kind, group, HONEST_RATIO * tolerance * own)


def _estimate(kind: str, noises: Sequence[Noise], limit: float) -> Bias:
    logs: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for noise in noises:
        logs[noise.source][noise.prompt].append(math.log(max(noise.ratio, _LEAST_RATIO)))
    resampled = {noise.source for noise in noises if noise.is_resampled}
    by_source = {name: list(map(statistics.fmean, own.values())) for name, own in logs.items()}
    means = list(map(statistics.fmean, by_source.values()))
    requests = [value for own in by_source.values() for value in own]

    def least_variance(source: str) -> float:
        shared = _LEAST_SPREAD if source in resampled else _SHARED_SPREAD
        return shared**2 + (_LEAST_SPREAD**2 - shared**2) / len(by_source[source])

    variance = max(
        statistics.fmean(map(least_variance, by_source)) / len(means),
        *(statistics.variance(each) / len(each) for each in (means, requests) if len(each) > 1),
        0.0,
    )
    mean = statistics.fmean(means)
    lowest = math.exp(mean - _STANDARD_ERRORS * math.sqrt(variance))
    return Bias(kind, math.exp(mean), lowest, limit, len(requests), tuple(noises))
