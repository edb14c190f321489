"""Greedy decoding, for engines that give logits."""

import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mm_conformance.protocol.engine import TOP_K, Answer
from mm_conformance.protocol.query import Query


class Transcript:
    """Builds the `Answer` to one request from the logits of each decoding step."""

    def __init__(
        self, query: Query, prompt_ids: Sequence[int], end_ids: Collection[int], top_k: int = TOP_K
    ) -> None:
        self._limit, self._top_k = query.max_tokens, top_k
        self._prompt_ids = tuple(map(int, prompt_ids))
        stop_ids = query.sampling.stop_token_ids if query.sampling else ()
        self._end_ids = {*(() if query.ignore_eos else end_ids), *stop_ids}
        self._started = time.perf_counter()
        self._first_token_seconds: float | None = None
        self._ids: list[NDArray[Any]] = []
        self._logprobs: list[NDArray[Any]] = []
        self.tokens: list[int] = []
        self.stop: str | None = None

    def add(self, logits: NDArray[Any], token: int | None = None) -> None:
        """Record one step's token and its `top_k` best logprobs, unless the answer has ended.

        `token` is the token that the engine chose. None takes the token with the highest logit.
        Reaching the query's limit of tokens ends the answer and sets `stop`. So does an end token,
        unless the query has `ignore_eos`, and so does one of its `stop_token_ids`.
        """
        if self.stop:
            return
        if not self.tokens:
            self._first_token_seconds = time.perf_counter() - self._started
        logits = np.asarray(logits, np.float32).reshape(-1)
        best = int(logits.argmax())
        if token is not None and 0 <= token < len(logits) and logits[token] == logits[best]:
            best = token  # Of tokens that tie, the engine's choice must be among those listed.
        top = np.argpartition(-logits, self._top_k - 1)[: self._top_k]
        if best not in top:  # NaN sorts last, and must not vanish from the report.
            top[-1] = best
        top = top[np.argsort(-logits[top], kind="stable")]
        with np.errstate(all="ignore"):
            shifted = logits - logits[best]
            self._logprobs.append(shifted[top] - np.log(np.exp(shifted).sum(dtype=np.float64)))
        self._ids.append(top)
        self.tokens.append(best if token is None else token)
        if self.tokens[-1] in self._end_ids:
            self.stop = "stop"
        elif len(self.tokens) >= self._limit:
            self.stop = "length"

    def answer(self, *, batched: bool | None = None) -> Answer:
        shape = len(self.tokens), self._top_k
        return Answer(
            tuple(self.tokens),
            self.stop,
            self._prompt_ids,
            np.array(self._ids, np.int64).reshape(shape),
            np.array(self._logprobs, np.float64).reshape(shape),
            self._first_token_seconds,
            batched=batched,
        )


def greedy_decode(
    query: Query,
    prompt_ids: Sequence[int],
    end_ids: Collection[int],
    next_logits: Callable[[list[int]], NDArray[Any]],
    top_k: int = TOP_K,
) -> Answer:
    """Decode the query greedily, until an end token or its limit of tokens, and return the answer.

    `next_logits` is called with the answer's tokens so far, and returns the logits of the next
    token. In the first call, which is the prefill, the list of tokens is empty. `end_ids` are the
    end tokens, which do not stop a query that has `ignore_eos`. The answer holds `prompt_ids` as
    given, and the `top_k` best logprobs of each step.
    """
    transcript = Transcript(query, prompt_ids, end_ids, top_k)
    while not transcript.stop:
        transcript.add(next_logits(transcript.tokens))
    return transcript.answer(batched=False)
