"""Converts vLLM's request outputs into `Answer`s."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mm_conformance.protocol.engine import Answer

_TIMES = ("queued_ts", "scheduled_ts", "first_token_ts", "last_token_ts")


def answers_of(
    outputs: Sequence[Any], top_k: int, steps: float, preemptions: float | None
) -> list[Answer]:
    """Return an `Answer` for each output of one call to vLLM.

    Each answer keeps up to `top_k` logprobs a token. `steps` is the number of engine steps that the
    whole call took, or 0 if vLLM does not count them. `preemptions` is the number of preemptions
    during the call, or None if that is unknown.
    """
    answers = [answer_of(output, top_k, steps) for output in outputs]
    preempted = None if preemptions is None else preemptions > 0
    return [
        replace(answer, batched=_is_batched(answer, answers, steps), preempted=preempted)
        for answer in answers
    ]


def answer_of(output: Any, top_k: int, steps: float = 0) -> Answer:
    """Return the `Answer` for one request's output, which need not be finished."""
    first, *others = (_answer(output, each, top_k, steps) for each in output.outputs)
    return replace(first, others=tuple(others))


def _best(step: dict[int, Any], top_k: int) -> list[tuple[int, Any]]:
    """Return a step's `top_k` best tokens with their entries.

    vLLM lists the chosen token first, even if it is not among them. It is kept then only if it ties
    with the best.
    """
    chosen, *others = step.items()
    is_extra = len(others) >= top_k and chosen[1].logprob < others[0][1].logprob
    return (others if is_extra else [chosen, *others])[:top_k]


def _answer(output: Any, completion: Any, top_k: int, steps: float) -> Answer:
    rows = [_best(step, top_k) for step in completion.logprobs or ()]
    width = min(map(len, rows), default=0)
    ids = np.array([[token for token, _ in row[:width]] for row in rows], np.int64)
    logprobs = np.array([[entry.logprob for _, entry in row[:width]] for row in rows], float)
    times = {name: float(value) for name in _TIMES if (value := getattr(output.metrics, name, 0))}
    return Answer(
        tokens=tuple(completion.token_ids),
        stop=completion.finish_reason,
        prompt_ids=tuple(output.prompt_token_ids),
        top_ids=ids.reshape(len(rows), width),
        top_logprobs=logprobs.reshape(len(rows), width),
        first_token_seconds=getattr(output.metrics, "first_token_latency", None) or None,
        statistics={**times, "engine_steps": steps},
        routing=getattr(completion, "routed_experts", None),
        text=completion.text,
    )


def _is_batched(answer: Answer, answers: Sequence[Answer], steps: float) -> bool | None:
    """Return whether this answer's request ran at the same time as another, or None if unknown.

    `answers` are all answers of one call to vLLM, and `steps` is the number of engine steps that
    the call took, or 0 if unknown. If timestamps are missing, every request counts as batched if
    the call took fewer steps than it generated tokens.
    """
    if not all({"scheduled_ts", "last_token_ts"} <= set(each.statistics) for each in answers):
        return steps < sum(len(each.tokens) for each in answers) if steps else None
    own, others = answer.statistics, (each.statistics for each in answers if each is not answer)
    return any(
        other["scheduled_ts"] < own["last_token_ts"]
        and own["scheduled_ts"] < other["last_token_ts"]
        for other in others
    )
