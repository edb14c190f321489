"""What the harness can ask of a worker. Each command says what type its reply has."""

import typing
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.deviations import LayerCheck, WeightCheck
from mm_conformance.protocol.engine import Answer, EngineInfo, Setup
from mm_conformance.protocol.hub_files import HubModel, Use
from mm_conformance.protocol.modules import Blame, Profile, Traced, TraceScope
from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import Forecast, ModelFacts, Pass, Scored, Sizes
from mm_conformance.protocol.serving import Arrival, BurstReport, Outcome

R = TypeVar("R")

ADAPTER_CODE = "@adapter"
"""The key for the hash of a plugin adapter's source, in a worker's reply about the code it runs."""
ADAPTER_CLASS = "@class"
"""The key for the name of the reference's class, in a worker's reply about the code it runs."""
NAMED_BY = "@named-by/"
"""The prefix of a file's name in the reply to `FilesRead`, if a setting holds the file's path.

The name of that option or environment variable follows the prefix.
"""


@dataclass(frozen=True)
class Adapter:
    """Where a worker finds the class that wraps an engine: its module, and its name there."""

    module: str
    attribute: str
    location: str | None
    """The file of the adapter's top-level module, or None if it is not known.

    With it, a worker can import an adapter that is not installed in the worker's interpreter.
    """

    @property
    def is_built_in(self) -> bool:
        """Whether the adapter ships with mm-conformance, rather than being a plugin."""
        return self.module.startswith("mm_conformance.")


@dataclass(frozen=True)
class Generated:
    answers: tuple[Answer, ...]
    seconds: float
    counts: dict[str, float] = field(default_factory=dict)
    """How far each of the engine's `totals()`, if it has any, has grown during the call."""


@dataclass(frozen=True)
class Computed:
    """The outcome of one forward pass of a `Score` command: its scores, or why there are none."""

    index: int
    scored: Scored | None
    error: str = ""
    """The kind of error, `input` or `refusal`, if the pass failed. It is empty otherwise."""
    message: str = ""
    peak_megabytes: int = 0


class Command(Generic[R]):
    """A request from the harness to a worker. The type argument is the type of the reply."""

    is_loading: ClassVar[bool] = False
    """Whether the command may download or read a model.

    If so, a reference gets the load timeout for it, and a missing package counts as a wrong setup.
    """
    part_type: ClassVar[Any] = None
    """The type of the partial results that the worker sends before its reply, if it sends any."""

    @classmethod
    def reply_type(cls) -> Any:
        return typing.get_args(vars(cls)["__orig_bases__"][0])[0]


@dataclass(frozen=True)
class LookUp(Command[HubModel]):
    """Asks the Hugging Face hub for a model's commit, and for the files that this machine lacks.

    If the hub does not answer, the worker uses this machine's copy, and asks the hub no more.
    """

    is_loading = True
    model: str
    revision: str | None
    uses: tuple[Use, ...] = ()
    is_thorough: bool = False
    """Whether to check every file, even if this machine has the model's weights."""
    may_be_unknown: bool = False
    """Whether a model that the hub does not know gets a reply without a commit, and no error."""


@dataclass(frozen=True)
class Download(Command[None]):
    """Asks to download files of a model on the hub. The worker sends the bytes so far, in parts."""

    is_loading, part_type = True, int
    model: str
    commit: str
    names: tuple[str, ...]
    folder: str
    """The folder of the commit's files, as `LookUp` has found it."""


@dataclass(frozen=True)
class Snapshot(Command[str]):
    """Asks to download a model's configs, tokenizer, code and safetensors, and for their folder."""

    is_loading = True
    model: str
    revision: str | None


@dataclass(frozen=True)
class WatchCores(Command[None]):
    """Asks a worker to choose now how its threads will wait, and not just before its import."""


@dataclass(frozen=True)
class EarlySeconds(Command[float]):
    """Asks how long the worker spent on imports before its first command."""


@dataclass(frozen=True)
class Load(Command[EngineInfo]):
    is_loading = True
    adapter: Adapter
    setup: Setup


@dataclass(frozen=True)
class Foresee(Command[Forecast]):
    """Asks a built-in reference, before it loads, to estimate the time of a pass over each query.

    The command fails if the reference can already tell that the model will not load.
    """

    is_loading = True
    adapter: Adapter
    setup: Setup
    queries: tuple[Query, ...]


@dataclass(frozen=True)
class Measure(Command[Sizes]):
    """Asks a built-in reference for the lengths in tokens of these prompts and of `sample`.

    `sample` is a plain text. The reply also has the sizes of the model's context and attention
    windows. The reference need not have loaded.
    """

    is_loading = True
    adapter: Adapter
    setup: Setup
    queries: tuple[Query, ...]
    sample: str


