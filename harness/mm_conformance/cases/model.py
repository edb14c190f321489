"""A case once it has been read and checked."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mm_conformance.protocol.codec import digest, to_data
from mm_conformance.protocol.query import Message, Modality
from mm_conformance.settings.policy import Check

# A case without these must keep the digest that earlier releases recorded.
_LATER_FIELDS = (
    *("placeholders", "tools", "chat_template_kwargs", "fillers", "details", "skip_if_too_long"),
)
_LATER_OVERRIDES = (
    *("lora", "processor_options", "tiles", "add_generation_prompt", "continue_final_message"),
)


@dataclass(frozen=True)
class Asset:
    name: str
    """As the case spells it."""
    path: str
    sha256: str
    modality: Modality
    num_frames: int | None = None
    send: Literal["decoded", "file", "embeddings", "own-embeddings"] = "decoded"
    track: Literal["audio"] | None = None
    """`audio` takes a video's sound, and not its frames."""
    unheard_sound: bool = False
    """A video with a sound track, where the case does not say which of the two it means."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Filler:
    """A part of a message that is filled with text once the model is known."""

    message: int
    part: int
    size: int | str
    """Tokens, `window` or `context`."""
    variant: int = 0


@dataclass(frozen=True)
class Request:
    messages: tuple[Message, ...]
    assets: tuple[Asset, ...] = ()
    resize_factor: float = 1.0
    max_tokens: int = 32
    ignore_eos: bool = False
    templates: dict[str, str] = field(default_factory=dict)
    """Raw templates by engine name, with `default` for the rest."""
    placeholders: dict[str, str] = field(default_factory=dict)
    """Likewise, what stands for each piece of media."""
    tools: tuple[dict[str, Any], ...] = ()
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    lora: bool | None = None
    """None takes the run's adapter if it has one."""
    processor_options: dict[str, Any] | None = None
    tiles: int | None = None
    """Both in place of the case's."""
    fillers: tuple[Filler, ...] = ()
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    """Both as in a request to vLLM's server. None is the default."""

    def __post_init__(self) -> None:
        indices = (p for message in self.messages for p in message.parts if isinstance(p, int))
        if not all(0 <= index < len(self.assets) for index in indices):
            raise ValueError("a message names an asset that the request lacks")

    def content(self) -> "Request":
        """This request without what differs between two checkouts or two decoders."""
        assets = (replace(a, name="", path="", unheard_sound=False, notes=()) for a in self.assets)
        return replace(self.with_fillers(lambda _: ""), assets=tuple(assets))

    def with_fillers(self, text_of: Callable[[Filler], str]) -> "Request":
        texts = {(filler.message, filler.part): text_of(filler) for filler in self.fillers}
        messages = (
            replace(m, parts=tuple(texts.get((n, at), part) for at, part in enumerate(m.parts)))
            for n, m in enumerate(self.messages)
        )
        return replace(self, messages=tuple(messages))


@dataclass(frozen=True)
class Case:
    """One case file. Only `id`, `file` and `tags` are public."""

    id: str
    file: str | None
    """None for a bundled case."""
    requests: tuple[Request, ...]
    tags: tuple[str, ...] = ()
    sequential: bool = False
    processor_options: dict[str, Any] = field(default_factory=dict)
    tiles: int = 1
    check: Check | None = None
    top_k: int | None = None
    tolerance: float | None = None
    line: int | None = None
    """Of a JSONL file."""
    left_out: tuple[str, ...] = ()
    """The settings of its chat request that are not run."""
    skip_if_too_long: bool = False
    unfit: str = ""
    """Why it is skipped on this model, once it has been sized."""
    model: str | None = None
    """The model or adapter that its chat request names."""
    on_base_model: bool = False
    """Whether that name keeps it from the run's adapter."""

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
        return len(self.requests) > 1 and not self.sequential

    @property
    def is_sized(self) -> bool:
        return self.skip_if_too_long or any(request.fillers for request in self.requests)

    def name_of(self, asset: Asset) -> str:
        """Name an asset for a message. A name in a JSONL file is a part of a private request."""
        return f"the {asset.modality} in {self.id}" if self.line else asset.name

    def sends(self, way: str) -> bool:
        return any(asset.send == way for asset in self.assets)

    @property
    def sends_embeddings(self) -> bool:
        return self.sends("embeddings") or self.sends("own-embeddings")

    def digest(self) -> str:
        requests = tuple(request.content() for request in self.requests)
        content = to_data(replace(self, file=None, tags=(), requests=requests))
        for name in ("line", "left_out", "unfit", "model", "on_base_model"):
            del content[name]
        turns = [message for request in content["requests"] for message in request["messages"]]
        for holder in (content, *content["requests"], *turns):
            for name in (name for name in _LATER_FIELDS if name in holder):
                # As text, since the order of keys can show in a prompt.
                if value := holder.pop(name):
                    holder[name] = value if name == "placeholders" else json.dumps(value)
        for request in content["requests"]:
            for name in (name for name in _LATER_OVERRIDES if request[name] is None):
                del request[name]
        return digest(content)
