"""Turns a server's reply into an `Answer`, which holds only as much detail as the server gave."""

import functools
import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mm_conformance.protocol.engine import Answer, Refusal
from mm_conformance.protocol.query import Query

# The fields in which vLLM, SGLang and LMDeploy give a choice's token ids.
_TOKEN_IDS = ("token_ids", "response_token_ids", "output_ids")


@dataclass
class Reply:
    """The content of one chat completion, gathered from all of its streamed events."""

    text: str = ""
    stop: str | None = None
    steps: list[dict[str, Any]] = field(default_factory=list)
    """The server's logprob entry for each generated token."""
    token_ids: list[int] = field(default_factory=list)
    prompt_ids: tuple[int, ...] | None = None
    usage: dict[str, Any] = field(default_factory=dict)
    first_token_seconds: float | None = None
    is_parsed: bool = False
    """Whether the server may have moved reasoning or tool calls out of `text`. If so, `text` need
    not spell all of the tokens."""
    texts: int = 0
    """The number of events that have brought some text."""
    others: dict[int, "Reply"] = field(default_factory=dict)
    """The further answers to a request with an `n` above 1, by their index."""
    timings: dict[str, Any] = field(default_factory=dict)
    """llama.cpp's figures on the request, which count its drafted tokens too."""

    @property
    def token_count(self) -> int:
        """The number of tokens so far. If the server tells none, each piece of text counts."""
        return max(len(self.token_ids), len(self.steps), self.texts)


class TokenLookup:
    """Finds token ids for servers that report tokens as text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def id_of(self, entry: dict[str, Any]) -> int | None:
        """Return the id of the token in one of the server's logprob entries.

        Return None if the entry has only text, and no token or several tokens are spelt that way.
        """
        if isinstance(entry.get("id"), int):
            return int(entry["id"])
        if "piece" in entry:
            return self._pieces.get(entry["piece"])
        if match := re.fullmatch(r"token_id:(\d+)", text := str(entry.get("token"))):
            return int(match[1])
        return self._ids.get(text)

    def spells(self, steps: Sequence[dict[str, Any]], text: str) -> bool:
        """Return whether there are logprob entries, and their tokens spell exactly this text."""
        ids = list(map(self.id_of, steps))
        if not ids or None in ids:
            return False
        return bool(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False) == text)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    @functools.cached_property
    def _pieces(self) -> dict[str, int]:
        """The token id for each entry of the tokenizer's vocabulary, such as `Ġthe`."""
        return dict(self._tokenizer.get_vocab())

    @functools.cached_property
    def _ids(self) -> dict[str, int | None]:
        """The token id for each token's text, or None for a text that several tokens share."""
        tokens, anchor = range(len(self._tokenizer)), self.encode("a")[-1]
        decode = functools.partial(self._tokenizer.batch_decode, clean_up_tokenization_spaces=False)
        # Some tokenizers drop a token's leading space when it stands alone. Servers do either.
        alone, skip = decode([[token] for token in tokens]), len(decode([[anchor]])[0])
        following = decode([[anchor, token] for token in tokens])
        ids: dict[str, int | None] = {}
        for token, first, second in zip(tokens, alone, following, strict=True):
            for text in {first, second[skip:]}:
                ids[text] = None if text in ids else token
        return ids


def collect(events: Iterable[dict[str, Any]], reply: Reply, on_token: Callable[[], None]) -> None:
    """Read the events of a completion into `reply`, and time a stream's first token.

    `on_token` is called after each event that comes once the answer has begun.
    """
    started = time.perf_counter()
    for event in events:
        reply.usage = event.get("usage") or reply.usage
        reply.timings = event.get("timings") or reply.timings
        for choice in event.get("choices") or ():
            index = choice.get("index") or 0
            _add(reply.others.setdefault(index, Reply()) if index else reply, choice, event)
            if "message" not in choice and reply.token_count:
                reply.first_token_seconds = (
                    reply.first_token_seconds or time.perf_counter() - started
                )
                on_token()


