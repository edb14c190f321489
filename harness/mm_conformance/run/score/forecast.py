"""Asks the reference, before a target starts, whether it can run and how long it will take."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mm_conformance.cases.model import Case
from mm_conformance.cases.shards import cost
from mm_conformance.protocol.codec import digest
from mm_conformance.reports.progress import Progress
from mm_conformance.run.record.queries import raw_queries
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.settings.config import Config
from mm_conformance.storage.cache import Cache
from mm_conformance.worker.capacity import usable_cores

_SAMPLES = 5
_WORTH_SAYING_SECONDS = 600
# The passes for each answer: the reference's, the twin's, and one on blank media. The last counts
# as half, since the encoding of blank media is mostly shared, and the pass is often cut short.
_PASSES = 2.5


def foresee(
    reference: CachedReference,
    cases: Sequence[Case],
    config: Config,
    cache: Cache,
    progress: Progress,
) -> None:
    """Check that a built-in reference can load, and warn if scoring the cases will take long.

    Raise `WorkerError` if the reference would not be able to load. The reference's speed is cached
    for each model, and once it is cached the reference is not asked, so that a run whose scores are
    all cached need not import any ML library.
    """
    if not reference.worker.is_built_in or not cases:
        return
    key = digest([reference.manifest, "forecast", config.reference_gigabytes])
    if (pace := cache.get(key)) is None:
        cache.put(key, pace := _pace(reference, cases))
    work = sum(map(cost, cases)) * len(config.targets) * _PASSES
    seconds = pace["core_seconds"] * work / usable_cores()
    if seconds > _WORTH_SAYING_SECONDS:
        streaming = ", streaming its weights" if pace["is_streamed"] else ""
        time = f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"
        progress.say(
            f"The reference will take roughly {time}{streaming}, or less if its cache holds some "
            "of the answers. `record` and `score --shard` can share that work among runners."
        )


def _pace(reference: CachedReference, cases: Sequence[Case]) -> dict[str, Any]:
    """Estimate the reference's speed from a few requests, which range from cheap to costly.

    The reference forecasts their times without loading its weights. In the result, `core_seconds`
    is the CPU time of one pass for each unit of a case's `cost`, which is about one generated
    token, and `is_streamed` says whether the weights will be read from disk as they are used.
    """
    by_cost = sorted(cases, key=lambda case: (cost(case), case.id))
    spread = by_cost[len(cases) // (2 * _SAMPLES) :: -(-len(cases) // _SAMPLES)]
    sample = [replace(case, requests=case.requests[:1]) for case in spread]
    forecast = reference.worker.forecast([raw_queries(case, "")[0] for case in sample])
    costs = (cost(case) for case, s in zip(sample, forecast.seconds, strict=True) if s)
    seconds = sum(forecast.seconds) / (sum(costs) or 1)
    return {"core_seconds": seconds * usable_cores(), "is_streamed": forecast.is_streamed}
