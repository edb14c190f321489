"""The entries of a recording, each of which is one line of the file.

Within a version of the format, a field may only be added, and must have a default.
"""

from dataclasses import dataclass, field
from typing import Literal

from mm_conformance.cases.model import Asset, Case
from mm_conformance.checkout.origin import Commit, Package
from mm_conformance.inputs import limits
from mm_conformance.protocol.deviations import WeightCheck
from mm_conformance.protocol.engine import Answer, EngineInfo
from mm_conformance.protocol.modules import Blame, Point
from mm_conformance.protocol.reference import ModelFacts
from mm_conformance.protocol.serving import Burst, BurstReport, Outcome
from mm_conformance.recording import FORMAT as FORMAT
from mm_conformance.recording.manifest import Manifest
from mm_conformance.recording.scores import Scores
from mm_conformance.settings.config import Config

_LONGEST_SECONDS = 1e9

During = Literal["loading", "warm-up", "diagnosis", "shutdown"]


@dataclass(frozen=True)
class Header:
    """The first line of a recording, with the run's settings and the cases that it is to run."""

    format: int
    version: str
    config: Config
    planned: tuple[str, ...]
    """The ids of the cases that this recording is to hold, in order."""
    selected: tuple[str, ...]
    """The ids of the cases of all shards together."""
    suite: tuple[str, ...]
    """The ids of all cases that were found, before `--only` and `--tag` chose among them."""
    cases_digest: str
    model_identity: str | None = None
    """The model's commit on the hub, or a hash of the model's folder. None if unknown."""
    adapters_digest: str | None = None
    """A digest of the source code of the targets' adapters, which have no version number."""
    manifest: Manifest = field(default_factory=Manifest)
    """The digests of all that the results depend on, as far as it is known before engines load."""
    date: str | None = None
    """The date that every chat template is given as today's."""
    excluded: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    commit: Commit | None = None
    """The git commit of the folder in which the run began, or None if there is none."""
    configured: Config | None = None
    """The settings of the config file alone, so that a report can tell what the flags changed."""

    def __post_init__(self) -> None:
        if not self.config.targets:
            raise ValueError("a run needs a target")
        if not 1 <= self.config.repeat <= limits.REPEATS:  # Judging goes through every attempt.
            raise ValueError(f"repeat must be from 1 to {limits.REPEATS}")


@dataclass(frozen=True)
class TargetLoaded:
    """The record that a target has started: what it loaded, and where its code came from."""

    target: str
    identity: str | None
    info: EngineInfo
    weights: str | None = None
    """The hash of the dequantised weights that the target handed over, or None.

    The weights lie in a file beside the recording until the recording is scored.
    """
    manifest: Manifest = field(default_factory=Manifest)
    commit: Commit | None = None
    packages: tuple[Package, ...] = ()
    is_set_up: bool = False
    has_python: bool = False
    """Whether the checkout under review holds a Python package or project."""
    seconds: float = 0.0
    """The time from starting the target's process until the target had loaded."""


@dataclass(frozen=True)
class ReferenceLoaded:
    """The record that the reference has started, with what it reports about the model."""

    engine: str
    identity: str | None
    info: EngineInfo
    facts: ModelFacts
    manifest: Manifest = field(default_factory=Manifest)


@dataclass(frozen=True)
class WeightsChecked:
    """The comparison of a target's dequantised weights with the model's."""

    target: str
    found: WeightCheck


@dataclass(frozen=True)
class Halt:
    """The record that a target or the reference could not start, or could not go on."""

    target: str | None
    """The label of the target that halted, or None for the reference."""
    message: str
    bad_input: bool = False
    log_tail: str = ""
    may_quote: bool = True
    """Whether the message includes the engine's own words, which may repeat a private request."""


@dataclass(frozen=True)
class Crash:
    """The record that a target died or hung outside any case. It still counts after `--resume`."""

    target: str
    during: During
    message: str
    log_tail: str = ""
    case: str | None = None
    """The id of the case on which the target was warming up, or None outside a warm-up."""
    may_quote: bool = True
    """Whether the message includes the engine's own words, which may repeat a private request."""


@dataclass(frozen=True)
class Time:
    """Some seconds that were spent in one phase of the run. The entries of a phase add up."""

    phase: Literal["target", "reference", "diagnosis"]
    seconds: float

    def __post_init__(self) -> None:
        if not abs(self.seconds) < _LONGEST_SECONDS:
            raise ValueError(f"{self.seconds} is no number of seconds")


