"""Has the reference measure prompts until each has the exact length that its request asks for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mm_conformance.cases import fitting
from mm_conformance.cases.filling import SAMPLE
from mm_conformance.cases.model import Case, Request
from mm_conformance.cases.queries import build_query
from mm_conformance.media.audio import to_mono
from mm_conformance.protocol.codec import digest
from mm_conformance.protocol.commands import Computed
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import Job, Pass, Sizes, media_end
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.storage.cache import Cache

_DIFFERENT_PROMPTS = "the targets get different prompts, so no one text gives them all its length"
_NO_MEDIA_TOKENS = "no token of its prompt is known to stand for the media on this model"


@dataclass(frozen=True)
class Ruler:
    """Measures prompts with the reference, and caches their lengths."""

    reference: CachedReference
    cache: Cache
    date: str | None

    def lengths(self, asked: Sequence[tuple[Case, Request]], engine: str) -> list[int | str]:
        """Return, for each request, the number of tokens that its exact length counts.

        The prompts are those that the named engine gets. The number is 0 if a prompt cannot be
        built. If it can be built but has nothing to count, the reason stands in place of a number.
        """
        digests = [case.digest() for case in {case.id: case for case, _ in asked}.values()]
        contents = digests, [request.messages for _, request in asked], engine, self.date
        key = digest([self.reference.manifest, "lengths", contents])
        if known := self.cache.get(key):
            return list(known["lengths"])
        queries = [replace(build_query(*e, engine), lora=False, date=self.date) for e in asked]
        lengths: list[int | str] = []
        for (_, request), (whole, end) in zip(asked, self._measure(queries), strict=True):
            counts_media = whole and request.length and request.length.of == "media"
            lengths.append((end or _NO_MEDIA_TOKENS) if counts_media else whole)
        self.cache.put(key, {"lengths": lengths})
        return lengths

    def _measure(self, queries: Sequence[Query]) -> list[tuple[int, int]]:
        """Return the tokens of each query's whole prompt, and those up to the end of its media."""
        if self.reference.worker.is_built_in:
            sizes = self.reference.worker.measure(queries, SAMPLE)
            wholes = (each if isinstance(each, int) else 0 for each in sizes.prompts)
            return list(zip(wholes, sizes.media_ends, strict=True))
        placeholders = self.reference.loaded.facts.placeholder_ids
        return [(len(ids), media_end(ids, placeholders)) for ids in self._plugins_prompts(queries)]

    def _plugins_prompts(self, queries: Sequence[Query]) -> list[tuple[int, ...]]:
        """Return the ids of each query's prompt, or no ids where the plugin reference refuses it.

        A plugin tells neither a prompt's length nor its context, so it is asked to score an answer
        of the greatest length, which is made of end tokens.
        """
        facts, parts = self.reference.loaded.facts, list[Computed]()
        rate = facts.audio_rate

        def probe(query: Query) -> Pass:
            media = (to_mono(m, rate) if rate and m.modality == "audio" else m for m in query.media)
            tokens = facts.end_ids[:1] * query.max_tokens
            ids = np.zeros((len(tokens) + 1, 1), np.int64)
            return Pass(Job(replace(query, media=tuple(media)), tokens), ids)

        self.reference.score(list(map(probe, queries)), parts.append)
        return [part.scored.prompt_ids if part.scored else () for part in parts]


def with_exact_lengths(
    cases: Sequence[Case], engines: Sequence[str], sizes: Sizes, ruler: Ruler
) -> list[Case]:
    """Return the cases with each exact length made up, or marked as unfit where one cannot be.

    `engines` are the names of the targets' engines. The searches of all requests go on together, so
    the reference is asked only a few times.
    """
    by_id, found = {case.id: case for case in cases}, dict[tuple[str, int], Request | str]()
    searches = dict[tuple[str, int], fitting.Search]()
    for case in cases:
        for index, request in ((n, each) for n, each in enumerate(case.requests) if each.length):
            if len({(request.template_for(e), request.placeholder_for(e)) for e in engines}) > 1:
                found[case.id, index] = _DIFFERENT_PROMPTS
            else:
                searches[case.id, index] = fitting.search(request, sizes)

    tried = {place: next(search) for place, search in searches.items()}
    while tried:
        asked = [(by_id[case_id], request) for (case_id, _), request in tried.items()]
        for place, length in zip(list(tried), ruler.lengths(asked, engines[0]), strict=True):
            if isinstance(length, str):
                found[place] = length
                continue
            try:
                tried[place] = searches[place].send(length)
            except StopIteration as end:
                found[place] = end.value
        tried = {place: request for place, request in tried.items() if place not in found}

    def fitted(case: Case) -> Case:
        outcomes = [found.get((case.id, n), request) for n, request in enumerate(case.requests)]
        if reasons := [each for each in outcomes if isinstance(each, str)]:
            return replace(case, unfit=reasons[0])
        return replace(case, requests=tuple(r for r in outcomes if isinstance(r, Request)))

    return list(map(fitted, cases))
