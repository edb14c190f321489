"""Defines the probes: changed requests to the target, whose outcomes tell the stages apart.

To add a probe, add a function here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mm_conformance.diagnose.failing import FailingRequest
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
    """A failing request, and everything else from which a probe's requests may be built."""

    failing: FailingRequest
    together: Sequence[Query]
    """All requests of the failing request's case, in order."""
    recorded: Sequence[Probe]
    earlier: Callable[[], Sequence[Query]]
    """Returns a few earlier requests that a cache could mistake for the failing request."""
    embedded: Callable[[Query], Query] | None
    """Replaces a query's media with the reference's embeddings. None if the target takes none."""

    @property
    def query(self) -> Query:
        return self.together[self.failing.index]


@dataclass(frozen=True)
class ProbeKind:
    """One kind of probe: how its requests are built and sent, and how reports describe it."""

    what: str
    """What the probe sends, in words that follow "Tried" in a report."""
    rules_out: str
    """What is ruled out as the fault if the target conforms on this probe, in words."""
    queries: Callable[[ProbeMaterial], Sequence[Query]]
    """Builds the probe's requests. It returns no request if the probe does not apply."""
    is_shared: bool = False
    """Whether the probe has no media, so that one outcome serves all failures of a target."""
    is_batch: bool = False
    is_fresh: bool = False
    """Whether the target must be restarted first if it has seen this kind of media."""
    own: Callable[[FailingRequest], int] | None = None
    """For a probe that sends other requests too, gives the position of the failing request.

    Only the answer at that position may confirm a known failure, since the others may have faults
    of their own.
    """
    is_fresh_if_awaited: bool = False
    """Whether the target is restarted first for a known failure.

    Only that request's own answer counts, so the other requests must reach the caches before it.
    """


PROBES: dict[str, ProbeKind] = {}


def observer(failing: FailingRequest, probes: Sequence[Probe], group: str) -> Observe:
    """Return a function that judges a recorded probe of this group, given the probe's name.

    The function returns a judgement for each of the probe's scored answers, or None if the probe is
    not among `probes`. A probe without media serves every group.
    """

    def observe(name: str) -> list[Judgement] | None:
        probe, own = _find(probes, failing, group, name), PROBES[name].own
        if probe and own and failing.awaited:
            at = own(failing)
            probe = replace(probe, answers=probe.answers[at:][:1], scores=probe.scores[at:][:1])
        return failing.judge_probe(probe) if probe else None

    return observe


def text_control(material: ProbeMaterial) -> Query:
    """Build a request without media, to see whether the target fails on plain text too.

    Some faults show only from a certain position on. So the prompt is about as long as that of the
    first failing request that needed this probe, up to about 1,024 tokens. A known failure gets a
    prompt for its own length.
    """
    judgement = material.failing.judgement
    earlier = _find(material.recorded, material.failing, "", "text")
    length = (earlier and earlier.length) or len(judgement.scores.prompt_ids)
    count = min(length, _LONGEST_CONTROL) // _TOKENS_A_SENTENCE
    story = " ".join(_SENTENCES[n % len(_SENTENCES)] for n in range(max(count, 2)))
    tokens = min(max(len(judgement.answer.tokens), 2 * _FEWEST_TOKENS), _MOST_TOKENS)
    return Query(
        (Message("user", (f"{story} Go on with this story, at length.",)),),
        max_tokens=len(earlier.answers[0].tokens) if earlier else tokens,
        ignore_eos=True,
    )


def _probe(name: str, what: str, rules_out: str, **flags: Any) -> Callable[..., Any]:
    def register(queries: Callable[[ProbeMaterial], Sequence[Query]]) -> Any:
        PROBES[name] = ProbeKind(what, rules_out, queries, **flags)
        return queries

    return register


@_probe("alone", "the request alone", "the model itself", is_fresh=True)
def _alone(material: ProbeMaterial) -> Sequence[Query]:
    return [material.query]


@_probe("again", "the request once more", "a fault in reusing its own results")
def _again(material: ProbeMaterial) -> Sequence[Query]:
    return [material.query]


@_probe(
    "together",
    "its whole batch again",
    "a fault of batching alone",
    is_batch=True,
    own=lambda failing: failing.index,
)
def _together(material: ProbeMaterial) -> Sequence[Query]:
    return material.together


@_probe(
    "after",
    "the request after those most like it",
    "their being mistaken for it",
    own=lambda _: -1,
    is_fresh_if_awaited=True,
)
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
    """Build the failing request with its pictures made grey, symmetric and in need of no scaling.

    The picture has detail, and yet no scaling filter, swap of colours, flip or reordering changes
    it. The probe does not apply to a request with audio.
    """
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
    """Replace each sound with a short mono clip at the model's rate, followed by silence.

    The target then has nothing to resample or mix, and nothing near the end to lose. The probe does
    not apply if the model has no sample rate.
    """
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
    """Build up to three requests that have a prefill compute the worst steps of an earlier probe.

    `probe` is that probe's name, and `query` its request. Each new request has the probe's answer
    up to the step in its prompt, and asks for one token. There is none if the probe is not
    recorded.
    """
    outcome = observer(material.failing, material.recorded, material.failing.group)(probe)
    if not outcome:
        return []
    pieces = list(map(outcome[0].scores.piece, outcome[0].answer.tokens))
    return [
        replace(query, answer_start="".join(pieces[:step]), max_tokens=1)
        for step in steps_to_prefill(outcome[0])
    ]


def _find(probes: Sequence[Probe], failing: FailingRequest, group: str, name: str) -> Probe | None:
    """Return the recorded probe of this name that serves the request as a member of `group`.

    A shared probe serves a known failure only if it was made for a prompt of the same length.
    """
    is_shared = PROBES[name].is_shared
    found = [p for p in probes if (p.group, p.name) == ("" if is_shared else group, name)]
    if is_shared and failing.awaited:
        found = [p for p in found if p.length == len(failing.judgement.scores.prompt_ids)]
    return next(iter(found), None)


def _with_media(query: Query, media: Sequence[Media]) -> Query:
    return replace(query, media=tuple(media), max_tokens=_FEWEST_TOKENS, ignore_eos=True)


def _kaleidoscope(pixels: NDArray[Any], edge: int) -> NDArray[Any]:
    half = (edge + 1) // 2
    corner = np.asarray(Image.fromarray(pixels).convert("L").resize((half, half)))
    corner = np.triu(corner) + np.triu(corner, 1).T
    index = np.minimum(np.arange(edge), np.arange(edge)[::-1])
    return np.repeat(corner[index][:, index, None], 3, axis=-1)
