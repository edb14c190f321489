"""Has the reference measure the cases that are sized to the model. It loads no weight for that."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from mm_conformance.cases.filling import SAMPLE_SENTENCES, filled, filler_text
from mm_conformance.cases.model import Case
from mm_conformance.protocol.codec import MalformedError, digest, from_data, to_data
from mm_conformance.protocol.reference import Sizes
from mm_conformance.run.record.recorder import raw_queries
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.run.session import Session

_SAMPLE = filler_text(SAMPLE_SENTENCES)


def sized(session: Session, reference: CachedReference, cases: Sequence[Case]) -> list[Case]:
    if not (asking := [case for case in cases if case.is_sized]):
        return list(cases)
    sizes = _sizes(session, reference, asking)
    prompts = iter(sizes.prompts)
    return [
        filled(case, sizes, [next(prompts) for _ in case.requests]) if case.is_sized else case
        for case in cases
    ]


def _sizes(session: Session, reference: CachedReference, cases: Sequence[Case]) -> Sizes:
    if not reference.is_built_in:
        return Sizes(len(_SAMPLE.split()), (0,) * sum(len(case.requests) for case in cases))
    key = digest([reference.manifest, "sizes", [case.digest() for case in cases]])
    with contextlib.suppress(MalformedError):
        return from_data(Sizes, session.cache.get(key))
    queries = [replace(q, lora=False) for case in cases for q in raw_queries(case, "transformers")]
    session.cache.put(key, to_data(sizes := reference.measure(queries, _SAMPLE)))
    return sizes
