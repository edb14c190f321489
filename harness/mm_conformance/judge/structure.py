"""Checks what must hold exactly in any precision: the prompt, the ids and the answer's ending."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.reference import ModelFacts
from mm_conformance.recording.scores import Scores
from mm_conformance.results.checks import Flaw

# Logprobs that an engine rounds to 16 bits can add up to a little more than 1.
_MOST_PROBABILITY = 1.05


def first_prompt_difference(
    target: Sequence[int], reference: Sequence[int], placeholders: Sequence[int]
) -> int | None:
    """Return the first position at which two prompts' ids differ, or None if they agree.

    Engines have their own placeholder ids for media, so any id may stand where the reference has a
    placeholder. If one prompt is only the beginning of the other, the position is the shorter
    prompt's length.
    """
    for position, (ours, theirs) in enumerate(zip(target, reference, strict=False)):
        if ours != theirs and theirs not in placeholders:
            return position
    return None if len(target) == len(reference) else min(len(target), len(reference))


def answer_flaws(
    answer: Answer,
    max_tokens: int,
    ignore_eos: bool,
    facts: ModelFacts | None,
    *,
    may_stop: bool = False,
    banned: Sequence[int] = (),
) -> Iterator[Flaw]:
    """Yield the ways in which an answer contradicts itself, its request or the model's facts.

    Examples are an id outside the vocabulary, a logprob that is not finite, and more tokens than
    `max_tokens`. This needs no reference, and runs under every `--check`. If `facts` is None, the
    vocabulary and the end tokens are not checked. `may_stop` says that the request gives the answer
    another reason to end than an end token, such as a stop string that it has reached. `banned`
    are the ids that the target was not free to choose.
    """
    if answer.prompt_ids is not None and answer.prompt_length not in (None, len(answer.prompt_ids)):
        text = f"it counts {answer.prompt_length} prompt tokens, and gives {len(answer.prompt_ids)}"
        yield Flaw("token", text, 0)
    yield from _logprob_flaws(answer, facts.vocabulary_size if facts else None, banned)
    end_ids = facts.end_ids if facts and not ignore_eos else ()
    yield from _ending_flaws(answer, max_tokens, end_ids, must_fill=ignore_eos and not may_stop)
    if (
        facts
        and not may_stop
        and stopped_unseen(answer, facts)
        and len(answer.tokens) == max_tokens
    ):
        text = f"the answer claims to stop at its limit of {max_tokens} tokens, with no end token"
        yield Flaw("stop", text, max_tokens)


def first_token_seconds(answer: Answer) -> float | None:
    """Return the engine's time to its first token, or None if that is missing or impossible."""
    seconds = answer.first_token_seconds
    return seconds if seconds is not None and 0 < seconds < math.inf else None


def prompt_flaws(answer: Answer, scores: Scores, facts: ModelFacts) -> Iterator[Flaw]:
    ours, theirs = answer.prompt_ids, scores.prompt_ids
    if ours is None and answer.prompt_length not in (None, len(theirs)):
        text = f"the prompt has {answer.prompt_length} tokens and the reference's {len(theirs)}"
        yield Flaw("prompt", text, 0)
    if ours is None or (at := first_prompt_difference(ours, theirs, facts.placeholder_ids)) is None:
        return

    def around(ids: Sequence[int]) -> str:
        return "".join(map(scores.piece, ids[at : at + 4]))

    lengths = f"the prompt has {len(ours)} tokens and the reference's {len(theirs)}"
    yield Flaw(
        "prompt",
        f"{lengths}; from token {at} it reads {around(ours)!r}, and the reference's "
        f"{around(theirs)!r}",
        0,
        without_quotes=f"{lengths}; they differ from token {at} on",
    )


def _logprob_flaws(
    answer: Answer, vocabulary_size: int | None, banned: Sequence[int]
) -> Iterator[Flaw]:
    tokens = np.array(answer.tokens, dtype=object)
    size = vocabulary_size or 1 << 62
    checks: list[tuple[str, str, Any]] = [
        ("token", "a token that the model does not have", (tokens < 0) | (tokens >= size))
    ]
    if answer.top_k:
        ids, logprobs = answer.top_ids, answer.top_logprobs
        ordered = np.sort(ids, axis=1)
        with np.errstate(all="ignore"):
            chosen = np.where(ids == tokens[:, None], logprobs, -np.inf).max(axis=1)
            best = np.where(np.isin(ids, banned), -np.inf, logprobs).max(axis=1)
            is_not_best = (chosen < best) & (answer.sampling is None)
            checks += [
                ("not-finite", "a logprob that is not finite", ~np.isfinite(logprobs).all(axis=1)),
                ("token", "an id that the model lacks", ((ids < 0) | (ids >= size)).any(axis=1)),
                ("top-k", "the same id twice", (ordered[:, 1:] == ordered[:, :-1]).any(axis=1)),
                ("top-k", "a token that is not its own best", is_not_best),
                (
                    "top-k",
                    "probabilities that add up to more than 1",
                    # Under a grammar, some of the logprobs only stand in for masked ones.
                    (np.exp(logprobs).sum(axis=1) > _MOST_PROBABILITY)
                    & (not answer.is_constrained),
                ),
            ]
    for kind, what, flags in checks:
        if flags.any():
            step = int(np.argmax(flags))
            yield Flaw(kind, f"at step {step} the target gives {what}", step)


def _ending_flaws(
    answer: Answer, max_tokens: int, end_ids: Sequence[int], *, must_fill: bool
) -> Iterator[Flaw]:
    count = len(answer.tokens)
    ends = [step for step, token in enumerate(answer.tokens[:-1]) if token in end_ids]
    if ends:
        yield Flaw("stop", f"the answer goes on after the end token at step {ends[0]}", ends[0])
    if count > max_tokens:
        yield Flaw("stop", f"the answer has {count} tokens, over its limit of {max_tokens}", count)
    elif answer.stop not in ("stop", "length"):
        why = f"the reason {answer.stop!r:.60}" if answer.stop else "no reason"
        text = f"the answer ends after {count} tokens with"
        yield Flaw("stop", f"{text} {why}", count, without_quotes=f"{text} no known reason")
    elif count < max_tokens and not answer.is_partial and (answer.stop == "length" or must_fill):
        yield Flaw("stop", f"the answer is cut off after {count} of {max_tokens} tokens", count)


def stopped_unseen(answer: Answer, facts: ModelFacts) -> bool:
    """Return whether the answer claims to have ended by itself, but shows no end token."""
    ends = (*facts.end_ids, *facts.optional_end_ids)
    shown = bool(answer.tokens) and answer.tokens[-1] in ends
    return answer.stop == "stop" and not shown
