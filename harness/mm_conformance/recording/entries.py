"""The lines of a recording. Within a format, a field may only be added, and with a default."""

from dataclasses import dataclass, field
from typing import Literal

from mm_conformance.cases.model import Asset, Case
from mm_conformance.checkout.origin import Commit, Package
from mm_conformance.inputs import limits
from mm_conformance.protocol.engine import Answer, EngineInfo
from mm_conformance.protocol.modules import Blame, Point
from mm_conformance.protocol.reference import ModelFacts
from mm_conformance.recording import FORMAT as FORMAT
from mm_conformance.recording.manifest import Manifest
from mm_conformance.recording.scores import Scores
from mm_conformance.settings.config import Config

_LONGEST_SECONDS = 1e9

During = Literal["loading", "warm-up", "diagnosis", "shutdown"]


@dataclass(frozen=True)
class Header:
    format: int
    version: str
    config: Config
    planned: tuple[str, ...]
    """The cases of this recording, in order."""
    selected: tuple[str, ...]
    """The cases of all shards together."""
    suite: tuple[str, ...]
    """All that were found, before --only and --tag."""
    cases_digest: str
    model_identity: str | None = None
    """The hub's commit, or a hash of the folder."""
    adapters_digest: str | None = None
    """Of the targets' adapters, which have no version of their own."""
    manifest: Manifest = field(default_factory=Manifest)
    """The digests of all that is known before any engine loads."""
    date: str | None = None
    """What every chat template is told that today is."""
    excluded: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    commit: Commit | None = None
    """Of the folder in which the run began."""
    configured: Config | None = None
    """What the config file alone said, so that a report can tell what the flags have changed."""

    def __post_init__(self) -> None:
        if not self.config.targets:
            raise ValueError("a run needs a target")
        if not 1 <= self.config.repeat <= limits.REPEATS:  # Judging goes through every attempt.
            raise ValueError(f"repeat must be from 1 to {limits.REPEATS}")


@dataclass(frozen=True)
class TargetLoaded:
    target: str
    identity: str | None
    info: EngineInfo
    weights: str | None = None
    """The hash of its dequantised weights, which lie beside the recording until it is scored."""
    manifest: Manifest = field(default_factory=Manifest)
    commit: Commit | None = None
    packages: tuple[Package, ...] = ()
    is_set_up: bool = False
    has_python: bool = False
    """The checkout holds a Python package or project."""


@dataclass(frozen=True)
class ReferenceLoaded:
    engine: str
    identity: str | None
    info: EngineInfo
    facts: ModelFacts
    manifest: Manifest = field(default_factory=Manifest)


@dataclass(frozen=True)
class Halt:
    """A target, or with none the reference, could not start or go on."""

    target: str | None
    message: str
    bad_input: bool = False
    log_tail: str = ""
    may_quote: bool = True
    """Whether the message holds the engine's own, which may repeat a request."""


@dataclass(frozen=True)
class Crash:
    """A target died or hung while it was answering no case. Resuming does not make up for it."""

    target: str
    during: During
    message: str
    log_tail: str = ""
    case: str | None = None
    """The case whose request the target was warming up on, if it crashed during a warm-up."""
    may_quote: bool = True
    """Whether the message is the engine's own, which may repeat a request."""


@dataclass(frozen=True)
class Time:
    phase: Literal["target", "reference", "diagnosis"]
    seconds: float

    def __post_init__(self) -> None:
        if not abs(self.seconds) < _LONGEST_SECONDS:
            raise ValueError(f"{self.seconds} is no number of seconds")


@dataclass(frozen=True)
class Planned:
    case: str
    content: Case


