"""Checks, before a target starts, that the reference's generating and scoring agree."""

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
"""The most requests with one mix of modalities on which the reference's self-check is tried."""


def check_itself(
    reference: CachedReference, cases: Sequence[Case], config: Config, cache: Cache
) -> bool:
    """Have a built-in reference check itself on one request for each mix of modalities.

    The reference generates a few tokens, and its scoring pass must give the same logprobs. A passed
    check is cached, and a failed check raises `WorkerError`. Return whether the reference should be
    released before a target starts, because it is on an accelerator or holds much of the memory.
    For a plugin reference, or with the option `check_itself` off, nothing is checked and the result
    is false.
    """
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
            if held := _check_until_one_passes(reference, cheapest, kind, config):
                cache.put(key, {})
                megabytes = held
    return config.reference_device != "cpu" or 8e6 * megabytes > (free_memory() or 0)


def _is_special(case: Case) -> bool:
    """Return whether the case brings its own processor options, templates or placeholders.

    Those may be wrong themselves, so a failure on such a case says nothing about the model.
    """
    return bool(case.processor_options) or any(r.templates or r.placeholders for r in case.requests)


def _check_until_one_passes(
    reference: CachedReference, cases: Sequence[Case], kind: str, config: Config
) -> int:
    """Run the self-check on each case until one passes, and return the reference's peak megabytes.

    Each case has one request, and `kind` names their modalities for the error message. Return 0 if
    every case is itself at fault, which the case's own result will report. Raise `WorkerError` if
    the reference is at fault.
    """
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
