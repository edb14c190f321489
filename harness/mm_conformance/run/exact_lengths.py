"""Has the reference measure prompts until each has the exact length that its request asks for."""

import itertools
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

_DIFFERENT_PROMPTS = (
    "the targets get different prompts, so no single text gives all of them the exact length"
)
_NO_ROOM = "its prompt leaves the model no room for an answer of `max_tokens`"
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
        lengths: list[int | str] = []
        for (_, request), (whole, end) in zip(asked, self._measured(asked, engine), strict=True):
            counts_media = whole and request.length and request.length.of == "media"
            lengths.append((end or _NO_MEDIA_TOKENS) if counts_media else whole)
        return lengths

    def have_room(
        self, asked: Sequence[tuple[Case, Request]], engine: str, context: int | None
    ) -> list[bool]:
        """Return, for each request, whether its longest answer fits the model behind its prompt.

        A plugin tells no context, so it is asked to score an answer of that length.
        """
        measured = self._measured(asked, engine, with_answer=True)
        return [
            bool(whole) and not (context and whole + request.max_tokens > context)
            for (_, request), (whole, _) in zip(asked, measured, strict=True)
        ]

    def _measured(
        self, asked: Sequence[tuple[Case, Request]], engine: str, *, with_answer: bool = False
    ) -> list[tuple[int, int]]:
        """Return the tokens of each request's whole prompt, and those up to the end of its media.

        Both are 0 if the reference refuses the prompt. With `with_answer`, that includes a plugin
        which refuses the prompt only together with the longest answer.
        """
        digests = [case.digest() for case in {case.id: case for case, _ in asked}.values()]
        contents = digests, [request.messages for _, request in asked], engine, self.date
        key = digest([self.reference.manifest, "measured", with_answer, contents])
        if known := self.cache.get(key):
            return [(whole, end) for whole, end in known["lengths"]]
        queries = [replace(build_query(*e, engine), lora=False, date=self.date) for e in asked]
        if self.reference.worker.is_built_in:
            sizes = self.reference.worker.measure(queries, SAMPLE)
            wholes = (each if isinstance(each, int) else 0 for each in sizes.prompts)
            lengths = list(zip(wholes, sizes.media_ends, strict=True))
        else:
            placeholders = self.reference.loaded.facts.placeholder_ids
            prompts = self._plugins_prompts(queries, with_answer=with_answer)
            lengths = [(len(ids), media_end(ids, placeholders)) for ids in prompts]
        # A plugin runs its model to measure a prompt, so its refusal may be only a passing one.
        if self.reference.worker.is_built_in or all(whole for whole, _ in lengths):
            self.cache.put(key, {"lengths": list(map(list, lengths))})
        return lengths

    def _plugins_prompts(
        self, queries: Sequence[Query], *, with_answer: bool
    ) -> list[tuple[int, ...]]:
        """Return the ids of each query's prompt, or no ids where the plugin reference refuses it.

        A plugin tells a prompt only by scoring an answer to it. That answer repeats an ordinary
        token, and has one token unless `with_answer` asks for the query's `max_tokens`.
        """
        facts, parts = self.reference.loaded.facts, list[Computed]()
        rate, special = facts.audio_rate, {*facts.end_ids, *facts.placeholder_ids}
        # Vocabularies keep their special tokens at either end.
        token = next(n for n in itertools.count(facts.vocabulary_size // 2) if n not in special)

        def probe(query: Query) -> Pass:
            media = (to_mono(m, rate) if rate and m.modality == "audio" else m for m in query.media)
            tokens = (token,) * (query.max_tokens if with_answer else 1)
            ids = np.zeros((len(tokens) + 1, 1), np.int64)
            return Pass(Job(replace(query, media=tuple(media)), tokens), ids)

        self.reference.score(list(map(probe, queries)), parts.append)
        return [part.scored.prompt_ids if part.scored else () for part in parts]


def with_exact_lengths(
    cases: Sequence[Case], engines: Sequence[str], sizes: Sizes, ruler: Ruler
) -> list[Case]:
    """Return the cases with each exact length made up, or marked as unfit where one cannot be.

    `engines` are the names of the targets' engines. The searches of all requests go on together, so
    the reference is asked only a few times. A case whose prompt the reference refuses outright is
    marked as unmeasured and is not skipped, so that the run tells why the prompt is refused.
    """
    by_id = {case.id: case for case in cases}
    found = dict[tuple[str, int], Request | str | None]()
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

    # The search has seen to the room only where it knew the context and the whole prompt's length.
    unsure = {
        (case_id, index): (by_id[case_id], request)
        for (case_id, index), request in found.items()
        if isinstance(request, Request) and request.length
        if request.length.of == "media" or not sizes.context
    }
    rooms = ruler.have_room([*unsure.values()], engines[0], sizes.context) if unsure else []
    found |= {place: _NO_ROOM for place, room in zip(unsure, rooms, strict=True) if not room}

    def fitted(case: Case) -> Case:
        outcomes = [found.get((case.id, n), request) for n, request in enumerate(case.requests)]
        if None in outcomes:
            return replace(case, is_unmeasured=True)
        if reasons := [each for each in outcomes if isinstance(each, str)]:
            return replace(case, unfit=reasons[0])
        return replace(case, requests=tuple(r for r in outcomes if isinstance(r, Request)))

    return list(map(fitted, cases))
