"""Builds a case's queries: its requests with decoded media, or with embeddings of the media."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mm_conformance.cases.model import Case
from mm_conformance.cases.queries import build_query
from mm_conformance.protocol.engine import EngineInfo
from mm_conformance.protocol.query import Media, Query
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.settings.config import Config
from mm_conformance.worker.client import WorkerError


def raw_queries(case: Case, engine: str) -> list[Query]:
    return [build_query(case, request, engine) for request in case.requests]


def with_embeddings(
    case: Case, queries: Sequence[Query], send: str, embed: Callable[[Media, Query], Any]
) -> list[Query]:
    """With `embed`'s output for each asset that is sent so."""
    return [
        replace(
            query,
            media=tuple(
                replace(item, embeddings=embed(item, query)) if asset.send == send else item
                for asset, item in zip(request.assets, query.media, strict=True)
            ),
        )
        for request, query in zip(case.requests, queries, strict=True)
    ]


def target_queries(
    case: Case, engine: str, reference: CachedReference, target: EngineInfo | None = None
) -> list[Query]:
    """All that the target is sent, but for its own embeddings."""
    embed = functools.partial(reference.embed, target=target)
    return with_embeddings(case, raw_queries(case, engine), "embeddings", embed)


def prepare_embeddings(config: Config, cases: Sequence[Case], reference: CachedReference) -> None:
    """Into the cache, before the target holds its device."""
    wanting = [case for case in cases if case.sends("embeddings")]
    for case in wanting:
        with suppress(WorkerError):  # It is recorded when the case's turn comes.
            target_queries(case, config.targets[0].engine_name, reference)
    if wanting:
        reference.release()
