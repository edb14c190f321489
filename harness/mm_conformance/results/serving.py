"""What a run of `stress` has shown about a target, beyond the results of its cases."""

from dataclasses import dataclass, field

from mm_conformance.protocol.serving import Burst


@dataclass(frozen=True)
class Conditions:
    """The serving conditions that a schedule has really brought about on a target.

    A plain number counts the requests that met the condition.
    """

    batch_sizes: tuple[int, ...] = ()
    """The numbers of requests that were seen to decode at the same time."""
    arrivals_in_decode: int = 0
    cancelled_at_once: int = 0
    cancelled_in_prefill: int = 0
    """The requests that the engine had begun, and that were cancelled before their first token."""
    cancelled_in_decode: int = 0
    lengths: int = 0
    """The number of different prompt lengths modulo 128."""
    repeated_prompts: int = 0
    shared_prefixes: int = 0
    """The requests whose first 64 tokens had come before, in another prompt."""
    repeated_media: int = 0
    alike_media: int = 0
    """The requests whose text had come before, with other media."""
    idle_gaps: int = 0
    without_logprobs: int = 0
    engine_counts: dict[str, float] = field(default_factory=dict)
    """What the engine itself has counted, such as `preemptions`, by name."""


@dataclass(frozen=True)
class Span:
    """One request on the time line. Its times are the seconds that the target had been at work."""

    case: str
    request: int
    """The index of the request within its case."""
    burst: int
    """The number of the request's burst, among those that the target has served."""
    lane: int
    """The request's place in its burst."""
    sent: float
    first_token: float | None
    ended: float
    ending: str
    is_wrong: bool


@dataclass(frozen=True)
class Serving:
    """The account of one target under `stress`."""

    target: str
    requests: int = 0
    wrong: int = 0
    """The number of requests whose answer does not conform."""
    unanswered: int = 0
    """The number of requests that were refused, failed or lost, or that met a crash or a hang."""
    in_waves: bool = False
    """Whether the engine got one batch at a time, and so no late arrival and no cancellation."""
    conditions: Conditions = Conditions()
    timeline: tuple[Span, ...] = ()
    """The requests of the first bursts, and of those around the first that went wrong."""
    condition: str = ""
    """The condition that the failure needs, in words, or empty if none was shown."""
    schedule: tuple[Burst, ...] = ()
    """The smallest schedule that was seen to fail, or empty if there is none."""
    schedule_file: str | None = None
    """The path of the file in which `schedule` is saved."""
    model: str | None = None
    """The model's name in a run of several models, and otherwise None."""
