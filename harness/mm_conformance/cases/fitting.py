"""Searches for the made-up text that gives a prompt an exact number of tokens.

Only the model's own template and tokenizer know how long a prompt is. So the search is a generator,
which yields a request, is sent the length of that request's prompt, and tries again.
"""

import itertools
import string
from collections.abc import Generator

from mm_conformance.cases.filling import SAMPLE, filler_text, testable_window
from mm_conformance.cases.model import REST, ExactLength, Request
from mm_conformance.protocol.reference import Sizes

Search = Generator[Request, int, Request | str | None]
"""Yields requests to measure, and returns the request that fits, or the reason why none does.

It returns None if the prompt cannot be measured even without made-up text.
"""

# The last few tokens are made up from one of these lists, whose items most tokenizers take for one
# token each. The words come first, since a repeated token can make a model unstable under rounding.
_WORDS = (" man", " and", " his", " son", " went", " to", " see", " the", " new", " house", " by")
_PADDINGS = (_WORDS, (" and",), (" a",), ("\n",), (".",), ("1",))
_NEAR, _TRIES = 8, 3


def search(request: Request, sizes: Sizes) -> Search:
    """Search for the text that the request's filler `rest` needs for the request's `length`.

    The number that is sent back must be what that `length` counts: the tokens of the whole prompt,
    or those up to the end of its media. `sizes` has the model's context and windows.
    """
    length = request.length
    assert length is not None
    shortest = yield request
    # An empty raw prompt has no tokens either, but unlike one that cannot be built, it can grow.
    if not shortest and not (yield _with_rest(request, _WORDS[0])):
        return None
    if isinstance(wanted := _wanted_tokens(length, shortest, sizes), str):
        return wanted
    if sizes.context and wanted + request.max_tokens > sizes.context:
        return f"it does not fit the model's {sizes.context} tokens"

    variant = next(filler.variant for filler in request.fillers if filler.size == REST)
    words = filler_text(wanted // 8 + 2, variant).split()
    words_per_token = len(SAMPLE.split()) / sizes.sample_tokens
    count, tokens = 0, shortest
    for _ in range(2 * _TRIES):
        if 0 <= wanted - tokens <= _NEAR:
            break
        step = round((wanted - tokens - _NEAR / 2) * words_per_token)
        count = max(0, count + (step or (1 if tokens < wanted else -1)))
        tokens = yield _with_rest(request, " ".join(words[:count]))
        if count and not tokens:
            return f"the reference does not take a prompt of {wanted} tokens"
    if tokens == wanted:
        return _with_rest(request, " ".join(words[:count]))

    for padding in _PADDINGS if tokens < wanted else ():
        times = wanted - tokens
        for _ in range(_TRIES):
            end = "".join(itertools.islice(itertools.cycle(padding), times))
            padded = _with_rest(request, (" ".join(words[:count]) + end).lstrip(" "))
            if (missing := wanted - (yield padded)) == 0:
                return padded
            if (times := times + missing) < 1:
                break
    return f"no made-up text gives it exactly {wanted} tokens on this model"


def _wanted_tokens(length: ExactLength, shortest: int, sizes: Sizes) -> int | str:
    """Return the number of tokens to reach on this model, or the reason why there is none.

    `shortest` is the number of tokens that the request has without any made-up text.
    """
    wanted = length.tokens
    if length.of == "window":
        if not (window := testable_window(sizes)):
            return "the model has no attention window that a test can cross"
        wanted = window - length.tokens
    if wanted < shortest and length.modulo:
        return shortest + (wanted - shortest) % length.modulo
    if wanted < shortest:
        return f"it asks for {wanted} tokens, and has at least {shortest} on this model"
    return wanted


def _with_rest(request: Request, text: str) -> Request:
    """Return the request with `text` in its filler `rest`, set off by a space from a next word."""
    rest = next(filler for filler in request.fillers if filler.size == REST)
    after = request.messages[rest.message].parts[rest.part + 1 :][:1]
    if text.endswith(tuple(string.ascii_letters)) and any(
        isinstance(part, str) and part[:1].strip() for part in after
    ):
        text += " "
    return request.with_fillers(
        lambda each: text if each is rest else str(request.messages[each.message].parts[each.part])
    )
