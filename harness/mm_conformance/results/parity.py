"""The parity figures, which say how closely a target follows the reference."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TargetAndTwin:
    """One measure of closeness to the reference, for the target and for the twin.

    The twin is the reference at the target's precision, so it shows what rounding alone costs.
    """

    target: float | None = None
    """The measure's value for the target, or None if the value is not finite."""
    rounding: float | None = None
    """The value that rounding alone gives, which is the twin's. None if it is not finite."""


@dataclass(frozen=True, kw_only=True)
class Parity:
    """How closely one target follows the reference, over all of the target's scored tokens."""

    model: str | None = None
    """The model's name in a run of several models, and otherwise None."""
    target: str
    steps: int
    """The number of the target's tokens that the reference has scored."""
    top_token_agreement: TargetAndTwin
    """The share of steps at which the target, or the twin, picks the reference's best token."""
    mean_logprob_difference: TargetAndTwin | None = None
    """The mean distance of the chosen token's logprob from the reference's logprob for it.

    It is None if the target gives no logprobs.
    """
    kl_estimate: TargetAndTwin | None = None
    """The mean KL divergence from the reference, estimated from the top tokens of each step.

    It is None if the target gives no logprobs.
    """