@dataclass(frozen=True)
class Planned:
    """The entry that stores a case's definition. It is the first of that case's entries."""

    case: str
    content: Case


@dataclass(frozen=True)
class Answered:
    """A target's answers to the requests of one case, in one attempt."""

    case: str
    target: str
    attempt: int
    answers: tuple[Answer, ...]
    seconds: float
    on_raw_media: tuple[Answer, ...] = ()
    """Under `--reference self`, the engine's answers to the raw media instead of embeddings."""
    date: str | None = None
    """The date that the target's chat template was given.

    Shards that begin around midnight can have different dates.
    """
    asked_on: str | None = None
    """The date in UTC on which the target was asked.

    A server that reads its own clock puts a date near this one into its prompt.
    """
    is_first: bool = False
    """Whether these are the engine's first answers since it started, whose time is not used."""
    on_blank_media: tuple[Answer, ...] = ()
    """Under `--reference self`, the engine's answers to blank media instead of embeddings."""
    counts: dict[str, float] = field(default_factory=dict)
    """How far the engine's own counts, such as `drafted_tokens`, grew during these answers."""
    start: str = ""
    """For sampled answers, an id of the engine's start that gave them.

    Many engines draw the same random numbers after each start, so only the answers of one start
    are independent of each other.
    """


@dataclass(frozen=True)
class Rescored:
    """The reference's scores for a target's answers in one attempt at a case."""

    case: str
    target: str
    attempt: int
    readings: tuple[tuple[Scores, ...], ...]
    """For each request, the scores under each correct way to read that request, called a reading.

    A transparent image, for example, may be flattened in two ways.
    """


@dataclass(frozen=True)
class Failure:
    """The record that the target or the reference crashed, hung or refused in one attempt."""

    case: str
    target: str
    attempt: int
    side: Literal["target", "reference"]
    kind: str
    message: str
    log_tail: str = ""
    answered: Answered | None = None
    """The target's answers to the case's first requests, or None if it failed before any."""
    may_quote: bool = True
    """Whether the message includes the engine's own words, which may repeat a private request."""


@dataclass(frozen=True)
class Trial:
    """The scores for a target's answer from a reference that made a known mistake on purpose."""

    case: str
    target: str
    cause: str
    variant: str
    scores: Scores
    attempt: int | None = None
    request: int | None = None
    """The index of the request whose answer was scored.

    If both this and `attempt` are None, the trial applies to any answer of the case.
    """


@dataclass(frozen=True)
class Probe:
    """The target's answers to changed requests that a diagnosis sent, with their scores.

    One probe serves a whole group of cases that fail alike, which `group` names. `group` is empty
    for a probe without media, since such a probe serves all groups.
    """

    target: str
    group: str
    name: str
    answers: tuple[Answer, ...]
    scores: tuple[Scores, ...]
    length: int | None = None
    """The number of tokens in the prompt of the failing request for which the probe was made."""


@dataclass(frozen=True)
class Modules:
    """The comparison of the target's modules with the reference's, on one failing request.

    One comparison serves a whole group of cases that fail alike. `points` are the compared tensors
    in the model's order, and `suspect` is the index of the point at which the fault enters, if any.
    If a stack of layers could not be compared, `gap` is the number of points before that stack.
    """

    target: str
    group: str
    points: tuple[Point, ...]
    suspect: int | None
    blame: Blame | None = None
    """Why the suspect tensor is off, or None if that has not been looked into."""
    gap: int | None = None
    case: str = ""
    lacks_decoding: bool = False
    """Whether the layers were traced in one pass over prompt and answer, and not while decoding."""


@dataclass(frozen=True)
class Switched:
    """The answer to a failing request from a target that was restarted with some settings off.

    `off` has the names of those settings. It is empty for the control, in which the target is
    restarted with nothing off.
    """

    target: str
    group: str
    case: str
    off: tuple[str, ...]
    max_tokens: int
    ignore_eos: bool
    answer: Answer | None = None
    """The target's answer, or None if it did not start or answer with these settings off."""
    scores: Scores | None = None


@dataclass(frozen=True)
class Diagnosed:
    """The record that a target's diagnosis has ended, with what it had to leave undone."""

    target: str
    shard: str | None
    gaps: tuple[str, ...]
    """Sentences that say why some steps of the diagnosis were not taken."""
    is_out_of_time: bool


@dataclass(frozen=True)
class Scheduled:
    """The record that `stress` has drawn a target's schedule, and is about to serve it."""

    target: str
    shard: str | None
    cases: tuple[str, ...]
    """The ids of the cases that this schedule answers for, whether or not it reaches them."""
    known_failures: tuple[str, ...]
    """The ids of those cases that were left out, since they are known to fail without any load."""
    bursts: int
    requests: int


