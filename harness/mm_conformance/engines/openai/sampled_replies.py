"""Turns a server's reply to a sampled request into an `Answer`.

A sampled answer's tokens cannot be made up from its text, since the same text can be drawn as other
tokens. So only the ids that the server tells are used, even if they are only the first ones.
"""

import bisect
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mm_conformance.engines.openai import replies
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.engine import Answer, Refusal
from mm_conformance.protocol.query import Query

# A character has at most four bytes, so no more tokens than this can be left over at the limit.
_UNFINISHED_CHARACTER = 3
# llama.cpp's grammar allows a code fence around JSON, and its parser takes that out of the text.
_FENCE = re.compile(r"`+(js?o?n?)?\s*")


def sampled_answer(
    reply: replies.Reply, query: Query, prompter: Prompter, lookup: replies.TokenLookup, top_k: int
) -> Answer:
    """Return the reply's first answer, with any further ones as its `others`.

    Raise `Refusal` if the server has told no token ids.
    """
    choices = [reply, *(reply.others[index] for index in sorted(reply.others))]
    first, *others = (
        _answer(
            replace(each, prompt_ids=each.prompt_ids or reply.prompt_ids),
            query,
            prompter,
            lookup,
            top_k,
        )
        for each in choices
    )
    length = reply.usage.get("prompt_tokens")
    others = [replace(each, prompt_length=length) for each in others]
    return replace(first, prompt_length=length, others=tuple(others))


def _answer(
    reply: replies.Reply, query: Query, prompter: Prompter, lookup: replies.TokenLookup, top_k: int
) -> Answer:
    tokens, is_partial, is_whole_text = reply.token_ids, False, not reply.is_parsed
    if not tokens:
        told = [lookup.id_of(step) for step in reply.steps]
        tokens = [token for token in told if token is not None]
        if tokens != told or (reply.text and not told and not _may_hide_a_stop(reply, query)):
            raise Refusal("the server tells no token ids, so a sampled answer cannot be scored")
        spelt = _spelt(tokens, prompter.tokenizer)
        fence = _FENCE.match(spelt) if query.sampling and query.sampling.response_format else None
        # A parser's text lacks the reasoning, so there a gap shows only as a broken character.
        text = spelt.replace("\ufffd", "\x80")
        if not reply.is_parsed:
            text = (fence[0] if fence else "") + reply.text.lstrip()
        count = _before_a_gap(tokens, text, prompter.tokenizer)
        has_ended = tokens[-1:] and tokens[-1] in prompter.end_ids
        is_short = (
            reply.stop == "length" and 0 < query.max_tokens - len(tokens) <= _UNFINISHED_CHARACTER
        )
        is_partial = (
            count < len(tokens) or is_short or (not has_ended and _may_hide_a_stop(reply, query))
        )
        tokens, reply = tokens[:count], replace(reply, steps=reply.steps[:count])
        # A text that contradicts its tokens is kept, so that the check of its spelling fails.
        begin_alike = _begin_alike(tokens, text, prompter.tokenizer)
        is_partial = is_partial and begin_alike
        if fence and begin_alike and (not has_ended or spelt.rstrip("` \n") == text.rstrip()):
            is_whole_text = False
    steps = [replies.best_only(step, top_k) for step in reply.steps]
    answer = replies.answer_with(tokens, replace(reply, steps=steps), lookup, top_k)
    if is_partial or not is_whole_text:
        return replace(answer, text=None, final_text=reply.text, is_partial=is_partial)
    return answer


def _may_hide_a_stop(reply: replies.Reply, query: Query) -> bool:
    """Return whether the answer may have ended at a stop string, whose tokens are left out."""
    shows_all = reply.usage.get("completion_tokens") == len(reply.steps)
    return reply.stop == "stop" and bool(query.sampling and query.sampling.stop) and not shows_all


def _begin_alike(tokens: Sequence[int], text: str, tokenizer: Any) -> bool:
    """Return whether one of the text and what the tokens spell is the beginning of the other."""
    spelt, text = _spelt(tokens, tokenizer).rstrip(), text.strip()
    return text.startswith(spelt) or spelt.startswith(text)


def _spelt(tokens: Sequence[int], tokenizer: Any) -> str:
    settings = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    return str(tokenizer.decode(tokens, **settings)).lstrip()


def _before_a_gap(tokens: Sequence[int], text: str, tokenizer: Any) -> int:
    """Count the tokens before the first that the server has left out for being part of a character.

    If the tokens differ from the text anywhere else, all count, so that the difference is judged.
    """

    def spelt(count: int) -> str:
        return _spelt(tokens[:count], tokenizer)

    text = text.lstrip()
    if spelt(len(tokens)).rstrip() == text.rstrip():
        return len(tokens)
    counts = range(1, len(tokens) + 1)
    count = bisect.bisect(counts, False, key=lambda count: not text.startswith(spelt(count)))
    following = text[len(spelt(count)) :].lstrip(" ")[:1]
    return len(tokens) if following.isascii() else count
