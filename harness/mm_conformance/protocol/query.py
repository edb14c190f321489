"""A request as an engine receives it: decoded media and plain text."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.sampling import Sampling

T = TypeVar("T")
Modality = Literal["image", "video", "audio"]


@dataclass(frozen=True)
class Media:
    """One decoded image, video or sound.

    Attributes:
        modality: The kind of media: `image`, `video` or `audio`.
        data: The decoded content. It is (height, width, 3 or 4) bytes for an image, (frames,
            height, width, 3) bytes for a video, and (channels, samples) float32 for audio.
        rate: The samples a second of audio, or the frames a second of the whole video that `data`
            was sampled from. It is 0 for an image.
        frame_indices: For a video, the position that each frame of `data` has in the whole video.
        total_frames: For a video, the number of frames that it had before sampling.
        file: The encoded file, if the engine's own decoder is under test. Otherwise None.
        mime_type: The MIME type of the file that an image or a sound came from, such as
            `image/png`.
        embeddings: An encoder's output, which the engine must use in place of `data`. It holds
            `embeds`, in the shape (tokens, hidden), and `grid_thw` if the model has that. None
            means that the engine encodes `data` itself.
        notes: Remarks from decoding, such as that the file is damaged. They are for the reports,
            and no engine gets them.
    """

    modality: Modality
    data: Array
    rate: float = 0.0
    frame_indices: tuple[int, ...] = ()
    total_frames: int = 0
    file: bytes | None = None
    mime_type: str = ""
    embeddings: dict[str, Array] | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Message:
    """One turn of a conversation.

    Attributes:
        role: Who speaks, such as `system`, `user` or `assistant`.
        parts: The turn's content, in order. A string is text, and an integer is an index into
            `Query.media`.
        details: The turn's other fields, such as `tool_calls` and `tool_call_id`, as in an
            OpenAI-style request.
    """

    role: str
    parts: tuple[str | int, ...]
    details: dict[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Query:
    """A request as an engine receives it, with its media already decoded.

    Attributes:
        messages: The turns of the conversation, in order.
        media: The images, videos and sounds that the messages refer to by index.
        max_tokens: The most tokens that the answer may have.
        ignore_eos: Whether decoding goes on past an end token, up to `max_tokens`.
        template: A raw template that replaces the model's chat template. In it, `{prompt}` stands
            for the messages' text, and `{media}` for the media's placeholders. None means the chat
            template.
        processor_options: Keyword arguments for the model's Hugging Face processor.
        tiles: The number of tiles along an image's longest edge, for the model families whose tiles
            the harness limits, such as SmolVLM.
        answer_start: Text that is appended to the prompt, as if the answer had already begun with
            it.
        date: The run's date in ISO form, for a chat template that prints the date. None sets no
            date.
        placeholder: The text that stands for each piece of media in the prompt. None means the
            placeholder that the model's chat template writes.
        tools: The definitions of the tools that the model may call, as in an OpenAI-style request.
        chat_template_kwargs: Further variables for the chat template, as in an OpenAI-style
            request.
        lora: Whether the `Setup`'s LoRA adapter, if there is any, applies to this query.
        add_generation_prompt: Whether the prompt ends by opening the assistant's turn.
        continue_final_message: Whether the last turn is left open, so that the answer continues it.
        cache_salt: If this is not None, the engine's caches should match the query only with
            queries that have the same salt.
        logprobs: Whether the answer should have logprobs. `stress` sends some queries without,
            since an engine may then take a faster path. An engine may give them all the same.
        sampling: The parameters for the engine's own sampler. None means plain greedy decoding.
            Only an engine whose `EngineInfo` has a `sampler` is sent any.
    """

    messages: tuple[Message, ...]
    media: tuple[Media, ...] = ()
    max_tokens: int = 32
    ignore_eos: bool = False
    template: str | None = None
    processor_options: dict[str, Any] = field(default_factory=dict)
    tiles: int = 1
    answer_start: str = ""
    date: str | None = None
    placeholder: str | None = None
    tools: tuple[dict[str, Any], ...] = ()
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    lora: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    cache_salt: str | None = None
    logprobs: bool = True
    sampling: Sampling | None = None

    @property
    def for_the_template(self) -> str:
        """The tools, template variables and message details as JSON, for use in a cache key.

        A chat template may print these values as JSON, so the order of their keys matters.
        """
        return json.dumps(
            [self.tools, self.chat_template_kwargs, [m.details for m in self.messages]]
        )

    def media_of(self, modality: Modality) -> list[Media]:
        return [item for item in self.media if item.modality == modality]

    def of_only(self, item: Media) -> "Query":
        """Return a query that has `item` as its only media, and no text.

        It keeps this query's `processor_options`, `tiles` and `lora`. All else is the default.
        """
        return Query(
            (Message("user", (0, "")),),
            (item,),
            processor_options=self.processor_options,
            tiles=self.tiles,
            lora=self.lora,
        )


def with_texts_joined(parts: Iterable[T], separator: str = "") -> list[T | str]:
    """Return the parts with each run of adjacent strings joined into one, by `separator`.

    Templates and servers differ in what they put between two texts, but agree on a single text.
    """
    joined: list[T | str] = []
    for part in parts:
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += separator + part
        else:
            joined.append(part)
    return joined