@dataclass(frozen=True)
class ReferenceCode(Command[dict[str, str]]):
    """Asks for the source hash or the version of each package found to be the reference's code.

    Those are the harness, the adapter, its imports and a fixed list of libraries, such as torch.
    The reply also names the adapter's class. The reference need not have loaded.
    """

    adapter: Adapter


@dataclass(frozen=True)
class EngineCode(Command[dict[str, str]]):
    """Asks for the source hash or the version of each package found to be a loaded engine's code.

    Those are the harness, the adapter, its imports, the engine's own libraries, and any imported
    package that is not installed.
    """

    adapter: Adapter


@dataclass(frozen=True)
class Imported(Command[dict[str, str]]):
    """Asks for the path from which the worker has imported each top-level package or module.

    The standard library and the harness itself are left out.
    """

    also: tuple[str, ...] = ()
    """Further packages to locate without importing them, since a child process may import them.

    A name such as `a.b` means the package `b` in the namespace package `a`.
    """


@dataclass(frozen=True)
class FilesRead(Command[dict[str, str]]):
    """Asks which of the user's own files the adapter read while loading.

    Those are the files that lie beside a plugin's adapter, or that an option or a variable names.
    The reply maps a name for each file to its path, which is empty if the adapter wrote the file.
    `with_modules` adds the Python modules that were imported from outside the installed packages.
    """

    with_modules: bool


@dataclass(frozen=True)
class Generate(Command[Generated]):
    queries: tuple[Query, ...]


@dataclass(frozen=True)
class Serve(Command[BurstReport]):
    """Asks the engine to serve one burst. The worker sends an `Outcome` as each request ends."""

    part_type = Outcome
    arrivals: tuple[Arrival, ...]
    queries: dict[str, Query]
    """The query of each arrival, by the arrival's `key`."""
    salt_prefix: str
    """The text in front of each arrival's salt, which keeps the caches of earlier runs out."""


@dataclass(frozen=True)
class Trace(Command[Answer]):
    """Asks the engine to answer a batch, and save its modules' inputs and outputs in `folder`.

    The reply is the first query's answer.
    """

    queries: tuple[Query, ...]
    folder: str
    scope: TraceScope


@dataclass(frozen=True)
class ProfileLayers(Command[Profile]):
    """Asks the reference to compare a target's trace with its own tensors, layer by layer.

    The reference refuses if that takes longer than `seconds`.
    """

    traced: Traced
    seconds: float


@dataclass(frozen=True)
class CheckLayers(Command[LayerCheck]):
    """Asks the reference how far each traced layer of a target is from its own, for the verdict."""

    traced: Traced


@dataclass(frozen=True)
class CheckWeights(Command[WeightCheck]):
    """Asks the reference how far the dequantised weights in an .npz file are from the model's."""

    path: str
    precision: Precision


@dataclass(frozen=True)
class BlameModule(Command[Blame]):
    """Asks the reference what is at fault for the tensor that the last `ProfileLayers` suspected.

    The reference refuses if the search takes longer than `seconds`.
    """

    traced: Traced
    seconds: float
    reproducer: str | None
    """The folder in which to save the wrong module's tensors, or None to save nothing."""


@dataclass(frozen=True)
class SaveWeights(Command[int]):
    """Asks the engine to write its dequantised weights as an .npz file.

    The reply is the number of weight arrays written, which is 0 if the engine hands over none.
    """

    path: str


@dataclass(frozen=True)
class Facts(Command[ModelFacts]):
    pass


@dataclass(frozen=True)
class Vocabulary(Command[tuple[str, ...]]):
    pass


@dataclass(frozen=True)
class PromptIds(Command[tuple[int, ...]]):
    query: Query


@dataclass(frozen=True)
class CheckMedia(Command[None]):
    """Asks the reference to raise an error if the model would not get all of the query's media.

    A reference that has no `check` method accepts every query.
    """

    query: Query


@dataclass(frozen=True)
class CheckItself(Command[int]):
    """Asks a built-in reference to run its self-check on this query.

    The reference generates a few tokens, and the command fails unless its scoring pass gives them
    the same logprobs. The reply is the worker's peak memory so far, in megabytes.
    """

    query: Query


@dataclass(frozen=True)
class Embed(Command[dict[str, Array]]):
    query: Query


@dataclass(frozen=True)
class Score(Command[None]):
    """Asks the reference to run these forward passes.

    The worker sends a `Computed` for each pass as that pass ends, and then an empty reply.
    """

    part_type = Computed
    passes: tuple[Pass, ...]


@dataclass(frozen=True)
class Close(Command[None]):
    pass


COMMANDS: dict[str, type[Command[Any]]] = {c.__name__: c for c in Command.__subclasses__()}
