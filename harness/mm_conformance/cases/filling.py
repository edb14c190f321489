"""Fills long prompts with made-up text, as much as a case asks for on the model under test.

A *filler* is a part of a message that gives only a length, and stands for made-up text of that
length.
"""

import random
from collections.abc import Sequence
from dataclasses import replace

from mm_conformance.cases.model import REST, Case, Filler, Request
from mm_conformance.protocol.reference import Sizes

SAMPLE_SENTENCES = 60
"""The number of made-up sentences that are tokenised to estimate the tokens in a sentence."""
# The longest context goes just past vLLM's usual prefill chunk of 8,192 tokens. It goes no
# further, since the reference runs on a CPU.
LONGEST_CONTEXT, _LONGEST_WINDOW = 8400, 16384
_PAST_THE_WINDOW = 300
# The tokens in a sentence are estimated from a sample, which is off by less than this factor.
_SLACK = 1.02

_TREES = ("Alder", "Birch", "Cedar", "Elm", "Hazel", "Larch", "Maple", "Oak", "Pine", "Willow")
_PLACES = ("Hill", "Bridge", "Marsh", "Point", "Wood", "Lake")
_ANIMALS = ("birds", "deer", "foxes", "frogs", "bees", "sheep", "fish")
_SKIES = ("rain", "fog", "snow", "sunshine", "wind")


def filler_text(sentences: int, variant: int = 0) -> str:
    """Return the given number of made-up sentences, which are the same on every call.

    Each `variant` gives another text. Within a variant, a longer text begins with the shorter text.
    """
    draw = random.Random(variant).random

    def one_of(words: Sequence[str]) -> str:
        return words[int(draw() * len(words))]

    return "".join(
        f"At {one_of(_TREES)} {one_of(_PLACES)} we counted {100 + int(draw() * 900)} "
        f"{one_of(_ANIMALS)} in the {one_of(_SKIES)}. "
        for _ in range(sentences)
    )


SAMPLE = filler_text(SAMPLE_SENTENCES)
"""The made-up text from which the tokens in a sentence and in a word are estimated."""


def filled(case: Case, sizes: Sizes, prompts: Sequence[int | str]) -> Case:
    """Return the case with made-up text in its fillers, the parts that give only a length.

    If the case is too long for the model, or needs an attention window that the model lacks, it is
    returned unfilled, with the reason in `unfit`. `sizes` holds the model's context length and
    attention windows. `prompts` has one entry for each request: the prompt's length in tokens
    without its fillers, or the reason why the model would cut the request's media short.
    """
    requests = []
    for request, prompt in zip(case.requests, prompts, strict=True):
        if isinstance(prompt, str):
            return replace(case, unfit=prompt)
        room = (sizes.context or 1 << 30) - prompt - request.max_tokens
        if any(f.size == "window" for f in request.fillers) and not testable_window(sizes):
            reason = (
                f"the model has no attention window or chunk of {_LONGEST_WINDOW} tokens or fewer"
            )
            return replace(case, unfit=reason)
        fixed = sum(_filler_tokens(f, sizes, 0) for f in request.fillers if f.size != "context")
        if (room := room - round(fixed * _SLACK**2)) < 0:
            return replace(case, unfit=f"it does not fit the model's {sizes.context} tokens")
        requests.append(_with_text(request, sizes, room))
    return replace(case, requests=tuple(requests))


def as_recorded(case: Case, recorded: Case | None) -> Case:
    """Return `case` with the choices that were made for `recorded`, its copy in a recording.

    These are whether the case uses the LoRA adapter, the made-up text in its prompts, and whether
    it was skipped as unfit for the model. A later command might choose otherwise. If `recorded` is
    None, the case is returned unchanged. If the two cases ask for made-up text of different lengths
    or in different places, only the choice of the adapter is taken over.
    """
    case = replace(case, on_base_model=recorded.on_base_model) if recorded else case
    if not recorded or not (case.is_sized or recorded.unfit):
        return case
    # Only the fillers are compared. Masking secrets may have changed the rest of the recorded
    # case, and the manifest's digests cover that rest.
    if [r.fillers for r in recorded.requests] != [r.fillers for r in case.requests]:
        return case
    requests = tuple(
        ours.with_fillers(lambda f, theirs=theirs: str(theirs.messages[f.message].parts[f.part]))  # type: ignore[misc]
        for ours, theirs in zip(case.requests, recorded.requests, strict=True)
    )
    case = replace(case, requests=requests, is_unmeasured=recorded.is_unmeasured)
    return replace(case, unfit=recorded.unfit)


def testable_window(sizes: Sizes) -> int:
    """Return the tokens in the longest attention window that a test prompt can exceed, or else 0.

    The window must be at most 16,384 tokens long (`_LONGEST_WINDOW`), and well short of the model's
    context.
    """
    most = min(_LONGEST_WINDOW, (sizes.context or _LONGEST_WINDOW) - 2 * _PAST_THE_WINDOW)
    return max((window for window in sizes.windows if window <= most), default=0)


def _filler_tokens(filler: Filler, sizes: Sizes, room: int) -> float:
    """Return the number of tokens of made-up text that a filler should hold.

    `room` is the filler's share of the tokens that are free in the model's context. A filler of
    size `context` gets a little less than that, and at most `LONGEST_CONTEXT`. A `window` filler
    goes a little past the attention window. A `rest` filler stays empty here, and fitting.py fills
    it. Any other filler states its own number.
    """
    if filler.size == REST:
        return 0
    if filler.size == "context":
        return min(LONGEST_CONTEXT, room / _SLACK**3)
    return (
        testable_window(sizes) + _PAST_THE_WINDOW if filler.size == "window" else int(filler.size)
    )


def _with_text(request: Request, sizes: Sizes, room: int) -> Request:
    """Return a copy of the request in which each filler holds made-up text of about its size.

    `room` is the number of tokens that the model's context still has free. It is divided evenly
    among the fillers of size `context`, and does not limit the other fillers.
    """
    room //= max(1, sum(filler.size == "context" for filler in request.fillers))
    per_token = _SLACK * SAMPLE_SENTENCES / sizes.sample_tokens
    return request.with_fillers(
        lambda each: filler_text(round(_filler_tokens(each, sizes, room) * per_token), each.variant)
    )
