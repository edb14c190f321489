"""Gathers what is known of the tokens that a sampler could choose at each step of an answer.

The target's own logprobs are used for the tokens that it lists, so that its rounding does not
enter. The reference supplies the others, and the noise says how far off those may be.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mm_conformance.judge import noise
from mm_conformance.judge.baseline import Baseline
from mm_conformance.judge.subject import Standard
from mm_conformance.protocol.engine import FEWEST_LOGPROBS, Answer
from mm_conformance.protocol.reference import KEPT_IDS
from mm_conformance.recording.scores import CHOSEN, Scores, Tail

Table = NDArray[np.float64]
Mask = NDArray[np.bool_]
Counts = NDArray[np.int64]

REST = -1
"""The last column, which stands for all tokens that have no column of their own."""
NGRAMS = (2, 3, 5)
"""The usual numbers of tokens that must repeat for n-gram speculation to make a draft."""
# A listed logprob may be off by this much. That covers float32, and a server's four decimals.
_ROUNDING = 1e-3
_ROUNDING_OF_16_BITS = 2.0**-8
_NEVER = -1e4
_UNKNOWN_NORMALISER = 1e3
_STEPS_AT_A_TIME = 256


@dataclass(frozen=True)
class Candidates:
    """The candidate tokens at some steps.

    Every array has a row for each step. It has either one column, or one for each of the
    reference's best tokens and boosted tokens, and then the column `REST`. All but the last three
    were settled before the step's token was drawn.
    """

    ids: Counts
    """The id of each column's token. It is negative for `REST`, and for an unused column."""
    logprobs: Table
    """The raw logprobs. For `REST`, it is that of the best token that has no column."""
    is_listed: Mask
    """Whether the logprob is the target's own, and not the reference's."""
    rounding: Table
    """How far the target's own logprobs may have been rounded."""
    noise: Table
    """The usual distance between the reference's logprob of a token and the target's."""
    ceiling: Table
    """The target's lowest listed logprob, which no other token can exceed."""
    rest: Table
    """The probability that the tokens of `REST` have together."""
    size: Table
    """The number of tokens in the model's vocabulary."""
    normaliser: Table
    """What turns a logprob into its logit when it is added."""
    normaliser_noise: Table
    position: Counts
    """The number of tokens that the answer has before the step."""
    prompt_length: Counts
    in_answer: Counts
    """How often the token occurs in the answer before the step."""
    in_prompt: Counts
    is_draft: Mask
    """Whether the token has followed the last two tokens before, so that n-grams would draft it."""
    repeated: Counts
    """How many of the last tokens have stood together before, up to the longest of `NGRAMS`."""
    is_end: Mask
    may_be_end: Mask
    """Whether the token is an end token, or one that an engine may take for an end token."""
    is_fragment: Mask
    """Whether the token is only a part of a character."""
    ignores_end: Mask
    after_best: Mask
    """Whether the step before has chosen the token with the highest raw logprob."""
    chosen: Counts
    """The column of the token that the target chose."""
    chosen_id: Counts
    chosen_logprob: Table
    """The reference's logprob of the chosen token."""

    def __len__(self) -> int:
        return len(self.ids)

    def at_chosen(self, table: NDArray[Any]) -> NDArray[Any]:
        """Return each step's value for the chosen token, from a table of steps and columns."""
        return np.asarray(table[..., np.arange(len(self)), self.chosen[:, 0]])

    def rows(self, which: slice | NDArray[Any]) -> "Candidates":
        return Candidates(*(getattr(self, each.name)[which] for each in fields(self)))

    def naming_the_chosen(self) -> "Candidates":
        """Add a column before `REST`, for the chosen token at each step where it has none.

        A cut can then be held to the token's own logprob. The result is of no use to a bet, since
        it depends on what was drawn. The token counts as one that no penalty has changed.
        """
        is_far = self.at_chosen(self.ids)[:, None] < 0
        added = {
            "ids": np.where(is_far, self.chosen_id, REST)[:, 0],
            "logprobs": np.where(is_far, self.chosen_logprob, _NEVER)[:, 0],
        }
        tables = {each.name: getattr(self, each.name) for each in fields(self)}
        wider = {
            name: np.insert(table, REST, added.get(name, 0), axis=1)
            for name, table in tables.items()
            if table.shape == self.ids.shape
        }
        # The new column has the number that `REST` had, so `chosen` stays as it is.
        return replace(self, **wider)

    def in_parts(self) -> Iterator["Candidates"]:
        """Yield the steps in short runs, so that a long answer needs no more memory."""
        for start in range(0, len(self), _STEPS_AT_A_TIME):
            yield self.rows(slice(start, start + _STEPS_AT_A_TIME))

    @staticmethod
    def joined(parts: Sequence["Candidates"]) -> "Candidates":
        """Put the steps of several answers with the same sampling parameters together."""
        names = (each.name for each in fields(Candidates))
        return Candidates(*(np.concatenate([getattr(p, name) for p in parts]) for name in names))


