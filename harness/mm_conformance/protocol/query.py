"""A request as an engine receives it: decoded media and plain text."""

from dataclasses import dataclass, field
from typing import Any, Literal

from mm_conformance.codec import Array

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

    def media_of(self, modality: Modality) -> list[Media]:
        return [item for item in self.media if item.modality == modality]
