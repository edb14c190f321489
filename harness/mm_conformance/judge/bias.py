"""An excess of error that no single request shows, but all of them share."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from mm_conformance.judge.verdicts import Noise

# A healthy engine may be this much noisier than the twin. The test is against this margin and
# not against 1, so more requests make a false alarm less likely, where they would make it certain.
HONEST_RATIO = 1.2
_STANDARD_ERRORS = 3.5
_FEWEST_SOURCES = 4
# A few requests can agree by chance, so their spread is taken to be at least the usual one.
_LEAST_SPREAD = 0.15
_LEAST_RATIO = 0.25


@dataclass(frozen=True)
class Bias:
    kind: str
    lowest: float
    """The least that the common ratio can be."""
    limit: float
    sources: int


def common_bias(noises: Iterable[Noise], tolerance: float = 1.0) -> Bias | None:
    """Over all requests, and over those of each modality, since a fault may touch only one."""
    by_source = defaultdict(list)
    for noise in noises:
        by_source[noise.source].append(math.log(max(noise.ratio, _LEAST_RATIO)))
    groups = defaultdict(list)
    for source, logs in by_source.items():
        for kind in ("all", source.partition(":")[0]):
            groups[kind].append(statistics.fmean(logs))
    for kind, logs in groups.items():
        if len(logs) >= _FEWEST_SOURCES:
            mean, spread = statistics.fmean(logs), max(statistics.stdev(logs), _LEAST_SPREAD)
            lowest = math.exp(mean - _STANDARD_ERRORS * spread / math.sqrt(len(logs)))
            if lowest > HONEST_RATIO * tolerance:
                return Bias(kind, lowest, HONEST_RATIO * tolerance, len(logs))
    return None
