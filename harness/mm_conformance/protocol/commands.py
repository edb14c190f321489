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
"""Stands for the package of a plugin's adapter, among the names of the code that a worker runs."""
ADAPTER_CLASS = "@class"
"""Stands for the name of the reference's class, among the names of the code that it runs."""
NAMED_BY = "@named-by/"
"""Stands before an option or a variable, as the name of the file whose path that one holds."""


@dataclass(frozen=True)
class Adapter:
    module: str
    attribute: str
    location: str | None
    """The file of its top-level module, for an interpreter in which that is not installed."""


@dataclass(frozen=True)
class Generated:
    answers: tuple[Answer, ...]
    seconds: float


@dataclass(frozen=True)
class Computed:
    """One pass of a `Score`: its scores, or why there are none."""

    index: int
    scored: Scored | None
    error: str = ""
    """The kind of error, as for a whole command."""
    message: str = ""
    peak_megabytes: int = 0


class Command(Generic[R]):
    is_loading: ClassVar[bool] = False
    """It may download or read a model, and so has the longer deadline."""

    @classmethod
    def reply_type(cls) -> Any:
        return typing.get_args(vars(cls)["__orig_bases__"][0])[0]


@dataclass(frozen=True)
class HubCommit(Command[str]):
    is_loading = True
    model: str
    revision: str | None


@dataclass(frozen=True)
class Snapshot(Command[str]):
    """The folder that holds a model's files."""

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
    """Of a built-in reference that has not loaded. It raises if that could not."""

    is_loading = True
    adapter: Adapter
    setup: Setup
    queries: tuple[Query, ...]


@dataclass(frozen=True)
class Measure(Command[Sizes]):
    """Of a built-in reference, which need not have loaded."""

    is_loading = True
    adapter: Adapter
    setup: Setup
    queries: tuple[Query, ...]
    sample: str


@dataclass(frozen=True)
class ReferenceCode(Command[dict[str, str]]):
    """The code that this reference would run. It need not have loaded."""

    adapter: Adapter


@dataclass(frozen=True)
class EngineCode(Command[dict[str, str]]):
    """The code that this engine has loaded."""

    adapter: Adapter


@dataclass(frozen=True)
class Imported(Command[dict[str, str]]):
    """Where each top-level package or module has been imported from."""

    also: tuple[str, ...] = ()
    """And where these would be, as by a child process. `a.b` is a package in a namespace."""


@dataclass(frozen=True)
class FilesRead(Command[dict[str, str]]):
    """By a name for each, the paths of the user's own files that loading has read."""

    with_modules: bool


@dataclass(frozen=True)
class Generate(Command[Generated]):
    queries: tuple[Query, ...]


@dataclass(frozen=True)
class Trace(Command[Answer]):
    """Answers the query, and writes what the engine's modules take and give to the folder."""

    query: Query
    folder: str
    inside: tuple[str, ...]
    """The layers whose own modules are wanted too."""


@dataclass(frozen=True)
class ProfileLayers(Command[Profile]):
    traced: Traced
    seconds: float


@dataclass(frozen=True)
class BlameModule(Command[Blame]):
    """For the suspect of the last `ProfileLayers`."""

    traced: Traced
    seconds: float
    reproducer: str | None
    """The folder for its tensors, if they are wanted."""


@dataclass(frozen=True)
class SaveWeights(Command[int]):
    """Writes the dequantised weights as an .npz file. The reply counts them."""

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
    query: Query


@dataclass(frozen=True)
class CheckItself(Command[int]):
    """Of a built-in reference. The reply is its peak memory so far, in megabytes."""

    query: Query


@dataclass(frozen=True)
class Embed(Command[dict[str, Array]]):
    query: Query


@dataclass(frozen=True)
class Score(Command[None]):
    """A `Computed` comes for each pass as it ends, before the reply."""

    passes: tuple[Pass, ...]


@dataclass(frozen=True)
class Close(Command[None]):
    pass


COMMANDS: dict[str, type[Command[Any]]] = {c.__name__: c for c in Command.__subclasses__()}