def candidates_of(
    answer: Answer, scores: Scores, baseline: Baseline, standard: Standard, *, ignore_eos: bool
) -> Candidates:
    """Return the candidates at each step of a sampled answer, whose scores have a tail."""
    assert scores.tail is not None
    count, facts = len(answer.tokens), standard.facts
    tail, tokens = scores.tail.first(count), scores.ids[:count, CHOSEN]
    ids, logprobs = _columns(tail)
    rest, ceiling = np.exp(tail.rest), np.zeros((count, 1))
    is_listed, rounding = np.zeros(ids.shape, bool), np.full((count, 1), _ROUNDING)
    if answer.top_k >= FEWEST_LOGPROBS:
        own = answer.top_logprobs
        equal = ids[:, :, None] == answer.top_ids[:, None, :]
        is_listed = np.asarray(equal.any(axis=2))
        logprobs = np.where(is_listed, np.take_along_axis(own, equal.argmax(axis=2), 1), logprobs)
        ceiling = own.min(axis=1, keepdims=True)
        # A listed token that is far down in the reference's order has no column, and joins `REST`.
        strays = np.where(~equal.any(axis=1), own, -np.inf)
        logprobs[:, REST] = np.maximum(logprobs[:, REST], strays.max(axis=1))
        ceiling = np.maximum(ceiling, strays.max(axis=1, keepdims=True))
        rest = rest + np.exp(strays).sum(axis=1, keepdims=True)
        is_short = (np.abs(own.astype(np.float16) - own) < 1e-6).all(axis=1, keepdims=True)
        rounding = rounding + is_short * _ROUNDING_OF_16_BITS * np.abs(ceiling)

    spread = _noise(answer, baseline)[:, None] * standard.policy.tolerance
    sides = np.zeros((count, 2)) if tail.normalisers is None else tail.normalisers
    shift = _running(np.abs(sides[:, 1] - sides[:, 0]))[:, None]
    is_chosen = ids == tokens[:, None]
    chosen = np.where(is_chosen.any(axis=1), is_chosen.argmax(axis=1), ids.shape[1] - 1)
    prompt, position = np.array(scores.prompt_ids, np.int64), np.arange(count)[:, None]
    return Candidates(
        ids=ids,
        logprobs=logprobs,
        is_listed=is_listed,
        rounding=rounding,
        noise=spread,
        ceiling=ceiling,
        rest=rest,
        size=np.full((count, 1), float(facts.vocabulary_size)),
        normaliser=sides[:, :1],
        normaliser_noise=spread + (_UNKNOWN_NORMALISER if tail.normalisers is None else shift),
        position=position,
        prompt_length=np.full((count, 1), len(prompt)),
        in_answer=_occurrences(tokens, ids, position),
        in_prompt=_occurrences(prompt, ids, np.full((count, 1), len(prompt))),
        is_draft=_is_draft(prompt, tokens, ids),
        repeated=_repeated(np.concatenate([[REST], prompt, tokens]))[len(prompt) + position],
        is_end=np.isin(ids, facts.end_ids),
        may_be_end=np.isin(ids, (*facts.end_ids, *facts.optional_end_ids)),
        is_fragment=np.hstack([tail.is_fragment, np.zeros((count, 1), bool)]),
        ignores_end=np.full((count, 1), ignore_eos),
        after_best=np.append(False, chosen == logprobs.argmax(axis=1))[:count, None],
        chosen=chosen[:, None],
        chosen_id=tokens[:, None],
        chosen_logprob=scores.reference[:count, CHOSEN, None],
    )


