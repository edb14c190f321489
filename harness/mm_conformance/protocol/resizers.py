"""The differences between the target's and the reference's torchvision in scaling pictures."""

import re
from dataclasses import replace

from PIL.Image import Resampling

from mm_conformance.protocol.engine import EngineInfo
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import ModelFacts

FIRST_WITH_LANCZOS = 0, 27


def torchvision_of(info: EngineInfo) -> tuple[int, ...]:
    """Return the major and minor version of the engine's torchvision, or () if it does not tell."""
    return tuple(map(int, re.findall(r"\d+", info.versions.get("torchvision", ""))[:2]))


def have_two_torchvisions(target: EngineInfo, reference: EngineInfo) -> bool:
    """Return whether the two sides report different major or minor versions of torchvision."""
    return len({torchvision_of(target), torchvision_of(reference)} - {()}) > 1


def bicubic_for_lanczos(target: EngineInfo, facts: ModelFacts) -> set[str]:
    """Return the modalities that this target scales with a bicubic filter instead of Lanczos.

    transformers falls back to bicubic when its torchvision is too old to have a Lanczos filter.
    """
    if not () < torchvision_of(target) < FIRST_WITH_LANCZOS:
        return set()
    # Only images can be scaled by Pillow instead, which does have the filter.
    return set(facts.lanczos) - ({"image"} if target.resizer != "torchvision" else set())


def scaled_as_on(target: EngineInfo, facts: ModelFacts, query: Query) -> Query:
    """Return the query with a bicubic `resample` option, if the target uses that for Lanczos.

    The reference then scales pictures as a target with an old torchvision does. The query is
    changed only if the target falls back for all of its images and videos, and the query asks for
    no filter other than Lanczos.
    """
    seen = {item.modality for item in query.media} - {"audio"}
    asks = query.processor_options.get("resample", Resampling.LANCZOS) == Resampling.LANCZOS
    if not (seen and asks and seen <= bicubic_for_lanczos(target, facts)):
        return query
    options = query.processor_options | {"resample": int(Resampling.BICUBIC)}
    return replace(query, processor_options=options)
