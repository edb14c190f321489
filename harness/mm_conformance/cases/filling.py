"""Fills a case's prompts with as much text as it asks for, on the model at hand."""

import random
from collections.abc import Sequence
from dataclasses import replace

from mm_conformance.cases.model import Case, Filler, Request
from mm_conformance.protocol.reference import Sizes

SAMPLE_SENTENCES = 60
# Past vLLM's usual chunk of 8,192 tokens, and no further, since the reference is a CPU.
LONGEST_CONTEXT, _LONGEST_WINDOW = 8400, 16384
_PAST_THE_WINDOW = 300
# The sentences' tokens are counted on a sample, which is off by less than this.
_SLACK = 1.02

_TREES = ("Alder", "Birch", "Cedar", "Elm", "Hazel", "Larch", "Maple", "Oak", "Pine", "Willow")
_PLACES = ("Hill", "Bridge", "Marsh", "Point", "Wood", "Lake")
_ANIMALS = ("birds", "deer", "foxes", "frogs", "bees", "sheep", "fish")
_SKIES = ("rain", "fog", "snow", "sunshine", "wind")


def filler_text(sentences: int, variant: int = 0) -> str:
    """A longer one of the same variant begins with the shorter."""
    draw = random.Random(variant).random

    def one_of(words: Sequence[str]) -> str:
        return words[int(draw() * len(words))]

    return "".join(
        f"At {one_of(_TREES)} {one_of(_PLACES)} we counted {100 + int(draw() * 900)} "
        f"{one_of(_ANIMALS)} in the {one_of(_SKIES)}. "
        for _ in range(sentences)
    )


def filled(case: Case, sizes: Sizes, prompts: Sequence[int | str]) -> Case:
    """`prompts` has each request's tokens without its fillers, or why the model cuts its media."""
    requests = []
    for request, prompt in zip(case.requests, prompts, strict=True):
        if isinstance(prompt, str):
            return replace(case, unfit=prompt)
        room = (sizes.context or 1 << 30) - prompt - request.max_tokens
        if any(f.size == "window" for f in request.fillers) and not _window(sizes):
            reason = f"the model has no window or chunk of up to {_LONGEST_WINDOW} tokens"
            return replace(case, unfit=reason)
        fixed = sum(_tokens(f, sizes, 0) for f in request.fillers if f.size != "context")
        if (room := room - round(fixed * _SLACK**2)) < 0:
            return replace(case, unfit=f"it does not fit the model's {sizes.context} tokens")
        requests.append(_with_text(request, sizes, room))
    return replace(case, requests=tuple(requests))


def as_recorded(case: Case, recorded: Case | None) -> Case:
    """Give the case what was settled when it was recorded, and might now be settled otherwise.

    That is whether it takes the adapter, and the text of its fillers.
    """
    case = replace(case, on_base_model=recorded.on_base_model) if recorded else case
    if not recorded or not (case.is_sized or recorded.unfit):
        return case
    # Only the fillers are compared. The manifest holds the rest, which masking may have changed.
    if [r.fillers for r in recorded.requests] != [r.fillers for r in case.requests]:
        return case
    requests = tuple(
        ours.with_fillers(lambda f, theirs=theirs: str(theirs.messages[f.message].parts[f.part]))  # type: ignore[misc]
        for ours, theirs in zip(case.requests, recorded.requests, strict=True)
    )
    return replace(case, requests=requests, unfit=recorded.unfit)


def _window(sizes: Sizes) -> int:
    most = min(_LONGEST_WINDOW, (sizes.context or _LONGEST_WINDOW) - 2 * _PAST_THE_WINDOW)
    return max((window for window in sizes.windows if window <= most), default=0)


def _tokens(filler: Filler, sizes: Sizes, room: int) -> float:
    if filler.size == "context":
        return min(LONGEST_CONTEXT, room / _SLACK**3)
    return _window(sizes) + _PAST_THE_WINDOW if filler.size == "window" else int(filler.size)


def _with_text(request: Request, sizes: Sizes, room: int) -> Request:
    room //= max(1, sum(filler.size == "context" for filler in request.fillers))
    per_token = _SLACK * SAMPLE_SENTENCES / sizes.sample_tokens
    return request.with_fillers(
        lambda each: filler_text(round(_tokens(each, sizes, room) * per_token), each.variant)
    )