def _columns(tail: Tail) -> tuple[Counts, Table]:
    """Return the ids and the reference's logprobs of the columns, with any repeat left unused."""
    best, boosted = np.split(tail.ids, [KEPT_IDS], axis=1)
    is_repeat = np.hstack(
        [np.zeros(best.shape, bool), (boosted[:, :, None] == best[:, None, :]).any(axis=2)]
    )
    logprobs = tail.logprobs.astype(np.float64)
    lowest = logprobs[:, best.shape[1] - 1, None]
    return (
        np.hstack([np.where(is_repeat, REST, tail.ids), np.full((len(best), 1), REST)]),
        np.hstack([np.where(is_repeat, _NEVER, logprobs), lowest]),
    )


def _noise(answer: Answer, baseline: Baseline) -> Table:
    """Return how far the target's logprobs usually lie from the reference's, at each step.

    The target's measured error counts too, so that a wrong model is not taken for a wrong sampler.
    """
    steps = baseline.measured
    if answer.top_k >= FEWEST_LOGPROBS:
        return _running(np.maximum(steps.uncentred, steps.uncentred_floor))
    # Without logprobs, a flipped router of experts cannot be seen.
    floors = noise.step_floors(baseline.steps, baseline.bound).clip(baseline.flips.spike)
    return np.asarray(np.maximum(floors, steps.uncentred_floor))


def _running(values: Table) -> Table:
    """Raise each step's value to the RMS of the steps so far, and to the lowest noise floor."""
    so_far = np.sqrt(np.cumsum(values**2) / np.arange(1, len(values) + 1))
    return np.asarray(np.maximum(values, so_far).clip(noise.FIXED_FLOOR))


def _occurrences(sequence: Counts, wanted: Counts, before: Counts) -> Counts:
    """Count how often each of the `wanted` values occurs in the first `before` of `sequence`."""
    values, names = np.unique(np.append(sequence, REST - 1), return_inverse=True)
    room = len(sequence) + 1
    keys = np.sort(names[:-1] * room + np.arange(len(sequence)))
    name = np.searchsorted(values, wanted).clip(max=len(values) - 1)
    counts = np.searchsorted(keys, name * room + before) - np.searchsorted(keys, name * room)
    return np.where(values[name] == wanted, counts, 0)


def _repeated(text: Counts) -> Counts:
    """Return, for each token, the length of the longest n-gram that it ends and that is not new."""
    lengths, ngrams = np.zeros(len(text), np.int64), text
    for _ in range(max(NGRAMS)):
        _, first, names = np.unique(ngrams, return_index=True, return_inverse=True)
        lengths += first[names] < np.arange(len(text))
        ngrams = text * (len(text) + 1) + np.append(len(text), names[:-1])
    return lengths


def _is_draft(prompt: Counts, tokens: Counts, ids: Counts) -> Mask:
    """Return whether each candidate has followed the step's last two tokens earlier in the text."""
    text, bits = np.concatenate([[0, 0], prompt, tokens]).astype(np.int64), 21
    contexts = (text[:-2] << 2 * bits) | (text[1:-1] << bits)
    before = len(prompt) + np.arange(len(tokens))[:, None]
    return (_occurrences(contexts | text[2:], contexts[before] | ids, before) > 0) & (ids >= 0)
