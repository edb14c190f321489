"""What passes between the harness and a reference."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from mm_conformance.protocol.codec import Array, IdTable
from mm_conformance.protocol.engine import Answer, EngineInfo
from mm_conformance.protocol.precision import Precision, Storage
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.routing import Experts

# Enough that a target whose near-ties fall differently still finds its ids in the cache.
KEPT_IDS = 64
CHECK_ITSELF = "check_itself"
"""An option of the built-in references, which the harness keeps for itself."""


class UnfitError(Exception):
    """A case asks what this model cannot do. The message ends with the remedy."""


class TooLongError(UnfitError):
    """A request does not fit the model's context, or its processor would cut the media."""


@dataclass(frozen=True)
class ModelFacts:
    modalities: tuple[str, ...]
    """Of `text`, `image`, `video` and `audio`. Whisper has no `text`."""
    vocabulary_size: int
    end_ids: tuple[int, ...]
    """Every engine stops at these."""
    optional_end_ids: tuple[int, ...] = ()
    """Some engines stop at these too."""
    placeholder_ids: tuple[int, ...] = ()
    audio_rate: int | None = None
    image_edge: int = 448
    """A square of this size needs no scaling, as far as the processor tells."""
    dated_template: str = ""
    """The chat template, if it reads the clock. Only then does a score depend on the date."""
    storage: Storage | None = None
    """For a checkpoint that is stored quantised."""
    experts: Experts | None = None
    lanczos: tuple[str, ...] = ()
    bilinear: tuple[str, ...] = ()
    """The modalities that its processor scales with each filter."""
    chat_template: str | None = None
    """Its source, if the reference tells."""
    rope_switch: int | None = None
    """The length past which its RoPE has other frequencies, as with LongRoPE or dynamic scaling."""


@dataclass(frozen=True)
class Sizes:
    """In tokens."""

    sample_tokens: int
    prompts: tuple[int | str, ...]
    """For each query: its prompt's length, or why the model would cut its media."""
    context: int | None = None
    windows: tuple[int, ...] = ()
    """The lengths past which attention or positions work otherwise."""


@dataclass(frozen=True)
class Forecast:
    """What a reference expects of itself, before it has loaded any weight."""

    seconds: tuple[float, ...]
    """For one pass over each of the queries that it was shown, with its longest answer. 0 for
    one that it does not take."""
    is_streamed: bool


@dataclass(frozen=True)
class Job:
    """One forward pass over a request and an answer to it."""

    query: Query
    tokens: tuple[int, ...]
    precision: Precision = field(default_factory=Precision)
    pillow_resizer: bool = False
    double_start: bool = False
    weights: str | None = None
    """An .npz file, named by its hash, of linear layers that replace the model's."""
    routing: Array | None = None
    """The target's, to be replayed if it can be."""
    flips: Array | None = None
    """As (tokens, layers): a router that is nearer than this to a tie goes the other way."""
    float_resizer: bool = False
    """Pictures are scaled in floats, as some releases of torchvision do with a bilinear filter."""
    fixed_rope: bool = False
    """RoPE is scaled for the model's longest context, however short the sequence is."""


@dataclass(frozen=True)
class Pass:
    """A job, and the ids whose logprobs are wanted."""

    job: Job
    ids: IdTable
    like: tuple[int, ...] = ()
    """Earlier passes of the same command, whose ids are wanted too."""


@dataclass(frozen=True)
class Scored:
    """A row for each token, and one for what would follow the last."""

    prompt_ids: tuple[int, ...]
    ids: IdTable
    """The ids that were asked for, then the best `KEPT_IDS`."""
    logprobs: Array
    text: str
    leads: Array | None = None
    """For each token and each layer with experts: how far the best expert that was left out lies
    above the worst that was taken."""
    routing: Array | None = None
    """What it took, if it replayed nothing."""
    is_replayed: bool = False


class Reference(Protocol):
    """Built from a `Setup`, in a process of its own, in float32 on the `Setup`'s device.

    It may also have:

    - `check(query)`, which raises if the model would not get all of the media;
    - `prompt_ids(query)`, which it needs if its facts have a `dated_template`;
    - `score_all(jobs)`, to compute many together. For each job in order, it yields a function
      from the wanted ids to the `Scored`, which raises what `score` would have.
    """

    info: EngineInfo
    facts: ModelFacts

    def vocabulary(self) -> list[str]:
        """How each token reads."""

    def score(self, job: Job, ids: IdTable) -> Scored: ...

    def embed(self, query: Query) -> dict[str, Array]:
        """The encoder's output for the query's one piece of media."""

    def generate(self, queries: Sequence[Query]) -> list[Answer]: ...
