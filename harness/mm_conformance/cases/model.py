"""The classes that hold a test case once its file has been read and checked."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mm_conformance.protocol.codec import digest, to_data
from mm_conformance.protocol.query import Message, Modality
from mm_conformance.protocol.sampling import Sampling
from mm_conformance.settings.policy import CheckChoice, Policy

# The digest leaves these fields out when they are unset, so that a case which does not use them
# keeps the digest that earlier releases recorded.
_LATER_FIELDS = (
    *("placeholders", "tools", "chat_template_kwargs", "fillers", "details", "skip_if_too_long"),
    "skip_if_unsupported",
)
_LATER_OVERRIDES = (
    *("lora", "processor_options", "tiles", "add_generation_prompt", "continue_final_message"),
    *("length", "sampling", "choice"),
)
REST = "rest"
"""The size of the filler that brings a prompt to the exact length that its request asks for."""


@dataclass(frozen=True)
class Asset:
    """An image, video or audio file that a request uses.

    Attributes:
        name: The path or URL as the case spells it, for use in messages. A URL lacks its
            credentials and query, and a `data:` URI lacks its data.
        path: The local file that holds the content. For a URL, the file is a temporary copy.
        sha256: The SHA-256 of the file's bytes, in hexadecimal.
        modality: The kind of media that the file decodes to: `image`, `video` or `audio`.
        num_frames: The number of frames to sample evenly from a video. None means up to 8.
        send: The form in which the target receives the media. `decoded` is pixels or samples,
            `file` is the file's bytes, `embeddings` is the output of the reference's encoder, and
            `own-embeddings` is the output of the target's encoder.
        track: The value `audio` selects a video's sound instead of its frames. None selects the
            file's main content.
        unheard_sound: Whether the file is a video with a sound track, and the case does not say
            whether it means the frames or the sound.
        notes: The decoder's remarks for the user, for example that the file is damaged.
    """

    name: str
    path: str
    sha256: str
    modality: Modality
    num_frames: int | None = None
    send: Literal["decoded", "file", "embeddings", "own-embeddings"] = "decoded"
    track: Literal["audio"] | None = None
    unheard_sound: bool = False
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Filler:
    """The place and the length of a part of a message that is to hold made-up text.

    The text is made once the model is known, since the length is in the model's tokens.
    """

    message: int
    """The index of the filler's message among the request's messages."""
    part: int
    """The index of the filler among the parts of its message."""
    size: int | str
    """The length of the text: a number of tokens, `window`, `context` or `rest`.

    `window` goes past the model's attention window. `context` fills the model's context, but with
    no more than about 8,400 tokens (`LONGEST_CONTEXT` in filling.py). `rest` is whatever the
    request's `length` needs.
    """
    variant: int = 0
    """The seed of the made-up text. Fillers of the same variant begin with the same words."""


@dataclass(frozen=True)
class ExactLength:
    """The exact number of tokens that a request asks for, in its prompt or in a part of it."""

    tokens: int
    of: Literal["prompt", "media", "window"] = "prompt"
    """What `tokens` counts.

    `prompt` is the whole prompt. `media` is the prompt up to the last token of its media. `window`
    is the room that the prompt leaves in the model's attention window.
    """
    modulo: int | None = None
    """If the prompt cannot be as short as `tokens`, it grows in steps of this many tokens.

    With None, such a case is skipped.
    """


@dataclass(frozen=True)
class Request:
    """One conversation for the model to answer, with its media and its settings.

    Attributes:
        messages: The turns of the conversation. Each part of a turn is text, or an index into
            `assets`.
        assets: The media files that the messages refer to.
        resize_factor: The factor by which images and video frames are scaled before the target or
            the reference sees them.
        max_tokens: The largest number of tokens that the answer may have.
        ignore_eos: Whether decoding goes on past the end token, up to `max_tokens`.
        templates: The raw prompt templates that replace the model's chat template, by engine name.
            The key `default` serves every other engine.
        placeholders: The text that stands for each asset in the prompt, by engine name. The key
            `default` serves every other engine.
        tools: The tools that the model is offered, as in an OpenAI-style request.
        chat_template_kwargs: Extra variables for the chat template, such as `enable_thinking`.
        lora: Whether the request uses the run's LoRA adapter. True needs an adapter, False uses the
            base model, and None uses the adapter if the run has one.
        processor_options: The options for the model's processor, which replace those of the case.
            None uses the case's options.
        tiles: The number of tiles along an image's longest edge. None uses the case's number.
        fillers: The parts of the messages that are filled with made-up text once the model is
            known.
        add_generation_prompt: Whether the prompt ends by opening the assistant's turn, as in a
            request to vLLM's server. None means true.
        continue_final_message: Whether the answer goes on with the last message, as in a request to
            vLLM's server. None means false.
        length: The exact length that the prompt must have. None asks for no length.
        sampling: The parameters for the engine's sampler. None means plain greedy decoding.
        choice: If `sampling` has an `n` above 1, the request is followed by a copy for each further
            answer, and this is that answer's index. It is None for the first answer.
    """

    messages: tuple[Message, ...]
    assets: tuple[Asset, ...] = ()
    resize_factor: float = 1.0
    max_tokens: int = 32
    ignore_eos: bool = False
    templates: dict[str, str] = field(default_factory=dict)
    placeholders: dict[str, str] = field(default_factory=dict)
    tools: tuple[dict[str, Any], ...] = ()
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    lora: bool | None = None
    processor_options: dict[str, Any] | None = None
    tiles: int | None = None
    fillers: tuple[Filler, ...] = ()
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    length: ExactLength | None = None
    sampling: Sampling | None = None
    choice: int | None = None

    def __post_init__(self) -> None:
        indices = (p for message in self.messages for p in message.parts if isinstance(p, int))
        if not all(0 <= index < len(self.assets) for index in indices):
            raise ValueError("a message names an asset that the request lacks")

    def content(self) -> "Request":
        """Return a copy for hashing, without the details that may differ between two runs.

        The copy lacks the assets' names and paths, the decoder's remarks, and the fillers' text.
        """
        assets = (replace(a, name="", path="", unheard_sound=False, notes=()) for a in self.assets)
        return replace(self.with_fillers(lambda _: ""), assets=tuple(assets))

    def template_for(self, engine: str) -> str | None:
        """Return the raw template that the named engine gets, or None for the chat template."""
        return self.templates.get(engine, self.templates.get("default"))

    def placeholder_for(self, engine: str) -> str | None:
        """Return the placeholder that the named engine gets, or None for the model's own."""
        return self.placeholders.get(engine, self.placeholders.get("default"))

    def with_fillers(self, text_of: Callable[[Filler], str]) -> "Request":
        """Return a copy in which each filler holds the text `text_of(filler)`.

        A filler is a part of a message that stands for made-up text of a given length.
        """
        texts = {(filler.message, filler.part): text_of(filler) for filler in self.fillers}
        messages = (
            replace(m, parts=tuple(texts.get((n, at), part) for at, part in enumerate(m.parts)))
            for n, m in enumerate(self.messages)
        )
        return replace(self, messages=tuple(messages))