@dataclass(frozen=True)
class Answered:
    case: str
    target: str
    attempt: int
    answers: tuple[Answer, ...]
    seconds: float
    on_raw_media: tuple[Answer, ...] = ()
    """With `--reference self`, the same engine's answers to the media behind the embeddings."""
    date: str | None = None
    """The date that the target was given. Shards that begin around midnight differ in it."""
    asked_on: str | None = None
    """The day in UTC, which a server that reads its own clock was near."""
    is_first: bool = False
    """Whether these are the engine's first answers since it started. They are not timed."""
    on_blank_media: tuple[Answer, ...] = ()
    """With `--reference self`, the same engine's answers once that media is blanked."""


@dataclass(frozen=True)
class Rescored:
    case: str
    target: str
    attempt: int
    readings: tuple[tuple[Scores, ...], ...]
    """For each request, each correct way to read its media. Only transparency has two."""


@dataclass(frozen=True)
class Failure:
    case: str
    target: str
    attempt: int
    side: Literal["target", "reference"]
    kind: str
    message: str
    log_tail: str = ""
    answered: Answered | None = None
    """The answers that the target gave to the case's first requests, before it failed."""
    may_quote: bool = True
    """Whether the message is the engine's own, which may repeat a request."""


@dataclass(frozen=True)
class Trial:
    """The target's answer, scored by a reference that made a known mistake."""

    case: str
    target: str
    cause: str
    variant: str
    scores: Scores
    attempt: int | None = None
    request: int | None = None
    """The index of the request. With None here and in `attempt`, the trial goes for any answer."""


@dataclass(frozen=True)
class Probe:
    """The target on a changed request, on behalf of a group of failing cases."""

    target: str
    group: str
    name: str
    answers: tuple[Answer, ...]
    scores: tuple[Scores, ...]
    length: int | None = None
    """Of the failing prompt that it was made for."""


@dataclass(frozen=True)
class Modules:
    """The errors of the target's modules on a failing request, on behalf of its group."""

    target: str
    group: str
    points: tuple[Point, ...]
    suspect: int | None
    blame: Blame | None = None
    """None while the suspect has not been looked into."""
    gap: int | None = None
    case: str = ""


@dataclass(frozen=True)
class Switched:
    """A failing request again, on a fresh target that has some of its switches off."""

    target: str
    group: str
    case: str
    off: tuple[str, ...]
    max_tokens: int
    ignore_eos: bool
    answer: Answer | None = None
    """None if it would not start or answer so."""
    scores: Scores | None = None


@dataclass(frozen=True)
class Diagnosed:
    """How the diagnosis of a target ended."""

    target: str
    shard: str | None
    gaps: tuple[str, ...]
    """Why some steps were not taken."""
    is_out_of_time: bool


@dataclass(frozen=True)
class Preview:
    key: str
    uris: tuple[str, ...]
    share: str = ""
    """How much of the asset they show, if not all."""


def preview_key(asset: Asset, resize_factor: float) -> str:
    return f"{asset.sha256[:24]} {asset.track or asset.num_frames} {resize_factor}"


Evidence = Probe | Modules | Switched | Diagnosed
RunEntry = Header | TargetLoaded | ReferenceLoaded | Halt | Crash | Time | Evidence
CaseEntry = Planned | Answered | Rescored | Failure | Trial
Entry = RunEntry | CaseEntry | Preview

ENTRY_TYPES: dict[str, type[Entry]] = {
    "header": Header,
    "target": TargetLoaded,
    "reference": ReferenceLoaded,
    "halt": Halt,
    "crash": Crash,
    "time": Time,
    "probe": Probe,
    "modules": Modules,
    "switched": Switched,
    "diagnosed": Diagnosed,
    "case": Planned,
    "answers": Answered,
    "scores": Rescored,
    "failure": Failure,
    "trial": Trial,
    "preview": Preview,
}


def is_the_references(entry: Entry) -> bool:
    """Whether another reference could have given another entry."""
    if isinstance(entry, Failure):
        return entry.side == "reference"
    if isinstance(entry, Halt):
        return entry.target is None
    return isinstance(entry, ReferenceLoaded | Rescored | Trial | Evidence)