def _add(reply: Reply, choice: dict[str, Any], event: dict[str, Any]) -> None:
    """Add what one of an event's choices has brought to the reply for that choice."""
    if ids := event.get("prompt_token_ids") or choice.get("prompt_token_ids"):
        reply.prompt_ids = tuple(ids)
    said = choice.get("delta") or choice.get("message") or {}
    text = said.get("content") or choice.get("text") or ""
    reply.text += text
    reply.texts += bool(text)
    reply.is_parsed |= any(map(said.get, ("reasoning", "reasoning_content", "tool_calls")))
    logprobs = choice.get("logprobs") or {}
    own = _sglangs_steps(choice) or _lmdeploys_steps(choice)
    reply.steps += own or logprobs.get("content") or _raw_steps(logprobs)
    reply.token_ids += next(filter(None, map(choice.get, _TOKEN_IDS)), ())
    reply.stop = choice.get("finish_reason") or reply.stop


def chat_answer(reply: Reply, lookup: TokenLookup, top_k: int) -> Answer:
    """Turn a chat reply into an `Answer`, with up to `top_k` logprobs a step.

    If the server gave no usable token ids, its text is tokenised and the answer has no logprobs.
    Raise `Refusal` if the number of those tokens contradicts the server's own count.
    """
    chosen = [lookup.id_of(step) for step in reply.steps]
    known = [token for token in chosen if token is not None]
    tokens = reply.token_ids or (known if known == chosen else [])
    if is_from_text := not tokens or not (reply.token_ids or _matches_token_count(tokens, reply)):
        tokens, reply = lookup.encode(reply.text), replace(reply, steps=[])
        if not _matches_token_count(tokens, reply):
            raise Refusal(
                f"the server gave no usable token ids, and its text has {len(tokens)} tokens where "
                f"it counts {reply.usage['completion_tokens']}, so its answer cannot be scored"
            )
    answer = answer_with(tokens, reply, lookup, top_k)
    return replace(answer, text=None) if is_from_text or reply.is_parsed else answer


def answer_with(tokens: Sequence[int], reply: Reply, lookup: TokenLookup, top_k: int) -> Answer:
    """Return the `Answer` with these tokens, and with the reply's logprobs if each token has some.

    All steps are cut to as many logprobs as the step with the fewest has.
    """
    steps = zip(tokens, reply.steps, strict=True) if len(tokens) == len(reply.steps) else ()
    rows = [_step_logprobs(token, step, lookup, top_k) for token, step in steps]
    width = min(map(len, rows), default=0)
    table = np.array([row[:width] for row in rows if width], float).reshape(-1, width or 1, 2)
    return Answer(
        tuple(tokens),
        _stop(reply),
        reply.prompt_ids,
        table[:, :width, 0].astype(np.int64),
        table[:, :width, 1],
        reply.first_token_seconds,
        prompt_length=reply.usage.get("prompt_tokens"),
        text=reply.text,
    )


def best_only(step: dict[str, Any], top_k: int) -> dict[str, Any]:
    """Return a step's entry with only its `top_k` best tokens, in order.

    vLLM lists the chosen token first even if it is not among the best, and leaves out the last of
    those for it. So the adapter asks a sampled request for one more than it needs.
    """
    listed = list(step.get("top_logprobs") or ())
    if any(entry["logprob"] is None for entry in listed):
        return step
    values = [entry["logprob"] for entry in listed]
    if len(values) > 1 and values[0] <= min(values[1:]) < max(values):
        del listed[0]
    return step | {"top_logprobs": sorted(listed, key=lambda entry: -entry["logprob"])[:top_k]}


def transcription_answer(text: str, query: Query, lookup: TokenLookup) -> Answer:
    """Tokenise a transcript into an `Answer`, cut to the query's `max_tokens`.

    The answer has no logprobs. Its `stop` is `length` if the text reaches that limit, else `stop`.
    """
    # Servers strip the space that Whisper's first token has.
    tokens = lookup.encode(" " + text.strip()) if text.strip() else []
    stop = "length" if len(tokens) >= query.max_tokens else "stop"
    return Answer(tuple(tokens[: query.max_tokens]), stop)


