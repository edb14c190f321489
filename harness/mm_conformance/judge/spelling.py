"""Checks that the text which an engine returns is what its tokens spell."""

import itertools
import re
from collections.abc import Iterator

from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.reference import ModelFacts
from mm_conformance.recording.masking import unmasked
from mm_conformance.recording.scores import Scores
from mm_conformance.results.checks import Flaw

_BROKEN = "\ufffd"
# Engines and their parsers show or hide such tokens as they please.
_MARKUP = re.compile(r"\s*(<[^<>]+>|\[/?[A-Z_]{3,}\])\s*")
_SHOWN = 12


def spelling_flaws(answer: Answer, scores: Scores, facts: ModelFacts) -> Iterator[Flaw]:
    if (text := unmasked(answer.text, answer.exact_text)) is None:
        return
    pieces = list(map(scores.piece, answer.tokens))
    has_ended = answer.tokens[-1:] and answer.tokens[-1] in (
        *facts.end_ids,
        *facts.optional_end_ids,
    )
    end = pieces.pop().strip() if has_ended else ""
    markup = [piece.strip() for piece in pieces if _MARKUP.fullmatch(piece)]

    def plain(text: str) -> str:
        text = text.strip().removesuffix(end)
        for token in dict.fromkeys(markup):
            text = text.replace(token, "")
        return text.strip()

    ours, theirs = plain(text), plain(unmasked(scores.text, scores.exact_text) or "")
    # A stream holds back whole tokens for as long as they end in part of a character.
    held = sum(map(len, itertools.takewhile(lambda piece: _BROKEN in piece, reversed(pieces))))
    cuts = range(held + 1 if theirs.endswith(_BROKEN) else 1)
    if not any(_is_alike(ours, theirs[: len(theirs) - cut].strip(), len(markup)) for cut in cuts):
        alike = itertools.takewhile(
            lambda pair: pair[0] == pair[1], zip(ours, theirs, strict=False)
        )
        at = max(0, len(list(alike)) - 4)
        given, spelt = (text[at : at + _SHOWN] for text in (ours, theirs))
        yield Flaw(
            "spelling",
            f"its text has {given!r} where its tokens spell {spelt!r}",
            without_quotes="its text is not what its tokens spell",
        )


def _is_alike(text: str, spelt: str, markup_tokens: int) -> bool:
    """Return whether the engine's `text` matches `spelt`, the text that its tokens spell.

    `markup_tokens` counts the tokens such as `<think>` that were removed from both. A space may be
    added or lost beside each. So if there are any, and the numbers of words differ by no more than
    their count, all whitespace is ignored. Where `spelt` has a broken character, the engine may
    write something else.
    """
    words, spelt_words = text.split(), spelt.split()
    if markup_tokens and abs(len(words) - len(spelt_words)) <= markup_tokens:
        return _reads_as("".join(words), "".join(spelt_words))
    return _reads_as(text, spelt)


def _reads_as(text: str, spelt: str) -> bool:
    """Return whether `text` equals `spelt`, where each U+FFFD in `spelt` matches 0 to 3 characters.

    Where tokens do not form whole characters, decoders differ in what they write.
    """
    ends = {0}
    for number, part in enumerate(re.split(f"({_BROKEN}+)", spelt)):
        if number % 2:
            ends = {end + more for end in ends for more in range(3 * len(part) + 1)}
        else:
            # A space beside a broken character may be lost when the text is stripped.
            forms = {part, part.strip()} if _BROKEN in spelt else {part}
            ends = {end + len(form) for end in ends for form in forms if text.startswith(form, end)}
    return len(text) in ends
