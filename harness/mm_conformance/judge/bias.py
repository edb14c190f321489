"""An excess of error that no single request shows, but all of them share."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from mm_conformance.results.measures import Noise

# A healthy engine may be this much noisier than the twin. The test is against this margin and
# not against 1, so more requests make a false alarm less likely, where they would make it certain.
HONEST_RATIO = 1.2
_STANDARD_ERRORS = 3.5
FEWEST_REQUESTS = 4
# A few requests can agree by chance, so their spread is taken to be at least the usual one.
_LEAST_SPREAD = 0.15
# Requests on the same media share this much of that spread, so it does not average out over them.
# They share all of it if the target scales or resamples the media in its own way.
_SHARED_SPREAD = 0.07
_LEAST_RATIO = 0.25


@dataclass(frozen=True)
class Bias:
    kind: str
    """`all`, or the modality of the requests."""
    mean: float
    lowest: float
    """The least that the common ratio can be."""
    limit: float
    requests: int
    """How many distinct ones there are."""
    noises: tuple[Noise, ...]


def common_bias(noises: Iterable[Noise], tolerance: float = 1.0) -> Bias | None:
    """Find requests whose common ratio is over the limit, beyond what chance could do."""
    found = (each for each in _estimates(noises, tolerance) if each.requests >= FEWEST_REQUESTS)
    return next((each for each in found if each.lowest > each.limit), None)


def unproven_bias(noises: Iterable[Noise], tolerance: float = 1.0) -> Bias | None:
    """Find requests whose mean ratio is well over the limit, but are too few to prove that."""
    found = (each for each in _estimates(noises, tolerance) if each.kind == "all")
    return next((each for each in found if each.mean > each.limit * (1 + _LEAST_SPREAD)), None)


def distinct_requests(noises: Iterable[Noise]) -> int:
    """Count the requests that differ in their media or their text."""
    return len({(noise.source, noise.prompt) for noise in noises})


def _estimates(noises: Iterable[Noise], tolerance: float) -> Iterator[Bias]:
    """Yield one for all requests and one for each modality, since a fault may touch only one.

    A request is held to its case's tolerance. So it also counts at every wider one that some case
    has, and a few loose cases never hide the bias of the others.
    """
    everyone = list(noises)
    for own in sorted({noise.tolerance for noise in everyone}):
        groups = defaultdict(list)
        for noise in (noise for noise in everyone if noise.tolerance <= own):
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