@dataclass(frozen=True)
class Case:
    """A test case: one or more requests that are run and reported together.

    A case comes from a JSON file, a line of a JSONL file, or a media file with `--prompt`. Only
    `id`, `file` and `tags` are public, and the other attributes may change between releases.

    Attributes:
        id: The case's name in reports and for `--only`. It is the file's path below the folder that
            was named, without `.json`. A line of a JSONL file adds its `custom_id` or a hash.
        file: The path of the file that holds the case. It is None for a bundled case.
        requests: The requests to send. There is at least one.
        tags: The words that the case file gives for selecting the case with `--tag`.
        sequential: Whether the requests are submitted one after another, and not as one batch.
        processor_options: The options for the model's processor, such as `max_pixels`, for each
            request that has no options of its own.
        tiles: The number of tiles along an image's longest edge, for models that tile images and
            for each request that has no number of its own.
        check: The way in which answers are compared, in place of `--check`. None uses the run's
            setting.
        top_k: The k of the `top-k` check, in place of `--top-k`. None uses the run's setting.
        tolerance: A further factor on the limits of the noise check, which is multiplied by
            `--tolerance`. None counts as 1.
        line: The number of the case's line in a JSONL file. It is None for any other case.
        left_out: The names of the fields of a JSONL chat request that are ignored, such as
            `temperature`.
        skip_if_too_long: Whether the case is skipped, and is no error, on a model that cannot take
            all of its prompt or media.
        unfit: The reason why the case is skipped in this run, for example that it is too long for
            the model or needs a LoRA adapter. It is empty if no such reason has been found yet.
        model: The model or LoRA adapter that a JSONL chat request names. It is None if no model is
            named.
        on_base_model: Whether the case runs without the run's LoRA adapter, because `model` names
            the base model.
        skip_if_unsupported: Whether the case is skipped, and is no error, on a model whose chat
            template refuses its messages, or on a sampler that lacks one of its parameters.
        is_unmeasured: Whether the reference could not measure a prompt that asks for an exact
            length, so that the prompt lacks its made-up text. Such a case cannot pass.
    """

    id: str
    file: str | None
    requests: tuple[Request, ...]
    tags: tuple[str, ...] = ()
    sequential: bool = False
    processor_options: dict[str, Any] = field(default_factory=dict)
    tiles: int = 1
    check: CheckChoice | None = None
    top_k: int | None = None
    tolerance: float | None = None
    line: int | None = None
    left_out: tuple[str, ...] = ()
    skip_if_too_long: bool = False
    unfit: str = ""
    model: str | None = None
    on_base_model: bool = False
    skip_if_unsupported: bool = False
    is_unmeasured: bool = False

    def __post_init__(self) -> None:
        if not self.requests:
            raise ValueError("a case needs a request")

    @property
    def assets(self) -> list[Asset]:
        return [asset for request in self.requests for asset in request.assets]

    @property
    def modalities(self) -> set[str]:
        return {asset.modality for asset in self.assets}

    @property
    def is_batch(self) -> bool:
        """Whether the case has several requests that are submitted together."""
        return len(self.requests) > 1 and not self.sequential

    @property
    def samplings(self) -> list[Sampling]:
        """The sampling parameters of each request. Either all requests have some, or none has."""
        return [request.sampling for request in self.requests if request.sampling]

    @property
    def has_seed(self) -> bool:
        """Whether some request is random and has a seed, so that its answer must repeat."""
        return any(each.is_random and each.seed is not None for each in self.samplings)

    @property
    def is_sized(self) -> bool:
        """Whether the case's prompts must be measured against the model's limits before a run.

        This is so if the case sets `skip_if_too_long` or `skip_if_unsupported`, or has a part to be
        filled with made-up text.
        """
        may_skip = self.skip_if_too_long or self.skip_if_unsupported
        return may_skip or any(request.fillers for request in self.requests)

    def check_under(self, policy: Policy) -> CheckChoice:
        """Return the way in which the case's answers are compared with the reference's.

        Only the noise check can judge a sampled answer, since the others compare the chosen tokens.
        """
        return "noise" if self.samplings else self.check or policy.check

    def name_of(self, asset: Asset) -> str:
        """Return a name for one of the case's assets that is safe to show in a message.

        The name is the asset's path or URL. A case from a JSONL file gets a description instead,
        such as "the image in" and the case's id, since the asset's path or URL is part of a private
        request.
        """
        return f"the {asset.modality} in {self.id}" if self.line else asset.name

    def takes_adapter(self, request: Request) -> bool:
        """Return whether this request of the case gets the LoRA adapter, if the run has one."""
        return request.lora is not False and not self.on_base_model

    def sends(self, way: str) -> bool:
        """Return whether any asset goes to the target in the form `way`.

        `way` is `decoded`, `file`, `embeddings` or `own-embeddings`.
        """
        return any(asset.send == way for asset in self.assets)

    @property
    def sends_embeddings(self) -> bool:
        return self.sends("embeddings") or self.sends("own-embeddings")

    def digest(self) -> str:
        """Return a hash of the case's id, requests and settings, to tell if the case changed.

        The hash does not depend on the case's tags, on where its files lie, or on the text in its
        fillers. It also ignores `line`, `left_out`, `model`, and what a run has found out about it.
        """
        requests = tuple(request.content() for request in self.requests)
        content = to_data(replace(self, file=None, tags=(), requests=requests))
        for name in ("line", "left_out", "unfit", "model", "on_base_model", "is_unmeasured"):
            del content[name]
        turns = [message for request in content["requests"] for message in request["messages"]]
        for holder in (content, *content["requests"], *turns):
            for name in (name for name in _LATER_FIELDS if name in holder):
                # The value is hashed as text, since the order of its keys can show in a prompt.
                if value := holder.pop(name):
                    holder[name] = value if name == "placeholders" else json.dumps(value)
        for request in content["requests"]:
            for name in (name for name in _LATER_OVERRIDES if request[name] is None):
                del request[name]
        return digest(content)
