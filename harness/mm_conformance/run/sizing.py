"""Adds made-up text to prompts that ask for a length in tokens, such as the context's size.

The reference measures the prompts, and loads no weights to do so.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from mm_conformance.cases.filling import SAMPLE_SENTENCES, filled, filler_text
from mm_conformance.cases.model import Case
from mm_conformance.protocol.codec import MalformedError, digest, from_data, to_data
from mm_conformance.protocol.reference import Sizes
from mm_conformance.run.record.queries import raw_queries
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.storage.cache import Cache

_SAMPLE = filler_text(SAMPLE_SENTENCES)


def sized(cases: Sequence[Case], reference: CachedReference, cache: Cache) -> list[Case]:
    """Return the cases, with made-up text added to prompts that must have a certain length.

    A case that cannot be made to suit the model is marked as unfit.
    """
    if not (asking := [case for case in cases if case.is_sized]):
        return list(cases)
    sizes = _sizes(asking, reference, cache)
    prompts = iter(sizes.prompts)
    return [
        filled(case, sizes, [next(prompts) for _ in case.requests]) if case.is_sized else case
        for case in cases
    ]


def _sizes(cases: Sequence[Case], reference: CachedReference, cache: Cache) -> Sizes:
    """Return the token counts of the cases' prompts and the model's limits, cached if possible.

    The result also counts the tokens of a sample of filler text. A plugin reference cannot measure,
    so each word of the sample then counts as one token, each prompt as 0, and no limit is known.
    """
    if not reference.worker.is_built_in:
        return Sizes(len(_SAMPLE.split()), (0,) * sum(len(case.requests) for case in cases))
    key = digest([reference.manifest, "sizes", [case.digest() for case in cases]])
    with contextlib.suppress(MalformedError):
        return from_data(Sizes, cache.get(key))
    queries = [replace(q, lora=False) for case in cases for q in raw_queries(case, "transformers")]
    cache.put(key, to_data(sizes := reference.worker.measure(queries, _SAMPLE)))
    return sizes
