"""Has the reference prove, before a target starts, that it can drive the model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from mm_conformance.cases.model import Case
from mm_conformance.cases.shards import cost
from mm_conformance.judge.attempt import skip_reason
from mm_conformance.judge.privacy import shown_message
from mm_conformance.media.audio import to_mono
from mm_conformance.protocol.codec import digest
from mm_conformance.protocol.reference import CHECK_ITSELF
from mm_conformance.run.record.queries import raw_queries
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.settings.config import Config
from mm_conformance.storage.cache import Cache
from mm_conformance.worker.capacity import free_memory
from mm_conformance.worker.client import WorkerError

_TRIES = 3


def check_itself(
    reference: CachedReference, cases: Sequence[Case], config: Config, cache: Cache
) -> bool:
    """Once for each model and kind of request. Returns whether it is now in the target's way."""
    megabytes = 0
    if not reference.worker.is_built_in or config.reference_options.get(CHECK_ITSELF) is False:
        return False
    facts, by_kind = reference.loaded.facts, defaultdict(list)
    for case in cases:
        if not all(skip_reason(case, target, facts) for target in config.targets):
            alone = [replace(case, requests=(request,)) for request in case.requests]
            for kind, one in {" and ".join(sorted(a.modalities)): a for a in alone}.items():
                by_kind[kind or "text"].append(one)
    for kind, alike in sorted(by_kind.items()):
        key = digest([reference.manifest, "checked itself", kind])
        if cache.get(key) is None:
            cheapest = sorted(alike, key=lambda case: (_is_special(case), cost(case), case.id))[
                :_TRIES
            ]
            if held := _first_that_it_takes(reference, cheapest, kind, config):
                cache.put(key, {})
                megabytes = held
    return config.reference_device != "cpu" or 8e6 * megabytes > (free_memory() or 0)


def _is_special(case: Case) -> bool:
    """What it brings of its own may be wrong, which says nothing about the model."""
    return bool(case.processor_options) or any(r.templates or r.placeholders for r in case.requests)


def _first_that_it_takes(
    reference: CachedReference, cases: Sequence[Case], kind: str, config: Config
) -> int:
    """0 if each of these cases is at fault itself, which its own result will say."""
    facts, refusal = reference.loaded.facts, None
    for case in cases:
        (query,) = raw_queries(case, "transformers")
        media = (
            to_mono(item, facts.audio_rate)
            if facts.audio_rate and item.modality == "audio"
            else item
            for item in query.media
        )
        try:
            return reference.check_itself(replace(query, media=tuple(media)))
        except WorkerError as error:
            if error.kind == "timeout":
                raise
            if error.kind == "usage" or (error.kind != "input" and not _is_special(case)):
                why = shown_message(
                    str(error), config, may_quote=error.may_quote and case.line is not None
                )
                refusal = f"the reference cannot drive it with {kind}, as in {case.id}: {why}"
            if error.kind == "usage":
                break
    if refusal:
        raise WorkerError("usage", refusal)
    return 0
