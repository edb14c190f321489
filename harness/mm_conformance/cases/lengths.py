"""Reads the exact lengths that a case asks for, and finds the place for their made-up text."""

from dataclasses import replace
from typing import Any

from mm_conformance.cases.model import REST, ExactLength, Filler, Request
from mm_conformance.media.formats import MediaError

LENGTH_FIELDS = ("prompt_tokens", "media_ends_at")
"""The fields of a request that ask for an exact length."""
_BEFORE_THE_WINDOW = "window-"


def lengths_in(fields: dict[str, Any]) -> list[ExactLength | None]:
    """Return each exact length that a request's JSON `fields` list, or `[None]` if there is none.

    Raise `MediaError` if the fields contradict each other.
    """
    given, modulo = [name for name in LENGTH_FIELDS if name in fields], fields.get("modulo")
    if len(given) > 1:
        raise MediaError("it cannot be given with `media_ends_at`. Remove one of them.")
    if not given:
        if modulo:
            raise MediaError("it is missing, and `modulo` needs it. Give it, or remove `modulo`.")
        return [None]
    values = fields[given[0]]

    def length_of(value: int | str) -> ExactLength:
        if str(value).startswith(_BEFORE_THE_WINDOW):
            return ExactLength(int(str(value).removeprefix(_BEFORE_THE_WINDOW)), "window")
        return ExactLength(int(value), "media" if given == ["media_ends_at"] else "prompt", modulo)

    return list(map(length_of, values if isinstance(values, list) else [values]))


def with_length(request: Request, length: ExactLength | None) -> Request:
    """Return the request with this exact length, and with a filler that can make it up.

    If the case has written no `{"filler": "rest"}`, one is added. Each length then gets another
    text, so that no prefix cache shortens the prompt. Raise `MediaError` if the request cannot ask
    for this length.
    """
    written = sum(filler.size == REST for filler in request.fillers)
    if written > 1:
        raise MediaError(f'only one filler can be "{REST}". Give the others a number of tokens.')
    if length is None:
        if written:
            raise MediaError(f'it is missing, and the filler "{REST}" needs it. Give it.')
        return request
    if length.of == "media" and not request.assets:
        raise MediaError("the request has no media for `media_ends_at`. Use `prompt_tokens`.")
    if written:
        return replace(request, length=length)

    number, place = _place_for_filler(request, length)
    messages = list(request.messages)
    parts = messages[number].parts
    messages[number] = replace(messages[number], parts=(*parts[:place], "", *parts[place:]))
    moved = (
        replace(filler, part=filler.part + (filler.message == number and filler.part >= place))
        for filler in request.fillers
    )
    fillers = *moved, Filler(number, place, REST, length.tokens)
    return replace(request, messages=tuple(messages), fillers=fillers, length=length)


def _place_for_filler(request: Request, length: ExactLength) -> tuple[int, int]:
    """Return the index of the message, and of the part, before which made-up text is to go.

    To move the media, the text goes to the start of the first message with media. Otherwise it goes
    before the first text of the user's last message, so that the question still comes last.
    """
    numbered = list(enumerate(request.messages))
    if length.of == "media":
        return next(n for n, m in numbered if any(isinstance(p, int) for p in m.parts)), 0
    number, message = next(
        (each for each in numbered[::-1] if each[1].role == "user"), numbered[-1]
    )
    texts = (place for place, part in enumerate(message.parts) if isinstance(part, str))
    return number, next(texts, len(message.parts))
