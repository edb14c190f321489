"""How two sides' torchvisions differ in scaling pictures."""

import re
from dataclasses import replace

from PIL.Image import Resampling

from mm_conformance.protocol.engine import EngineInfo
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import ModelFacts

FIRST_WITH_LANCZOS = 0, 27


def torchvision_of(info: EngineInfo) -> tuple[int, ...]:
    """Its major and minor version, or nothing if the engine does not tell."""
    return tuple(map(int, re.findall(r"\d+", info.versions.get("torchvision", ""))[:2]))


def have_two_torchvisions(target: EngineInfo, reference: EngineInfo) -> bool:
    return len({torchvision_of(target), torchvision_of(reference)} - {()}) > 1


def bicubic_for_lanczos(target: EngineInfo, facts: ModelFacts) -> set[str]:
    """The modalities for which transformers falls back to that filter, on this target."""
    if not () < torchvision_of(target) < FIRST_WITH_LANCZOS:
        return set()
    # Only images have a second back end.
    return set(facts.lanczos) - ({"image"} if target.resizer != "torchvision" else set())


def scaled_as_on(target: EngineInfo, facts: ModelFacts, query: Query) -> Query:
    """With the filter that the target falls back to, if it does."""
    seen = {item.modality for item in query.media} - {"audio"}
    asks = query.processor_options.get("resample", Resampling.LANCZOS) == Resampling.LANCZOS
    if not (seen and asks and seen <= bicubic_for_lanczos(target, facts)):
        return query
    options = query.processor_options | {"resample": int(Resampling.BICUBIC)}
    return replace(query, processor_options=options)
