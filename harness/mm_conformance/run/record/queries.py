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
    """Return a query for each of the case's requests, with decoded media and no embeddings.

    `engine` is the engine's name, which selects a request's own template and placeholder.
    """
    return [build_query(case, request, engine) for request in case.requests]


def with_embeddings(
    case: Case, queries: Sequence[Query], send: str, embed: Callable[[Media, Query], Any]
) -> list[Query]:
    """Return the case's queries, with embeddings from `embed` for some of the media.

    An asset gets embeddings if its `send` setting equals `send`: `embeddings` for the reference's,
    or `own-embeddings` for the target's.
    """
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
    """Return the case's queries for a target, with the reference's embeddings where asked for.

    Embeddings that the target must make itself are not added. `target`, if given, lets the
    reference scale pictures as it will when it scores that target's answers.
    """
    embed = functools.partial(reference.embed, target=target)
    return with_embeddings(case, raw_queries(case, engine), "embeddings", embed)


def prepare_embeddings(config: Config, cases: Sequence[Case], reference: CachedReference) -> None:
    """Have the reference compute and cache the embeddings that cases send, and then release it.

    This is done before a target starts, since the target may occupy the reference's device. Nothing
    is done if no case sends the reference's embeddings. A `WorkerError` is ignored here, and is
    recorded when its case is asked.
    """
    wanting = [case for case in cases if case.sends("embeddings")]
    for case in wanting:
        with suppress(WorkerError):  # The error is recorded when the case's turn comes.
            target_queries(case, config.targets[0].engine_name, reference)
    if wanting:
        reference.release()
