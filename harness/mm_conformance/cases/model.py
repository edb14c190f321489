"""A case once it has been read and checked."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mm_conformance.codec import digest, to_data
from mm_conformance.policy import Check
from mm_conformance.protocol.query import Message, Modality


@dataclass(frozen=True)
class Asset:
    name: str
    """As the case spells it."""
    path: str
    sha256: str
    modality: Modality
    num_frames: int | None = None
    send: Literal["decoded", "file", "embeddings"] = "decoded"
    track: Literal["audio"] | None = None
    """`audio` takes a video's sound, and not its frames."""
    unheard_sound: bool = False
    """A video with a sound track, where the case does not say which of the two it means."""
    notes: tuple[str, ...] = ()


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

    def __post_init__(self) -> None:
        indices = (p for message in self.messages for p in message.parts if isinstance(p, int))
        if not all(0 <= index < len(self.assets) for index in indices):
            raise ValueError("a message names an asset that the request lacks")

    def content(self) -> "Request":
        """This request without what differs between two checkouts or two decoders."""
        assets = (replace(a, name="", path="", unheard_sound=False, notes=()) for a in self.assets)
        return replace(self, assets=tuple(assets))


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

    def digest(self) -> str:
        requests = tuple(request.content() for request in self.requests)
        content = to_data(replace(self, file=None, tags=(), requests=requests))
        # A case without it must keep the digest that earlier releases recorded.
        for request in (each for each in content["requests"] if not each["placeholders"]):
            del request["placeholders"]
        return digest(content)
