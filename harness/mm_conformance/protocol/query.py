"""A request as an engine receives it: decoded media and plain text."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from mm_conformance.protocol.codec import Array

T = TypeVar("T")
Modality = Literal["image", "video", "audio"]


@dataclass(frozen=True)
class Media:
    """One picture, clip or sound.

    `data` is (height, width, 3 or 4) bytes for an image, (frames, height, width, 3) bytes for a
    video, and (channels, samples) float32 for audio.
    """

    modality: Modality
    data: Array
    rate: float = 0.0
    """Samples or frames a second."""
    frame_indices: tuple[int, ...] = ()
    total_frames: int = 0
    file: bytes | None = None
    """The encoded file, where the engine's own decoder is under test."""
    mime_type: str = ""
    embeddings: dict[str, Array] | None = None
    """Sent in place of `data`: `embeds` (tokens, hidden), and `grid_thw` where a model has it."""
    notes: tuple[str, ...] = ()
    """What decoding it showed. They are for the reports, and no engine gets them."""


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | int, ...]
    """Text, or the index of a piece of the request's media."""
    details: dict[str, Any] = field(default_factory=dict, hash=False)
    """Such as `tool_calls` and `tool_call_id`, as in an OpenAI-style request."""


@dataclass(frozen=True)
class Query:
    messages: tuple[Message, ...]
    media: tuple[Media, ...] = ()
    max_tokens: int = 32
    ignore_eos: bool = False
    template: str | None = None
    """Replaces the chat template; `{prompt}` and `{media}` are filled in."""
    processor_options: dict[str, Any] = field(default_factory=dict)
    tiles: int = 1
    """Tiles along an image's longest edge, for the families whose profile limits them."""
    answer_start: str = ""
    """Text that the answer already begins with."""
    date: str | None = None
    """The run's date in ISO form, for a chat template that prints one."""
    placeholder: str | None = None
    """Stands for each piece of media, in place of what the model's template writes."""
    tools: tuple[dict[str, Any], ...] = ()
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Both as in an OpenAI-style request."""
    lora: bool = True
    """Whether it takes the `Setup`'s adapter, if there is one."""
    add_generation_prompt: bool = True
    """Whether the prompt ends by opening the assistant's turn."""
    continue_final_message: bool = False
    """Whether the last turn is left open, for the answer to go on with it."""
    cache_salt: str | None = None
    """If set, the engine's caches should match it only with queries that have the same salt."""

    @property
    def for_the_template(self) -> str:
        """What a chat template may print as JSON, in which the order of keys counts."""
        return json.dumps(
            [self.tools, self.chat_template_kwargs, [m.details for m in self.messages]]
        )

    def media_of(self, modality: Modality) -> list[Media]:
        return [item for item in self.media if item.modality == modality]

    def of_only(self, item: Media) -> "Query":
        """One that has its processor's settings, that piece of media, and no words."""
        return Query(
            (Message("user", (0, "")),),
            (item,),
            processor_options=self.processor_options,
            tiles=self.tiles,
            lora=self.lora,
        )


def with_texts_joined(parts: Iterable[T], separator: str = "") -> list[T | str]:
    """Templates and servers differ in what they put between two texts, and agree on one."""
    joined: list[T | str] = []
    for part in parts:
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += separator + part
        else:
            joined.append(part)
    return joined
