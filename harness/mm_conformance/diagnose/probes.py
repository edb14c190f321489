"""The changed requests that split the stages. To add one, add a function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mm_conformance.diagnose.failing import Failing
from mm_conformance.diagnose.stages import Observe, steps_to_prefill
from mm_conformance.judge.request import Judgement
from mm_conformance.media.audio import to_mono
from mm_conformance.media.blank import blanked
from mm_conformance.protocol.query import Media, Message, Query
from mm_conformance.recording.entries import Probe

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


@dataclass(frozen=True)
class ProbeMaterial:
    """A failing request, and what a probe may be made from."""

    failing: Failing
    together: Sequence[Query]
    """Its case's requests."""
    recorded: Sequence[Probe]
    earlier: Callable[[], Sequence[Query]]
    """Some requests that came before it."""
    embedded: Callable[[Query], Query] | None
    """Puts the reference's embeddings in place of the media, if the target takes those."""

    @property
    def query(self) -> Query:
        return self.together[self.failing.index]


@dataclass(frozen=True)
class ProbeKind:
    what: str
    rules_out: str
    """If it conforms."""
    queries: Callable[[ProbeMaterial], Sequence[Query]]
    """None of them, if it does not apply."""
    is_shared: bool = False
    """It holds no media, so one serves every group of a target."""
    is_batch: bool = False
    is_fresh: bool = False
    """The target must have seen nothing like it."""


PROBES: dict[str, ProbeKind] = {}


def observer(failing: Failing, probes: Sequence[Probe], group: str) -> Observe:
    def observe(name: str) -> list[Judgement] | None:
        probe = _find(probes, group, name)
        return failing.judge_probe(probe) if probe else None

    return observe


def text_control(material: ProbeMaterial) -> Query:
    """As long as the failing request that it first served, since some faults wait for a place."""
    judgement, earlier = material.failing.judgement, _find(material.recorded, "", "text")
    length = (earlier and earlier.length) or len(judgement.scores.prompt_ids)
    count = min(length, _LONGEST_CONTROL) // _TOKENS_A_SENTENCE
    story = " ".join(_SENTENCES[n % len(_SENTENCES)] for n in range(max(count, 2)))
    tokens = min(max(len(judgement.answer.tokens), 2 * _FEWEST_TOKENS), _MOST_TOKENS)
    return Query(
        (Message("user", (f"{story} Go on with this story, at length.",)),),
        max_tokens=len(earlier.answers[0].tokens) if earlier else tokens,
        ignore_eos=True,
    )


def _probe(name: str, what: str, rules_out: str, **flags: bool) -> Callable[..., Any]:
    def register(queries: Callable[[ProbeMaterial], Sequence[Query]]) -> Any:
        PROBES[name] = ProbeKind(what, rules_out, queries, **flags)
        return queries

    return register


@_probe("alone", "the request alone, on a fresh engine", "the model itself", is_fresh=True)
def _alone(material: ProbeMaterial) -> Sequence[Query]:
    return [material.query]


@_probe("together", "its whole batch again", "a fault of batching alone", is_batch=True)
def _together(material: ProbeMaterial) -> Sequence[Query]:
    return material.together


@_probe("after", "the request after those most like it", "their being mistaken for it")
def _after(material: ProbeMaterial) -> Sequence[Query]:
    return [*material.earlier(), material.query]


@_probe("text", "a request without media", "a fault that any text shows", is_shared=True)
def _text(material: ProbeMaterial) -> Sequence[Query]:
    return [text_control(material)]


@_probe("text-prefill", "that one's worst steps in a prefill", "the prefill", is_shared=True)
def _text_prefill(material: ProbeMaterial) -> Sequence[Query]:
    return _prefilled(material, text_control(material), "text")


@_probe("prefill", "its worst steps in a prefill", "the prefill")
def _prefill(material: ProbeMaterial) -> Sequence[Query]:
    return _prefilled(material, material.query, "alone")


@_probe("embeddings", "the reference's embeddings in place of its media", "the language model")
def _embeddings(material: ProbeMaterial) -> Sequence[Query]:
    return [material.embedded(material.query)] if material.embedded else []


@_probe("flat", "blank media", "a gross fault in the encoder")
def _flat(material: ProbeMaterial) -> Sequence[Query]:
    return [_with_media(material.query, [blanked(item) for item in material.query.media])]


@_probe("neutral", "a picture that preprocessing cannot change", "the encoder")
def _neutral(material: ProbeMaterial) -> Sequence[Query]:
    """Detailed, and yet the same after any scaling filter, swap of colours, flip or reordering."""
    if (query := material.query).media_of("audio"):
        return []
    first, edge = query.media[0].data, material.failing.standard.facts.image_edge
    picture = _kaleidoscope(first[0] if first.ndim == 4 else first, edge)
    media = [
        replace(blanked(m), data=np.stack([picture] * len(m.data)) if m.data.ndim == 4 else picture)
        for m in query.media
    ]
    return [replace(_with_media(query, media), tiles=1)]


@_probe("plain-sound", "short mono audio at the model's own rate", "the encoder")
def _plain_audio(material: ProbeMaterial) -> Sequence[Query]:
    """Nothing to resample or mix, and nothing near the end to lose."""
    if not (rate := material.failing.standard.facts.audio_rate):
        return []
    length = _SOUND_SECONDS * rate
    sounds = (to_mono(item, rate) for item in material.query.media)
    media = [
        replace(m, data=np.pad(m.data[:, :length], ((0, 0), (0, length))), file=None)
        for m in sounds
    ]
    return [replace(material.query, media=tuple(media))]


def _prefilled(material: ProbeMaterial, query: Query, probe: str) -> list[Query]:
    """One request for each of a probe's worst steps, with the answer up to there in its prompt."""
    outcome = observer(material.failing, material.recorded, material.failing.group)(probe)
    if not outcome:
        return []
    pieces = list(map(outcome[0].scores.piece, outcome[0].answer.tokens))
    return [
        replace(query, answer_start="".join(pieces[:step]), max_tokens=1)
        for step in steps_to_prefill(outcome[0])
    ]


def _find(probes: Sequence[Probe], group: str, name: str) -> Probe | None:
    wanted = "" if PROBES[name].is_shared else group, name
    return next((each for each in probes if (each.group, each.name) == wanted), None)


def _with_media(query: Query, media: Sequence[Media]) -> Query:
    return replace(query, media=tuple(media), max_tokens=_FEWEST_TOKENS, ignore_eos=True)


def _kaleidoscope(pixels: NDArray[Any], edge: int) -> NDArray[Any]:
    half = (edge + 1) // 2
    corner = np.asarray(Image.fromarray(pixels).convert("L").resize((half, half)))
    corner = np.triu(corner) + np.triu(corner, 1).T
    index = np.minimum(np.arange(edge), np.arange(edge)[::-1])
    return np.repeat(corner[index][:, index, None], 3, axis=-1)
