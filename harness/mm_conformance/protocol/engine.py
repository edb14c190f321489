"""What passes between the harness and an engine under test."""

import importlib.metadata
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Protocol, TypeVar

import numpy as np

from mm_conformance.protocol.codec import Array, IdTable, LogprobTable, MalformedError, from_data
from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.query import Modality, Query
from mm_conformance.protocol.routing import compact

TOP_K = 10
FEWEST_LOGPROBS = 5
"""With fewer a step, an answer has no error that can be measured."""
UNKNOWN = "unknown"

T = TypeVar("T")


class SetupError(Exception):
    """The engine cannot start as it was asked to. The message ends with the remedy."""


class Refusal(Exception):
    """The engine does not take this request, and is still in working order."""


@dataclass(frozen=True)
class Setup:
    model: str
    revision: str | None = None
    device: str | None = None
    precision: Precision = field(default_factory=Precision)
    options: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    layers: int | None = None
    """Keep only this many of the language model's layers."""
    top_k: int = TOP_K
    most_bytes: int | None = None
    """The memory that a reference may hold. None is what is free."""
    keeps_in: tuple[str, str] | None = None
    """Where a reference may keep its work: the cache's folder, and a key for all that it is."""
    lora: str | None = None
    """The folder of a LoRA adapter, for each query whose `lora` is set."""

    @property
    def dtype(self) -> str:
        return self.precision.dtype

    @property
    def hub_options(self) -> dict[str, Any]:
        """For `from_pretrained`."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}


@dataclass(frozen=True)
class Switch:
    """A feature that is on, and the option or variable that turns it off."""

    name: str
    off: Any = None
    """The value that does so. None leaves it out."""
    is_variable: bool = False
    without: tuple[str, ...] = ()
    """The options that cannot stay when it is off."""
    hides_modules: bool = False
    """Hooks do not run while it is on."""


@dataclass(frozen=True)
class EngineInfo:
    """What a loaded engine is, read from its tensors or platform and never from the `Setup`."""

    device: str
    dtype: str
    """Either is `unknown` where the engine does not tell."""
    versions: dict[str, str] = field(default_factory=dict)
    lacks: dict[str, str] = field(default_factory=dict)
    """Why it cannot take `image`, `video` or `audio`, for each that the model has and it lacks."""
    takes_embeddings: bool = False
    decodes: tuple[Modality, ...] = ()
    """The files that it has a decoder for. It is sent the others decoded."""
    audio_rate: int | None = None
    """If set, the harness sends mono sound at this rate. If not, the engine resamples."""
    resizer: str = "other"
    """`torchvision` if that scales its images, as it does the reference's."""
    layers: int | None = None
    """The number of layers that it was cut to."""
    notes: tuple[str, ...] = ()
    gives_embeddings: bool = False
    """Its `embed(query)` gives its own tower's output, in the form that it takes embeddings in."""
    lora: bool = False
    """It has loaded the `Setup`'s adapter."""
    switches: tuple[Switch, ...] = ()
    """What a diagnosis may turn off, beside the user's own options and variables."""
    fixed: tuple[str, ...] = ()
    """The options and variables that a diagnosis must leave as they are."""
    may_fix_rope: bool = False
    """Whether it may scale LongRoPE or dynamic RoPE for the whole context from the first token on,
    as vLLM does. transformers scales them for the length of the sequence so far."""


def _no_ids() -> IdTable:
    return np.zeros((0, 0), np.int64)


@dataclass(frozen=True)
class Answer:
    tokens: tuple[int, ...]
    """With the end token, where the engine reports it."""
    stop: str | None
    """`stop` after an end token, `length` at the limit, or the engine's own word."""
    prompt_ids: tuple[int, ...] | None = None
    top_ids: IdTable = field(default_factory=_no_ids)
    top_logprobs: LogprobTable = field(default_factory=lambda: np.zeros((0, 0)))
    """Raw logprobs of `top_ids`: a row for each token, or no rows at all."""
    first_token_seconds: float | None = None
    statistics: dict[str, float] = field(default_factory=dict)
    """What the engine says about scheduling. Recorded, and never judged."""
    prompt_length: int | None = None
    """For an engine that counts its prompt's tokens, and does not give them."""
    routing: Array | None = None
    """For a mixture of experts: the ids that each token took, as (tokens, layers, experts).

    The tokens are the prompt's and the answer's, with or without the last. The layers are all of
    the language model's, or those that have experts.
    """
    batched: bool | None = None
    """Whether another request was in the engine's batch meanwhile. None if it does not tell."""
    text: str | None = None
    """What the engine's own detokeniser made of the tokens, if it has one."""
    preempted: bool | None = None
    """Whether the engine preempted any of the requests that it was given with this one."""
    exact_text: tuple[int, ...] | None = None
    """The code points of `text`, where the recording has masked a secret. No engine sets it."""

    def __post_init__(self) -> None:
        if self.routing is not None:
            object.__setattr__(self, "routing", compact(self.routing))
        shape = self.top_ids.shape
        if shape != self.top_logprobs.shape or (self.top_ids.size and shape[0] != len(self.tokens)):
            raise ValueError("top_ids and top_logprobs must each have one row for each token")

    @property
    def top_k(self) -> int:
        return int(self.top_ids.shape[1]) if self.top_ids.size else 0


class Engine(Protocol):
    """Built from a `Setup`, in a process of its own.

    It may also have `close()`, and `weights()`, which yields the name and the dequantised
    float32 array of each quantised linear layer. A `torch.nn.Module` in its `model` lets a
    diagnosis name the first wrong module.
    """

    info: EngineInfo

    def generate(self, queries: Sequence[Query]) -> list[Answer]:
        """Decode the queries greedily and together. Return when the device has finished."""


def versions_of(*distributions: str) -> dict[str, str]:
    """Those that are installed, without importing them."""
    found = {}
    for name in distributions:
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found


def reject_unknown_options(setup: Setup, *known: str) -> None:
    for name in setup.options:
        if name not in known:
            remedy = f"Use one of: {', '.join(known)}." if known else "This engine has none."
            raise SetupError(f"--engine-option: {name!r} is unknown. {remedy}")


def read_options(setup: Setup, kind: type[T]) -> T:
    """The options as a dataclass, whose fields give their names, types and defaults."""
    reject_unknown_options(setup, *(each.name for each in fields(kind)))  # type: ignore[arg-type]
    try:
        return from_data(kind, setup.options)
    except MalformedError as error:
        raise SetupError(f"--engine-option: {error}. Correct the value.") from None
