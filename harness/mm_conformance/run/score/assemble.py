"""The last step of scoring: turns the reference's output into the `Scores` of a recording."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mm_conformance.judge.structure import first_prompt_difference
from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.reference import KEPT_IDS, ModelFacts, Scored
from mm_conformance.recording.scores import BEST, CHOSEN, END, Routers, Scores, Tail
from mm_conformance.run.score.compute import Tables, best_ids, logprobs_at
from mm_conformance.run.score.flips import routers_of
from mm_conformance.run.score.plan import Passes


def assemble(
    passes: Passes, tables: Tables, facts: ModelFacts, vocabulary: Sequence[str]
) -> Scores:
    """Return the `Scores` to record for one answer, from the results of its planned passes.

    Only the logprobs that the judge needs are kept: of the chosen token, the likeliest end token,
    the reference's best tokens and the target's top tokens. A sampled answer also gets a `Tail`.
    """
    scored, answer = tables.reference, passes.answer
    boosts = len(answer.sampling.boosted_ids) if answer.sampling else 0
    borders = [1, 1 + boosts, passes.ids.shape[1] - answer.top_k]
    chosen, boosted, ends, top = np.split(passes.ids, borders, axis=1)
    end = np.take_along_axis(ends, logprobs_at(scored, ends).argmax(axis=1)[:, None], 1)
    ids = np.hstack([chosen, end, tables.best_ids, top])
    reference = logprobs_at(scored, ids)

    def table_of(other: Scored) -> NDArray[np.float64]:
        rows = len(other.ids)  # A pass on blank media may cover only the answer's opening.
        return np.vstack([logprobs_at(other, ids[:rows]), reference[rows:]])

    others = {role: table_of(other) for role, other in tables.others.items()}

    def routers(plain: Scored | None, twin: Scored | None, flipped: Any) -> Routers | None:
        found = routers_of(plain, twin) if plain else None
        return replace(found, flipped=flipped) if found else None

    beside = tables.others.get
    shown = sorted(_shown_ids(answer, scored, ids, facts))
    return Scores(
        scored.prompt_ids,
        ids,
        reference,
        twin=others.get("twin"),
        second_input=passes.second_input,
        own=others.get("own"),
        own_twin=others.get("own_twin"),
        blank=others.get("blank"),
        pieces={str(n): vocabulary[n] for n in shown if 0 <= n < len(vocabulary)},
        text=scored.text,
        ranks=_ranks(scored, np.append(reference[:-1, CHOSEN], reference[-1, END])),
        date=passes.reference.query.date if facts.dated_template else None,
        routers=routers(scored, beside("twin"), others.get("flipped")),
        own_routers=routers(beside("own"), beside("own_twin"), others.get("own_flipped")),
        tail=_tail(scored, beside("twin") or scored, boosted, vocabulary)
        if answer.sampling
        else None,
    )


def _tail(scored: Scored, twin: Scored, boosted: NDArray[Any], vocabulary: Sequence[str]) -> Tail:
    """Return the reference's best tokens and the `boosted` ones, and what all the others have."""
    best = best_ids(scored, min(KEPT_IDS, len(vocabulary)))
    ids = np.hstack([best, boosted])
    logprobs = logprobs_at(scored, ids)
    is_repeat = (boosted[:, :, None] == best[:, None, :]).any(axis=2)
    is_counted = np.hstack([np.ones(best.shape, bool), ~is_repeat])
    rest = 1 - np.exp(logprobs).sum(axis=1, keepdims=True, where=is_counted)
    normalisers = None
    if scored.normalisers is not None and twin.normalisers is not None:
        normalisers = np.stack([scored.normalisers, twin.normalisers], axis=1).astype(np.float64)
    small = np.maximum(logprobs, np.finfo(np.float16).min).astype(np.float16)
    fragments = [n for n in np.unique(ids).tolist() if "\ufffd" in "".join(vocabulary[n : n + 1])]
    rest = np.log(np.maximum(rest, np.finfo(np.float32).tiny))
    return Tail(ids, small, np.isin(ids, fragments), rest, normalisers)


def _shown_ids(answer: Answer, scored: Scored, ids: NDArray[Any], facts: ModelFacts) -> set[int]:
    """Return the ids of the tokens whose text a report may have to show."""
    shown = {*answer.tokens, *ids[:, BEST].ravel().tolist(), *answer.top_ids.ravel().tolist()}
    ours, theirs = answer.prompt_ids or scored.prompt_ids, scored.prompt_ids
    if (at := first_prompt_difference(ours, theirs, facts.placeholder_ids)) is not None:
        shown.update(ours[at : at + 4], theirs[at : at + 4])
    if answer.is_constrained:  # The prompt's end says whether reasoning comes before the JSON.
        shown.update(theirs[-2:])
    return shown


def _ranks(scored: Scored, logprobs: NDArray[Any]) -> tuple[int, ...]:
    """Return, for each step, how many tokens in `scored` lie above that step's entry of `logprobs`.

    The count stops at `KEPT_IDS`, since the reference reports only that many of its best tokens.
    """
    rows = zip(scored.ids, scored.logprobs, logprobs, strict=True)
    return tuple(min(len(set(ids[row > own].tolist())), KEPT_IDS) for ids, row, own in rows)
