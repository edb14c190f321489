"""Adds made-up text to prompts that ask for a length in tokens, such as the context's size.

A built-in reference measures the prompts, and loads no weights to do so.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from mm_conformance.cases.filling import SAMPLE, filled
from mm_conformance.cases.model import Case
from mm_conformance.protocol.codec import MalformedError, digest, from_data, to_data
from mm_conformance.protocol.reference import Sizes
from mm_conformance.run.exact_lengths import Ruler, with_exact_lengths
from mm_conformance.run.record.queries import raw_queries
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.storage.cache import Cache

# The engine whose raw templates count where a length need only be about right.
_MEASURED_AS = "transformers"


def sized(
    cases: Sequence[Case],
    engines: Sequence[str],
    reference: CachedReference,
    cache: Cache,
    date: str | None,
) -> list[Case]:
    """Return the cases, with made-up text added to prompts that must have a certain length.

    A case that cannot be made to suit the model is marked as unfit. `engines` are the names of the
    targets' engines. `date` is the run's date, which takes up tokens in a template that prints it.
    """
    if not (asking := [case for case in cases if case.is_sized]):
        return list(cases)
    sizes = _sizes(asking, reference, cache)
    prompts, done = iter(sizes.prompts), dict[str, Case]()
    for case in asking:
        own = [next(prompts) for _ in case.requests]
        # A raw prompt has no chat template to refuse it, and is empty until it is filled.
        is_refused = any(
            tokens == 0 and request.template_for(_MEASURED_AS) is None
            for request, tokens in zip(case.requests, own, strict=True)
        )
        if case.skip_if_unsupported and reference.worker.is_built_in and is_refused:
            done[case.id] = replace(case, unfit="the model's chat template refuses its messages")
        else:
            done[case.id] = filled(case, sizes, own)
    exact = [c for c in done.values() if not c.unfit and any(r.length for r in c.requests)]
    # A plugin need not survive media that its model does not take. The judge skips those cases.
    taken = set(model_modalities(reference, cache)) if exact else set()
    done |= {c.id: replace(c, is_unmeasured=True) for c in exact if not c.modalities <= taken}
    exact = [case for case in exact if case.modalities <= taken]
    fitted = with_exact_lengths(exact, engines, sizes, Ruler(reference, cache, date))
    done |= {case.id: case for case in fitted}
    return [done.get(case.id, case) for case in cases]


def model_modalities(reference: CachedReference, cache: Cache) -> tuple[str, ...]:
    """Return the kinds of input that the model takes. A built-in reference loads no weights."""
    if reference.worker.is_built_in:
        return _sizes([], reference, cache).modalities
    return reference.loaded.facts.modalities


def _sizes(cases: Sequence[Case], reference: CachedReference, cache: Cache) -> Sizes:
    """Return the token counts of the cases' prompts and the model's limits, cached if possible.

    The result also counts the tokens of a sample of filler text. A plugin reference cannot measure,
    so each word of the sample then counts as one token, each prompt as 0, and no limit is known.
    """
    if not reference.worker.is_built_in:
        return Sizes(len(SAMPLE.split()), (0,) * sum(len(case.requests) for case in cases))
    key = digest([reference.manifest, "sizes", [case.digest() for case in cases]])
    with contextlib.suppress(MalformedError):
        return from_data(Sizes, cache.get(key))
    queries = [replace(q, lora=False) for case in cases for q in raw_queries(case, _MEASURED_AS)]
    cache.put(key, to_data(sizes := reference.worker.measure(queries, SAMPLE)))
    return sizes
