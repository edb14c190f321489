"""What passes between the harness and an engine that `stress` puts under load.

A *schedule* is a list of bursts. A *burst* is a group of requests that overlap in time, and it
begins only when the engine has finished the burst before it. Within a burst, time is counted in
decoding steps and not in seconds, so that a schedule does the same on a fast and on a slow engine.
"""

from dataclasses import dataclass, field
from typing import Literal, Protocol, runtime_checkable

from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.query import Query

AT_ONCE = "at-once"
"""The value of `Arrival.cancel` that cancels a request as soon as it has been submitted."""

Ending = Literal["answered", "cancelled", "refused", "failed", "lost", "crashed", "hung"]
"""How a request of a burst has ended.

`failed` means that the engine reported an error for the request. `lost` means that the engine
finished its work without answering it. `crashed` and `hung` are what the whole engine did.
"""


@dataclass(frozen=True)
class Arrival:
    """One request of a burst: which it is, when it arrives, and whether it is cancelled."""

    case: str
    request: int = 0
    """The index of the request within its case."""
    at: int = 0
    """The number of decoding steps into the burst at which the request arrives."""
    cancel: int | str | None = None
    """The number of tokens after which the request is cancelled, or `at-once`. None never does.

    With 0, the request is cancelled as soon as the engine has begun to work on it.
    """
    logprobs: bool = True
    salt: int | None = None
    """If set, the engine's caches may match the request only with those of the same salt."""

    @property
    def key(self) -> str:
        """A name for the case's request, which is the same wherever that request arrives."""
        return f"{self.request} {self.case}"


@dataclass(frozen=True)
class Burst:
    """A group of requests that overlap in time."""

    arrivals: tuple[Arrival, ...]
    idle: float = 0.0
    """The seconds for which the engine is left without work before the burst."""


@dataclass(frozen=True)
class Outcome:
    """What became of one request of a burst. Its times are in seconds since the burst began."""

    index: int
    """The place of the request among the burst's arrivals."""
    ending: Ending
    answer: Answer | None = None
    """The engine's answer, which for a cancelled request holds the tokens so far, or None."""
    sent: float = 0.0
    first_token: float | None = None
    """The time of the first token. It is None if none came, or if the engine got a wave."""
    ended: float = 0.0
    was_begun: bool = True
    """Whether the engine had shown that it was working on the request when the request ended."""
    message: str = ""
    """The error, if the request was refused or has failed, or if the engine crashed or hung."""


@dataclass(frozen=True)
class BurstReport:
    """What a worker says about a burst as a whole, once its last request has ended."""

    is_wave: bool = False
    """Whether the burst is known to have been one `generate` call, with no arrivals in between."""
    counts: dict[str, float] = field(default_factory=dict)
    """How far each of the engine's `totals()` has grown during the burst."""


@dataclass(frozen=True)
class Update:
    """News from an engine's `step` about one request that was submitted.

    Attributes:
        name: The name under which the request was submitted.
        tokens: The number of tokens that the request has so far. With 0, the update says that the
            engine has begun to work on the request.
        answer: The whole answer, if the request has finished. Otherwise None.
        error: The exception that has ended this request alone, such as a `Refusal`, or None.
    """

    name: str
    tokens: int = 0
    answer: Answer | None = None
    error: Exception | None = None


@runtime_checkable
class ServingEngine(Protocol):
    """The methods that let `stress` send requests while others run, and cancel them.

    They are optional. An engine that lacks any of the three gets each burst as one `generate` call.
    An engine may also have `totals()`, which returns its running counts of `preemptions`,
    `cached_tokens`, `drafted_tokens` and `accepted_tokens` by those names, as far as it knows them.
    """

    def submit(self, name: str, query: Query) -> None:
        """Queue the query under this name, and return without waiting for its answer."""

    def step(self) -> list[Update] | None:
        """Run or await the engine's next step, and return an update for each request it touched.

        Return None if the engine has no unfinished request.
        """

    def cancel(self, name: str) -> Answer | None:
        """Cancel a request, and return its answer so far, or None if it has no tokens yet."""
