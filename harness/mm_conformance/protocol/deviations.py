"""What the reference reports of a target's weights and layers, where few bits hide a fault in the
logprobs."""

from dataclasses import dataclass
from typing import Literal

Stage = Literal["encoder", "language-model", "decode", "batch"]


@dataclass(frozen=True)
class Deviation:
    """How far one tensor of the target is from the reference's, and how far rounding can put it."""

    module: str
    tensor: Literal["input", "output", "weight", "logprobs"]
    kind: Literal["error", "scale"]
    value: float
    """For `error`, the size of the difference as a share of the tensor's, or for logprobs in nats.

    For `scale`, the factor by which the reference's tensor comes nearest to the target's, less 1.
    Rounding hardly changes that factor, however coarse it is.
    """
    limit: float
    """The largest size of `value` that rounding explains."""
    stage: Stage | None = "language-model"
    """The stage that a fault here belongs to, or None if it may lie anywhere before the tensor."""

    @property
    def share(self) -> float:
        """The share of its limit that the deviation takes. One over 1 fails at a tolerance of 1."""
        return abs(self.value) / self.limit


def first_and_worst(deviations: list[Deviation]) -> tuple[Deviation, ...]:
    """Return the first deviation that is over its limit, if any, and the worst.

    One in a single request's prefill comes first, then one in a batch, and last one in decoding.
    """
    ordered = sorted(deviations, key=lambda each: (each.stage == "decode", each.stage == "batch"))
    over = [each for each in ordered if each.share > 1][:1]
    return tuple(dict.fromkeys(over + sorted(deviations, key=lambda each: -each.share)[:1]))


@dataclass(frozen=True)
class LayerCheck:
    """The comparison of a target's layers with the reference's, on one request."""

    deviations: tuple[Deviation, ...] = ()
    """The first deviation that is over its limit, if any, and the worst."""
    gap: str = ""
    """Why some or all layers could not be compared, or empty if all were."""


@dataclass(frozen=True)
class WeightCheck:
    """The comparison of the dequantised weights that a target has handed over with the model's."""

    deviations: tuple[Deviation, ...] = ()
    """The first deviation that is over its limit, if any, and the worst."""
    words: tuple[Literal["embedding", "lm-head"], ...] = ()
    """The words of `--declare` that the weights show to be true."""
    is_sharp: bool = True
    """Whether the limits are tight enough to show scales that are an eighth off."""
