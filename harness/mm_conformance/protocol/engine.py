"""What passes between the harness and an engine under test."""

import importlib.metadata
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Protocol, TypeVar

import numpy as np

from mm_conformance.protocol.codec import Array, IdTable, LogprobTable, MalformedError, from_data
from mm_conformance.protocol.precision import ENGINES_WORDS, Precision
from mm_conformance.protocol.query import Modality, Query
from mm_conformance.protocol.routing import compact
from mm_conformance.protocol.sampling import SamplerInfo, Sampling

TOP_K = 10
"""The number of best logprobs that an engine reports at each step, unless more are asked for."""
FEWEST_LOGPROBS = 5
"""The fewest logprobs at each step from which an answer's error can be measured."""
UNKNOWN = "unknown"

T = TypeVar("T")


class SetupError(Exception):
    """The engine cannot start with the settings that it was given.

    The message ends with the remedy.
    """


class Refusal(Exception):
    """The engine does not take this request, and is still in working order."""


@dataclass(frozen=True)
class Setup:
    """The settings from which an engine or a reference is built.

    Attributes:
        model: The model's name on the Hugging Face hub, or its local folder.
        revision: The hub branch, tag or commit to load. None means the default.
        device: The device to run on, such as `cuda:1`. None leaves the choice to the engine.
        precision: The dtype to compute in, and any coarser arithmetic that the user has declared.
        options: The values of `--engine-option`, or for a reference of `--reference-option`, by
            name. `read_options` checks them.
        trust_remote_code: Whether code from the model's own repository may be run.
        layers: The number of the language model's layers to keep. None keeps them all.
        top_k: The number of best logprobs to report at each step of an answer.
        most_bytes: The memory that a reference may use, in bytes. None means whatever is free.
        keeps_in: Where a reference may cache its work: the cache's folder, and a key that
            identifies this reference's model, code and settings. None means that it keeps nothing
            on disk.
        lora: The folder of a LoRA adapter, which applies to each query whose `lora` is true. None
            means that there is no adapter.
        spare_bytes: The most that a reference may write to the cache's `spare` shelf, in bytes.
    """

    model: str
    revision: str | None = None
    device: str | None = None
    precision: Precision = field(default_factory=Precision)
    options: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    layers: int | None = None
    top_k: int = TOP_K
    most_bytes: int | None = None
    keeps_in: tuple[str, str] | None = None
    lora: str | None = None
    spare_bytes: int = 0

    @property
    def dtype(self) -> str:
        """The name of the dtype to compute in: `float32`, `bfloat16` or `float16`."""
        return self.precision.dtype

    @property
    def hub_options(self) -> dict[str, Any]:
        """The `revision` and `trust_remote_code` keyword arguments for `from_pretrained`."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}


@dataclass(frozen=True)
class Switch:
    """An engine's feature that is on, and the option or variable that turns the feature off.

    A diagnosis turns features off to find the setting that causes a failure.

    Attributes:
        name: The name of the engine option or environment variable.
        off: The value that turns the feature off. None means that the option or variable is left
            out instead.
        is_variable: Whether `name` is an environment variable, rather than an engine option.
        without: The other options that must be removed when the feature is turned off.
        hides_modules: Whether the feature keeps torch's hooks from running, so that it must be off
            while modules are traced.
    """

    name: str
    off: Any = None
    is_variable: bool = False
    without: tuple[str, ...] = ()
    hides_modules: bool = False


@dataclass(frozen=True)
class EngineInfo:
    """What a loaded engine reports about itself.

    Read these values from the engine's tensors or platform, and never copy them from the `Setup`.

    Attributes:
        device: The device that the engine computes on, or `unknown` if the engine does not tell.
        dtype: The dtype that the engine computes in, or `unknown` if the engine does not tell.
        versions: The version of each library that the engine runs on, by the library's name.
        lacks: The reason why the engine cannot take `image`, `video` or `audio`, for each of these
            modalities that the model has and the engine lacks.
        takes_embeddings: Whether the engine accepts `Media.embeddings` in place of the media's
            data.
        decodes: The modalities whose files the engine can decode itself. For the other modalities
            it is only sent decoded data.
        audio_rate: The sample rate at which the harness must send audio, in mono. None means that
            the engine resamples audio itself.
        resizer: The library that scales the engine's images: `torchvision` or `other`. If it
            differs from the reference's, the verdict allows for that.
        layers: The number of layers that the language model was cut to. None means that it is
            whole.
        notes: Sentences about the engine that the reports should show.
        gives_embeddings: Whether the engine has an `embed(query)` method, which returns its own
            encoder's output in the form of `Media.embeddings`.
        lora: Whether the engine has loaded the LoRA adapter that the `Setup` names.
        switches: The features that a diagnosis may turn off, besides the user's own options and
            variables.
        fixed: The names of the options and variables that a diagnosis must leave as they are.
        may_fix_rope: Whether the engine may scale LongRoPE or dynamic RoPE for the whole context
            from the first token on, as vLLM does. transformers scales them for the length of the
            sequence so far.
        outlives_worker: Whether the engine keeps its state when the harness starts the adapter
            again, as a server that was already running does.
        prefill_chunk: The most prompt tokens that the engine computes in one step. `stress` sends
            more than that at once, to cancel a request in mid-prefill. None if it is not known.
        sampler: What the engine's own sampler takes, and its conventions. None means that the
            engine only decodes greedily, and is sent no query with `sampling`.
        declares: The words of `--declare` for coarser arithmetic that the engine has chosen by
            itself, among `fp8-kv`, `e8m0-scales` and `split-sums`. The twin then does likewise.
    """

    device: str
    dtype: str
    versions: dict[str, str] = field(default_factory=dict)
    lacks: dict[str, str] = field(default_factory=dict)
    takes_embeddings: bool = False
    decodes: tuple[Modality, ...] = ()
    audio_rate: int | None = None
    resizer: str = "other"
    layers: int | None = None
    notes: tuple[str, ...] = ()
    gives_embeddings: bool = False
    lora: bool = False
    switches: tuple[Switch, ...] = ()
    fixed: tuple[str, ...] = ()
    may_fix_rope: bool = False
    outlives_worker: bool = False
    prefill_chunk: int | None = None
    sampler: SamplerInfo | None = None
    declares: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not {*self.declares} <= {*ENGINES_WORDS}:
            raise ValueError(f"declares may only hold {', '.join(ENGINES_WORDS)}")


def _no_ids() -> IdTable:
    return np.zeros((0, 0), np.int64)


@dataclass(frozen=True)
class Answer:
    """What an engine generated for one query.

    Attributes:
        tokens: The ids of the generated tokens, including the end token. Without that token, a
            wrong answer that ends early also looks cut off.
        stop: Why the answer ended: `stop` after an end token, `length` at the limit of tokens, or
            else the engine's own word. None means that the engine gave no reason.
        prompt_ids: The token ids of the prompt as the engine built it. None if the engine does not
            tell.
        top_ids: The ids of the likeliest tokens at each step. It has a row for each of `tokens`, or
            no rows at all.
        top_logprobs: The raw logprobs of `top_ids`, in the same shape. Raw means before any
            penalty, temperature or cut. A sampled token is listed only if it is among the best.
            They may come after the mask of a `response_format`, with -inf for a masked token.
        first_token_seconds: The time until the first token came. None if it was not measured.
        statistics: The engine's own figures about scheduling. They are recorded, and never judged.
        prompt_length: The number of tokens in the prompt, from an engine that counts them but does
            not give `prompt_ids`. Otherwise None.
        routing: For a mixture of experts, the ids of the experts that each token took, in the shape
            (tokens, layers, experts). The tokens are the prompt's and the answer's, with or without
            the last. The layers are all of the language model's, or only the layers that have
            experts. None if the engine does not tell.
        batched: Whether another request shared the engine's batch with this request. None if the
            engine does not tell.
        text: The text that the engine's own detokeniser made of the tokens. None if the engine has
            no detokeniser.
        preempted: Whether the engine preempted any of the requests that it was given together with
            this request. None if the engine does not tell.
        exact_text: The code points of the original `text`, if the recording has masked a secret in
            it. Engines leave this None.
        others: The further answers to a query whose `sampling` has an `n` above 1.
        is_partial: Whether `tokens` are only the first tokens of a sampled answer, because a server
            has left out a later one. `stop` and `final_text` are those of the whole answer.
        final_text: The text that a server has returned for a sampled answer, if that is not what
            `tokens` spell. A parser may have taken reasoning out of it. Otherwise None.
        sampling: The parameters that the answer was asked for with. Engines leave this None.
        choices: The number of answers that came for a query with `n`. Engines leave this at 1.
    """

    tokens: tuple[int, ...]
    stop: str | None
    prompt_ids: tuple[int, ...] | None = None
    top_ids: IdTable = field(default_factory=_no_ids)
    top_logprobs: LogprobTable = field(default_factory=lambda: np.zeros((0, 0)))
    first_token_seconds: float | None = None
    statistics: dict[str, float] = field(default_factory=dict)
    prompt_length: int | None = None
    routing: Array | None = None
    batched: bool | None = None
    text: str | None = None
    preempted: bool | None = None
    exact_text: tuple[int, ...] | None = None
    others: tuple["Answer", ...] = ()
    is_partial: bool = False
    final_text: str | None = None
    sampling: Sampling | None = None
    choices: int = 1

    def __post_init__(self) -> None:
        if self.routing is not None:
            object.__setattr__(self, "routing", compact(self.routing))
        shape = self.top_ids.shape
        if shape != self.top_logprobs.shape or (self.top_ids.size and shape[0] != len(self.tokens)):
            raise ValueError("top_ids and top_logprobs must each have one row for each token")

    @property
    def top_k(self) -> int:
        """The number of logprobs that the answer has at each step, which is 0 if it has none."""
        return int(self.top_ids.shape[1]) if self.top_ids.size else 0

    @property
    def is_constrained(self) -> bool:
        """Whether the answer was asked for with a `response_format`, which rules tokens out."""
        return bool(self.sampling and self.sampling.response_format)


class Engine(Protocol):
    """The interface of an engine under test, which is built from a `Setup` in its own process.

    An engine may also have `close()`, and `weights()`, which yields the name and the dequantised
    float32 array of each quantised linear layer, embedding or stack of experts. A `torch.nn.Module`
    in its `model` attribute lets the harness compare layers, and name the first wrong module. The
    methods of `ServingEngine` let `stress` send requests while others run, and cancel them.

    An engine in another framework gets its layers compared through `hidden_states(query, tokens)`.
    For the prompt followed by `tokens`, that yields NumPy arrays of (positions, width): the first
    layer's input, and then each layer's output.

    An engine can also be passed as an object that is already loaded. It is then never closed. If it
    has `begin_run(setup)`, that is called wherever a run would start it, and must empty its caches.

    Attributes:
        info: What the loaded engine reports about itself, such as its device and dtype.
    """

    info: EngineInfo

    def generate(self, queries: Sequence[Query]) -> list[Answer]:
        """Decode the queries, batched where possible, and return their answers in order.

        A query without `sampling` is decoded greedily. The call is timed, so it must not return
        before the device has finished.
        """


def versions_of(*distributions: str) -> dict[str, str]:
    """Return the installed version of each of these distributions by name, without importing any.

    The names are those that pip uses, such as `pillow`. One that is not installed is left out.
    """
    found = {}
    for name in distributions:
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found


def reject_unknown_options(setup: Setup, *known: str) -> None:
    """Raise a `SetupError` if the setup has an option whose name is not among `known`."""
    for name in setup.options:
        if name not in known:
            remedy = f"Use one of: {', '.join(known)}." if known else "This engine has none."
            raise SetupError(f"--engine-option: {name!r} is unknown. {remedy}")


def read_options(setup: Setup, kind: type[T]) -> T:
    """Return the setup's options as an instance of the dataclass `kind`.

    The dataclass's fields give the options' names, types and defaults. An unknown option, or a
    value of the wrong type, raises a `SetupError`.
    """
    reject_unknown_options(setup, *(each.name for each in fields(kind)))  # type: ignore[arg-type]
    try:
        return from_data(kind, setup.options)
    except MalformedError as error:
        raise SetupError(f"--engine-option: {error}. Correct the value.") from None
