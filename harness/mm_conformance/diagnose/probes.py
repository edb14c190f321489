"""The changed requests that split the stages."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mm_conformance.diagnose.stages import steps_to_prefill
from mm_conformance.judge.request import Judgement
from mm_conformance.media.audio import to_mono
from mm_conformance.media.blank import blanked
from mm_conformance.protocol.query import Media, Message, Query

_FEWEST_TOKENS, _MOST_TOKENS = 24, 160
_LONGEST_CONTROL = 1024
_SOUND_SECONDS = 2
_TOKENS_A_SENTENCE = 14
_SENTENCES = (
    "The ferry left the harbour at dawn, with forty crates of lemons on deck.",
    "By noon the wind had turned, and the captain asked for the older chart.",
    "A boy counted the gulls while his aunt mended a net of blue twine.",
    "Nobody on board could say why the lighthouse had been painted green.",
    "In the evening they ate barley soup and argued about the price of rope.",
)


def text_control(failing: Judgement) -> Query:
    """As long as the failing request, since some faults wait for a position."""
    count = min(len(failing.scores.prompt_ids), _LONGEST_CONTROL) // _TOKENS_A_SENTENCE
    story = " ".join(_SENTENCES[n % len(_SENTENCES)] for n in range(max(count, 2)))
    return Query(
        (Message("user", (f"{story} Go on with this story, at length.",)),),
        max_tokens=min(max(len(failing.answer.tokens), 2 * _FEWEST_TOKENS), _MOST_TOKENS),
        ignore_eos=True,
    )


def prefilled(query: Query, judgement: Judgement) -> list[Query]:
    """One request for each of the worst steps, with the answer up to there in its prompt."""
    pieces = list(map(judgement.scores.piece, judgement.answer.tokens))
    return [
        replace(query, answer_start="".join(pieces[:step]), max_tokens=1)
        for step in steps_to_prefill(judgement)
    ]


def flat(query: Query) -> Query:
    return _with_media(query, [blanked(item) for item in query.media])


def neutral(query: Query, edge: int) -> Query:
    """Detailed, and yet the same after any scaling filter, swap of colours, flip or reordering."""
    first = query.media[0].data
    picture = _kaleidoscope(first[0] if first.ndim == 4 else first, edge)
    media = [
        replace(blanked(m), data=np.stack([picture] * len(m.data)) if m.data.ndim == 4 else picture)
        for m in query.media
    ]
    return replace(_with_media(query, media), tiles=1)


def plain_sound(query: Query, rate: int) -> Query:
    """Nothing to resample or mix, and nothing near the end to lose."""
    length = _SOUND_SECONDS * rate
    sounds = (to_mono(item, rate) for item in query.media)
    media = [
        replace(m, data=np.pad(m.data[:, :length], ((0, 0), (0, length))), file=None)
        for m in sounds
    ]
    return replace(query, media=tuple(media))


def _with_media(query: Query, media: Sequence[Media]) -> Query:
    return replace(query, media=tuple(media), max_tokens=_FEWEST_TOKENS, ignore_eos=True)


def _kaleidoscope(pixels: NDArray[Any], edge: int) -> NDArray[Any]:
    half = (edge + 1) // 2
    corner = np.asarray(Image.fromarray(pixels).convert("L").resize((half, half)))
    corner = np.triu(corner) + np.triu(corner, 1).T
    index = np.minimum(np.arange(edge), np.arange(edge)[::-1])
    return np.repeat(corner[index][:, index, None], 3, axis=-1)