@dataclass(frozen=True)
class Served:
    """One burst of a schedule, with what became of each of its requests on a target."""

    target: str
    shard: str | None
    number: int
    """The burst's place in the schedule, counted from 0.

    A number comes again where a resumed run has repeated a burst to warm the engine up.
    """
    burst: Burst
    outcomes: tuple[Outcome, ...]
    """An outcome for each arrival, in the order of the arrivals."""
    report: BurstReport
    is_first: bool = False
    """Whether this is the engine's first burst since it started."""
    date: str | None = None
    """The date that the target's chat template was given."""
    asked_on: str | None = None
    """The date in UTC on which the target was asked."""
    log_tail: str = ""
    """The end of the engine's log, if the engine crashed or hung."""
    salt_prefix: str = ""
    """The text that the engine got in front of each salt. Each repetition and run has its own."""

    @property
    def has_tokens(self) -> bool:
        """Whether the engine gave any token in this burst, so that it is warm afterwards."""
        return any(each.answer and each.answer.tokens for each in self.outcomes)

    def __post_init__(self) -> None:
        if [outcome.index for outcome in self.outcomes] != [*range(len(self.burst.arrivals))]:
            raise ValueError("a burst needs one outcome for each arrival")
        if not self.outcomes:
            raise ValueError("a burst needs an arrival")


@dataclass(frozen=True)
class Continuation:
    """The reference's scores for one way in which a target has answered a request under load.

    They serve every answer to the request whose tokens are these tokens, or the first of them.
    """

    case: str
    target: str
    request: int
    answer: Answer
    """The tokens that were scored, with their prompt's ids and their routing, but no logprobs."""
    readings: tuple[Scores, ...]
    """The scores under each correct way to read the request.

    In place of one answer's top ids, their tables have the top ids of all the answers.
    """


@dataclass(frozen=True)
class Shrunk:
    """What came of replaying parts of a failing schedule, to find the smallest that fails."""

    target: str
    shard: str | None = None
    bursts: tuple[Burst, ...] = ()
    """The smallest schedule that was seen to fail. It is empty if the failure did not come back."""
    needs: tuple[str, ...] = ()
    """The ids of the conditions without which that schedule was seen to pass, such as `cancel`."""
    is_confirmed: bool = False
    """Whether that schedule also failed on an engine that had just been started."""
    right_alone: tuple[str, ...] = ()
    """The keys of failing requests that conformed when they were sent alone."""
    wrong_alone: tuple[str, ...] = ()
    """The keys of failing requests that also failed when they were sent alone, twice."""
    replays: int = 0
    is_out_of_time: bool = False
    gap: str = ""
    """A sentence that says why the search could not go on, or empty."""


@dataclass(frozen=True)
class Preview:
    """Small copies of one asset, as data URIs, for the HTML report."""

    key: str
    uris: tuple[str, ...]
    share: str = ""
    """The part of the asset that the preview shows, in words. It is empty for the whole asset."""


def preview_key(asset: Asset, resize_factor: float) -> str:
    return f"{asset.sha256[:24]} {asset.track or asset.num_frames} {resize_factor}"


EvidenceEntry = Probe | Modules | Switched | Diagnosed | Shrunk
RunEntry = (
    Header
    | TargetLoaded
    | ReferenceLoaded
    | WeightsChecked
    | Halt
    | Crash
    | Time
    | Scheduled
    | EvidenceEntry
)
CaseEntry = Planned | Answered | Rescored | Failure | Trial | Continuation
Entry = RunEntry | CaseEntry | Served | Preview

ENTRY_TYPES: dict[str, type[Entry]] = {
    "header": Header,
    "target": TargetLoaded,
    "reference": ReferenceLoaded,
    "weights": WeightsChecked,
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
    "scheduled": Scheduled,
    "served": Served,
    "continuation": Continuation,
    "shrunk": Shrunk,
    "preview": Preview,
}


def depends_on_reference(entry: Entry) -> bool:
    """Return whether the entry depends on the reference, and so is stale once that changes.

    Such entries are the reference's description, scores, failures and halts, and a diagnosis's
    evidence. The target's answers to the cases never count.
    """
    if isinstance(entry, Failure):
        return entry.side == "reference"
    if isinstance(entry, Halt):
        return entry.target is None
    return isinstance(
        entry, ReferenceLoaded | WeightsChecked | Rescored | Continuation | Trial | EvidenceEntry
    )
