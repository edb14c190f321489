"""What the harness can ask of a worker. Each command says what type its reply has."""

import typing
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.engine import Answer, EngineInfo, Setup
from mm_conformance.protocol.modules import Blame, Profile, Traced
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import Forecast, ModelFacts, Pass, Scored, Sizes

R = TypeVar("R")

ADAPTER_CODE = "@adapter"
"""The key for the package of a plugin's adapter, in a worker's reply about the code it runs."""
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


@dataclass(frozen=True)
class Generated:
    answers: tuple[Answer, ...]
    seconds: float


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
    """Whether the command may download or read a model, and so gets the longer timeout."""

    @classmethod
    def reply_type(cls) -> Any:
        return typing.get_args(vars(cls)["__orig_bases__"][0])[0]


@dataclass(frozen=True)
class HubCommit(Command[str]):
    """Asks which commit a model's revision stands for on the Hugging Face hub."""

    is_loading = True
    model: str
    revision: str | None


@dataclass(frozen=True)
class Snapshot(Command[str]):
    """Asks for the folder that holds a model's files, which are downloaded if necessary."""

    is_loading = True
    model: str
    revision: str | None


@dataclass(frozen=True)
class Load(Command[EngineInfo]):
    is_loading = True
    adapter: Adapter
    setup: Setup


@dataclass(frozen=True)
class Foresee(Command[Forecast]):
    """Asks a built-in reference, before it loads, how long it will take for these queries.

    The command fails if the reference would not be able to load.
    """

    is_loading = True
    adapter: Adapter
    setup: Setup
    queries: tuple[Query, ...]


@dataclass(frozen=True)
class Measure(Command[Sizes]):
    """Asks a built-in reference for the lengths in tokens of these prompts and of `sample`.

    The reference need not have loaded.
    """

    is_loading = True
    adapter: Adapter
    setup: Setup
    queries: tuple[Query, ...]
    sample: str


@dataclass(frozen=True)
class ReferenceCode(Command[dict[str, str]]):
    """Asks for a hash or a version of each package that the reference would run, loaded or not."""

    adapter: Adapter


@dataclass(frozen=True)
class EngineCode(Command[dict[str, str]]):
    """Asks for a hash or a version of each package that the loaded engine runs."""

    adapter: Adapter


@dataclass(frozen=True)
class Imported(Command[dict[str, str]]):
    """Asks for the path from which the worker has imported each top-level package or module."""

    also: tuple[str, ...] = ()
    """Further packages to locate without importing them, since a child process may import them.

    A name such as `a.b` means the package `b` in the namespace package `a`.
    """


@dataclass(frozen=True)
class FilesRead(Command[dict[str, str]]):
    """Asks which of the user's own files the adapter read while loading.

    The reply maps a name for each file to its path. `with_modules` adds the Python modules that
    were imported from outside the installed packages.
    """

    with_modules: bool


@dataclass(frozen=True)
class Generate(Command[Generated]):
    queries: tuple[Query, ...]


@dataclass(frozen=True)
class Trace(Command[Answer]):
    """Asks the engine to answer the query, and to save its layers' tensors in `folder`."""

    query: Query
    folder: str
    inside: tuple[str, ...]
    """The names of the layers whose inner modules are to be traced too."""


@dataclass(frozen=True)
class ProfileLayers(Command[Profile]):
    """Asks the reference to compare a target's trace with its own tensors, layer by layer."""

    traced: Traced
    seconds: float


@dataclass(frozen=True)
class BlameModule(Command[Blame]):
    """Asks the reference what is at fault for the suspect tensor of the last `ProfileLayers`."""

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
    """Asks the reference to raise an error if the model would not get all of the query's media."""

    query: Query


@dataclass(frozen=True)
class CheckItself(Command[int]):
    """Asks a built-in reference to run its self-check on this query.

    The self-check shows that the reference can run this model correctly. The reply is the worker's
    peak memory so far, in megabytes.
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

    passes: tuple[Pass, ...]


@dataclass(frozen=True)
class Close(Command[None]):
    pass


COMMANDS: dict[str, type[Command[Any]]] = {c.__name__: c for c in Command.__subclasses__()}
