"""Adds made-up text to prompts that ask for a length in tokens, such as the context's size.

A built-in reference measures the prompts, and loads no weights to do so.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mm_conformance.cases import fitting
from mm_conformance.cases.filling import SAMPLE, filled
from mm_conformance.cases.model import Case, Request
from mm_conformance.cases.queries import build_query
from mm_conformance.media.audio import to_mono
from mm_conformance.protocol.codec import MalformedError, digest, from_data, to_data
from mm_conformance.protocol.commands import Computed
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import Job, Pass, Sizes, media_end
from mm_conformance.run.record.queries import raw_queries
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.storage.cache import Cache


def sized(
    cases: Sequence[Case], reference: CachedReference, cache: Cache, date: str | None
) -> list[Case]:
    """Return the cases, with made-up text added to prompts that must have a certain length.

    A case that cannot be made to suit the model is marked as unfit. `date` is the run's date, which
    takes up tokens in a chat template that prints it.
    """
    if not (asking := [case for case in cases if case.is_sized]):
        return list(cases)
    sizes = _sizes(asking, reference, cache)
    prompts, done = iter(sizes.prompts), dict[str, Case]()
    for case in asking:
        own = [next(prompts) for _ in case.requests]
        # A raw prompt has no chat template to refuse it, and is empty until it is filled.
        is_refused = any(
            n == 0 and not r.templates for r, n in zip(case.requests, own, strict=True)
        )
        if case.skip_if_unsupported and reference.worker.is_built_in and is_refused:
            done[case.id] = replace(case, unfit="the model's chat template refuses its messages")
        else:
            done[case.id] = filled(case, sizes, own)
    exact = [c for c in done.values() if not c.unfit and any(r.length for r in c.requests)]
    done |= {case.id: case for case in _with_exact_lengths(exact, sizes, reference, cache, date)}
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
    queries = [replace(q, lora=False) for case in cases for q in raw_queries(case, "transformers")]
    cache.put(key, to_data(sizes := reference.worker.measure(queries, SAMPLE)))
    return sizes


def _with_exact_lengths(
    cases: Sequence[Case], sizes: Sizes, reference: CachedReference, cache: Cache, date: str | None
) -> list[Case]:
    """Return the cases with each exact length made up, or marked as unfit where one cannot be.

    The searches of all requests go on together, so the reference is asked only a few times. The
    lengths that it measures are cached.
    """
    searches = {
        (case.id, index): fitting.search(request, sizes)
        for case in cases
        for index, request in enumerate(case.requests)
        if request.length
    }
    by_id, found = {case.id: case for case in cases}, dict[tuple[str, int], Request | str]()
    tried = {place: next(search) for place, search in searches.items()}
    while tried:
        asked = [(by_id[case_id], request) for (case_id, _), request in tried.items()]
        lengths = _lengths(asked, reference, cache, date)
        for place, length in zip(list(tried), lengths, strict=True):
            try:
                tried[place] = searches[place].send(length)
            except StopIteration as end:
                found[place] = end.value
                del tried[place]

    def fitted(case: Case) -> Case:
        outcomes = [found.get((case.id, n), request) for n, request in enumerate(case.requests)]
        if reasons := [each for each in outcomes if isinstance(each, str)]:
            return replace(case, unfit=reasons[0])
        return replace(case, requests=tuple(r for r in outcomes if isinstance(r, Request)))

    return list(map(fitted, cases))


def _lengths(
    asked: Sequence[tuple[Case, Request]],
    reference: CachedReference,
    cache: Cache,
    date: str | None,
) -> list[int]:
    """Return, for each request, the number of tokens that its exact length counts.

    The number is 0 if the request's prompt cannot be built.
    """
    digests = {case.id: case for case, _ in asked}
    contents = [case.digest() for case in digests.values()], [r.messages for _, r in asked]
    key = digest([reference.manifest, "lengths", contents, date])
    if known := cache.get(key):
        return list(known["lengths"])
    queries = [replace(build_query(*each, "transformers"), lora=False, date=date) for each in asked]
    if reference.worker.is_built_in:
        sizes = reference.worker.measure(queries, SAMPLE)
        wholes = [each if isinstance(each, int) else 0 for each in sizes.prompts]
        ends = list(sizes.media_ends)
    else:
        prompts = _prompts_of_a_plugin(queries, reference)
        wholes = list(map(len, prompts))
        ends = [media_end(ids, reference.loaded.facts.placeholder_ids) for ids in prompts]
    lengths = [
        end if request.length and request.length.of == "media" else whole
        for (_, request), whole, end in zip(asked, wholes, ends, strict=True)
    ]
    cache.put(key, {"lengths": lengths})
    return lengths


def _prompts_of_a_plugin(
    queries: Sequence[Query], reference: CachedReference
) -> list[tuple[int, ...]]:
    """Return the ids of each query's prompt, or no ids where the plugin reference refuses it.

    A plugin need not be able to measure a prompt, so it is asked to score an empty answer.
    """
    rate, parts = reference.loaded.facts.audio_rate, list[Computed]()

    def empty_pass(query: Query) -> Pass:
        media = (to_mono(m, rate) if rate and m.modality == "audio" else m for m in query.media)
        return Pass(Job(replace(query, media=tuple(media)), ()), np.zeros((1, 1), np.int64))

    reference.score(list(map(empty_pass, queries)), parts.append)
    return [part.scored.prompt_ids if part.scored else () for part in parts]