def _sglangs_steps(choice: dict[str, Any]) -> list[dict[str, Any]]:
    """Return SGLang's logprobs as OpenAI-style entries with ids, or an empty list for other
    servers.

    SGLang's `logprobs` field has only text. Its `meta_info` has each token as (logprob, id, text).
    """
    meta = choice.get("meta_info") or {}
    chosen, tops = meta.get("output_token_logprobs") or (), meta.get("output_top_logprobs") or ()
    return [
        {
            "id": token[1],
            "logprob": token[0],
            "top_logprobs": [{"logprob": each[0], "id": each[1]} for each in top or ()],
        }
        for token, top in zip(chosen, tops or [None] * len(chosen), strict=False)
    ]


def _lmdeploys_steps(choice: dict[str, Any]) -> list[dict[str, Any]]:
    """Return LMDeploy's logprobs as OpenAI-style entries, or an empty list for other servers.

    LMDeploy names a token by its entry in the vocabulary, and not by its text. It leaves the chosen
    token out of `top_logprobs`. Its TurboMind engine takes the logprobs after the cuts, so that a
    greedy token stands alone there with a logprob of 0, which says nothing and is dropped.
    """

    def step(entry: dict[str, Any]) -> dict[str, Any]:
        if not (others := entry.get("top_logprobs")):
            return {"piece": entry["token"]}
        listed = [{"piece": each["token"], "logprob": each["logprob"]} for each in (entry, *others)]
        is_sound = all(each["logprob"] is not None for each in listed)
        ordered = sorted(listed, key=lambda each: -each["logprob"]) if is_sound else listed
        return listed[0] | {"top_logprobs": ordered}

    entries = (choice.get("logprobs") or {}).get("content") if choice.get("output_ids") else ()
    return list(map(step, entries or ()))


def _raw_steps(logprobs: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the logprobs of the endpoint for raw prompts as the entries that a chat reply has.

    That endpoint gives three lists: the tokens, their logprobs, and a map of each step's best.
    """
    tokens = logprobs.get("tokens") or ()
    tops = logprobs.get("top_logprobs") or [None] * len(tokens)
    return [
        {
            "token": token,
            "logprob": logprob,
            "top_logprobs": [{"token": t, "logprob": value} for t, value in (top or {}).items()],
        }
        for token, logprob, top in zip(
            tokens, logprobs.get("token_logprobs") or (), tops, strict=False
        )
    ]


def _stop(reply: Reply) -> str | None:
    return "stop" if reply.stop in ("tool_calls", "eos_token", "stop_sequence") else reply.stop


def _matches_token_count(tokens: list[int], reply: Reply) -> bool:
    """Return whether the number of tokens agrees with the server's `completion_tokens`.

    Return True if the server gave no count. If the answer stopped by itself, the count may be one
    higher, for an end token that the server does not show.
    """
    unseen = reply.usage.get("completion_tokens", len(tokens)) - len(tokens)
    return bool(unseen == 0 or (unseen == 1 and _stop(reply) == "stop"))


def _step_logprobs(
    token: int, step: dict[str, Any], lookup: TokenLookup, top_k: int
) -> list[tuple[int, float]]:
    """Return up to `top_k` of a step's best tokens as (id, logprob) pairs.

    `step` is the server's logprob entry, and `token` is the id that the server chose. If no best
    token can be identified, the chosen token stands alone, provided that it has a logprob. If it is
    not listed but ties with the best token, it is put first, and the last pair is dropped.
    """
    listed, chosen = _candidates(step, lookup)[:top_k], _chosen(token, step)
    if listed and chosen and token not in dict(listed) and chosen[0][1] == listed[0][1]:
        return (chosen + listed)[: len(listed)]
    return listed or chosen


def _chosen(token: int, step: dict[str, Any]) -> list[tuple[int, float]]:
    """Return `[(token, logprob)]` from the server's logprob entry `step` for the chosen `token`.

    A null logprob becomes NaN. The list is empty if the entry has no `logprob` field.
    """
    if "logprob" not in step:
        return []
    return [(token, np.nan if step["logprob"] is None else step["logprob"])]


def _candidates(step: dict[str, Any], lookup: TokenLookup) -> list[tuple[int, float]]:
    """Return a step's `top_logprobs` as (id, logprob) pairs, stopping before the first token whose
    id cannot be determined."""
    found = []
    for entry in step.get("top_logprobs") or ():
        if (token := lookup.id_of(entry)) is None:
            break
        # JSON has no NaN, so servers write null.
        found.append((token, np.nan if entry["logprob"] is None else entry["logprob"]))
    return found
