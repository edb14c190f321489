"""Asks the reference about one answer or request, and waits for the reply.

The diagnosis uses these functions to score single answers. `ScoringQueue`, which scores many cases
in a batch, uses them to check a request, find its date, and get the reference's own answer.
A `Pairing` plans the reference's forward passes for one target, and `Passes` are the passes for one
answer.
"""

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
from mm_conformance.worker.client import WorkerError


def scores_of(reference: CachedReference, passes: Passes) -> Scores:
    """Compute one answer's passes, and return the scores in the form that a recording holds.

    Raise `WorkerError` if the reference cannot score the answer.
    """
    tables = compute_one(reference, passes)
    return assemble(passes, tables, reference.loaded.facts, reference.vocabulary)


def dated_queries(
    reference: CachedReference, pairing: Pairing, query: Query, answer: Answer, asked_on: str
) -> list[Query]:
    """Return a copy of the query for each date that the target may have put in its prompt.

    If the answer has prompt ids, the list has one query, with the date that reproduces those ids.
    Otherwise the dates are the query's own and the three around `asked_on`. If the chat template
    prints no date or is not used, or if no date fits, the list has just the unchanged query.
    `asked_on` is the UTC day on which the target was asked.
    """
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
        yield from nearby  # A template may transform the date, so that no search finds it.

    for dated in (replace(query, date=day) for day in candidates()):
        ours = reference.prompt_ids(_as_given(pairing, dated))
        if first_prompt_difference(theirs, ours, facts.placeholder_ids) is None:
            return [dated]
    return [query]


def reference_text(reference: CachedReference, pairing: Pairing, query: Query) -> str:
    """Return the text of the reference's own greedy answer, which costs a pass for each token."""
    answer = reference.answer(_as_given(pairing, query))
    return scores_of(reference, pairing.alone(Job(query, answer.tokens), answer)).text


def check_request(reference: CachedReference, pairing: Pairing, query: Query) -> None:
    """Raise `WorkerError` if the query does not suit the model.

    That is so if its processor would cut the query's audio or video short, or if the query's
    `sampling` names a token that the model does not have.
    """
    if query.media_of("audio") or query.media_of("video"):
        reference.check(_as_given(pairing, query))
    size = pairing.reference.facts.vocabulary_size
    for name in ("logit_bias", "stop_token_ids") if query.sampling else ():
        if any(int(token) >= size for token in getattr(query.sampling, name)):
            text = f"sampling.{name}: the model lacks such a token. Give ids from 0 to {size - 1}."
            raise WorkerError("input", text)


def _as_given(pairing: Pairing, query: Query) -> Query:
    """Return the query as the reference takes it, with audio at the model's sample rate."""
    return pairing.at_model_rate(Job(query, ())).query
