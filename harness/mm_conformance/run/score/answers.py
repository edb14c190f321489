"""What a single answer or request needs of the reference, asked at once."""

from collections.abc import Iterator
from dataclasses import replace

from mm_conformance.judge.structure import first_prompt_difference
from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import Job
from mm_conformance.recording.scores import Scores
from mm_conformance.run.dates import dates_in, days_around
from mm_conformance.run.score.assemble import assemble
from mm_conformance.run.score.plan import Pairing, Passes
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.run.score.rounds import compute_one


def scores_of(reference: CachedReference, passes: Passes) -> Scores:
    tables = compute_one(reference, passes)
    return assemble(passes, tables, reference.loaded.facts, reference.vocabulary)


def on_its_dates(
    reference: CachedReference, pairing: Pairing, query: Query, answer: Answer, asked_on: str
) -> list[Query]:
    """With the date that the target used, or without its prompt with each that it may have."""
    facts, theirs = pairing.reference.facts, answer.prompt_ids
    if not facts.dated_template or query.template is not None:
        return [query]
    nearby = [query.date, *days_around(asked_on)]
    if theirs is None:
        return [replace(query, date=day) for day in dict.fromkeys(nearby)]

    def candidates() -> Iterator[str | None]:
        yield query.date
        pieces = reference.vocabulary
        prompt = "".join(pieces[token] for token in pairing.in_vocabulary(theirs))
        yield from dates_in(prompt, facts.dated_template, asked_on)
        yield from nearby  # For a template that does more to a date than print it.

    for dated in (replace(query, date=day) for day in candidates()):
        ours = reference.prompt_ids(_as_given(pairing, dated))
        if first_prompt_difference(theirs, ours, facts.placeholder_ids) is None:
            return [dated]
    return [query]


def reference_text(reference: CachedReference, pairing: Pairing, query: Query) -> str:
    """The reference's own answer, which costs a pass for each token."""
    answer = reference.answer(_as_given(pairing, query))
    return scores_of(reference, pairing.alone(Job(query, answer.tokens), answer)).text


def check_media(reference: CachedReference, pairing: Pairing, query: Query) -> None:
    """Raises if the model's processor would cut a sound or a clip."""
    if query.media_of("audio") or query.media_of("video"):
        reference.check(_as_given(pairing, query))


def _as_given(pairing: Pairing, query: Query) -> Query:
    return pairing.at_model_rate(Job(query, ())).query
