"""Finds, among the scores of a run of `stress`, those that serve one answer.

The reference scores each distinct answer to a request once, as a `Continuation`. An answer with the
same tokens, or with the first of them, is held to those same scores.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.serving import Arrival, Outcome
from mm_conformance.recording.entries import Continuation
from mm_conformance.recording.file import Recording
from mm_conformance.recording.scores import TOP, Routers, Scores

_RECENT_CASES = 64


def answer_in(outcome: Outcome) -> Answer | None:
    """Return the answer of an outcome as it is to be judged, or None if there is nothing to judge.

    A cancelled request is judged on the tokens that it had, as if that were its limit of tokens.
    """
    answer = outcome.answer
    if answer and outcome.ending == "cancelled":
        return replace(answer, stop="length", text=None, exact_text=None) if answer.tokens else None
    return answer


def begins_with(longer: Answer, answer: Answer) -> bool:
    """Return whether the scores of `longer` can serve `answer`, given its top ids.

    Both must have the same prompt and routing. The tokens must be equal, unless `answer` was cut
    short and has no text or ending that would have to be judged.
    """
    count = len(answer.tokens)
    is_cut = answer.stop == "length" and answer.text is None
    if answer.tokens != (longer.tokens[:count] if is_cut else longer.tokens):
        return False
    if answer.routing is None or longer.routing is None:
        has_routing_alike = answer.routing is longer.routing
    else:
        has_routing_alike = np.array_equal(answer.routing, longer.routing[: len(answer.routing)])
    return has_routing_alike and answer.prompt_ids == longer.prompt_ids


class Continuations:
    """The continuations of one target, read from a recording a case at a time."""

    def __init__(self, recording: Recording, target: str) -> None:
        self._recording, self._target = recording, target
        self._recorded = functools.lru_cache(_RECENT_CASES)(self._read)
        self._unrecorded: dict[str, list[Continuation]] = {}

    def add(self, entry: Continuation) -> None:
        """Make a continuation known that is not in the recording, such as one of a diagnosis."""
        self._unrecorded.setdefault(Arrival(entry.case, entry.request).key, []).append(entry)

    def readings(self, arrival: Arrival, answer: Answer, vocabulary_size: int) -> list[Scores]:
        """Return every set of scores that serves the answer, cut to its own tokens and top ids.

        The latest scores come first. The list is empty if the answer has not been scored yet.
        """
        recorded = self._recorded(arrival.case).get(arrival.request, ())
        wanted = np.clip(answer.top_ids, 0, vocabulary_size - 1)
        return [
            scores
            for entry in reversed([*recorded, *self._unrecorded.get(arrival.key, ())])
            if begins_with(entry.answer, answer)
            for scores in _fitted(entry, answer, wanted)
        ]

    def _read(self, case_id: str) -> dict[int, list[Continuation]]:
        by_request: dict[int, list[Continuation]] = {}
        for entry in self._recording.entries_of(case_id):
            if isinstance(entry, Continuation) and entry.target == self._target:
                by_request.setdefault(entry.request, []).append(entry)
        return by_request


def _fitted(entry: Continuation, answer: Answer, wanted: NDArray[Any]) -> Iterator[Scores]:
    """Yield each of the entry's readings as if it had been made for `answer` alone.

    `wanted` has the answer's top ids. A reading that lacks any of them is left out.
    """
    count = len(answer.tokens)
    for scores in entry.readings:
        if len(scores.ranks) != len(entry.answer.tokens) + 1 or scores.ids.shape[1] < TOP.start:
            continue
        if answer.sampling and not scores.tail:
            continue
        columns = np.zeros((count + 1, TOP.start + answer.top_k), np.int64)
        columns[:, : TOP.start] = np.arange(TOP.start)
        if answer.top_k:
            equal = wanted[:, :, None] == scores.ids[:count, None, :]
            if not equal.any(axis=2).all():
                continue
            columns[:count, TOP] = equal.argmax(axis=2)
        cut = _with_columns(scores, columns)
        if count < len(entry.answer.tokens):
            text = "" if scores.exact_text else "".join(map(scores.piece, answer.tokens))
            cut = replace(cut, text=text, exact_text=scores.exact_text and (0,))
        yield cut


def _with_columns(scores: Scores, columns: NDArray[Any]) -> Scores:
    """Return the scores with only the first rows, and in each row only the given columns."""
    rows = len(columns)
    place = np.arange(rows)[:, None], columns

    def cut(table: Any) -> Any:
        return None if table is None else table[place]

    def cut_routers(routers: Routers | None) -> Routers | None:
        if routers is None:
            return None
        tokens = len(scores.prompt_ids) + rows - 1
        leads, noise = routers.leads[:tokens], routers.noise[:tokens]
        return Routers(routers.is_replayed, leads, noise, cut(routers.flipped))

    tables = ("ids", "reference", "twin", "own", "own_twin", "blank")
    return replace(
        scores,
        **{name: cut(getattr(scores, name)) for name in tables},
        ranks=scores.ranks[:rows],
        tail=scores.tail and scores.tail.first(rows),
        routers=cut_routers(scores.routers),
        own_routers=cut_routers(scores.own_routers),
    )
