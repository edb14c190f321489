"""The choices that turn a recording into a verdict."""

from dataclasses import dataclass, field
from typing import Literal

Check = Literal["noise", "tokens", "text", "top-k"]

WEAKNESSES = {
    "tokens-only": "the target gave fewer than 5 logprobs a step, so a small error in the "
    "model could not be seen",
    "no-prompt-ids": "the target gave no prompt ids, so its prompt could not be compared",
    "floor-at-bound": "the twin is too far from the reference to give a useful noise floor",
    "coarse-floor": "4-bit rounding hides small faults: that of activations, or of declared "
    "weights that the target did not hand over for a tighter check",
    "all-spikes": "half or more of a short answer is off, which a flipped router or a fault can "
    "do. A longer answer, or the target's routing, would tell them apart",
    "unknown-device": "the target does not tell its device, so --device could not be checked",
    "no-media": "no passing case depends on its media",
}


@dataclass(frozen=True)
class KnownFailure:
    """Excuses the cases that match `case`. Every further field that is given narrows it."""

    case: str
    reason: str
    engine: str | None = None
    device: str | None = None
    status: Literal["fail", "error"] = "fail"
    """`error` excuses the target's crash, hang or refusal, and not a wrong answer."""
    stage: str | None = None
    cause: str | None = None
    model: str | None = None
    dtype: str | None = None

    @property
    def diagnosis(self) -> str:
        """What the diagnosis must show for it to apply, in words. Empty if nothing."""
        named = (("stage", self.stage), ("cause", self.cause))
        return " and ".join(f"{kind} {name}" for kind, name in named if name)


@dataclass(frozen=True)
class Policy:
    check: Check = "noise"
    top_k: int = 5
    """The k of the `top-k` check."""
    tolerance: float = 1.0
    """Multiplies every limit of the `noise` check."""
    accept: tuple[str, ...] = ()
    max_latency: float | None = None
    """Seconds that a case may take on the target."""
    max_first_token: float | None = None
    min_tokens_per_second: float | None = None
    known_failures: tuple[KnownFailure, ...] = ()
    file: str | None = field(default=None, compare=False)
    """The file that `--known-failures` named."""
