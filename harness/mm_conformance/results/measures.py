"""The numbers that a case's result holds about its answers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    """An error as a multiple of its noise floor, and the largest multiple that is allowed."""

    ratio: float
    limit: float

    @property
    def spelt(self) -> tuple[str, str]:
        """The ratio and the limit as text, with up to three decimals to tell the two apart."""
        digits = next((n for n in (1, 2) if round(self.ratio, n) != round(self.limit, n)), 3)
        return f"{self.ratio:.{digits}f}", f"{self.limit:.{digits}f}"

    def __str__(self) -> str:
        return "{} times the noise floor (limit {})".format(*self.spelt)


@dataclass(frozen=True)
class Noise:
    """One request's logprob error, and the noise floor that it is judged against."""

    error: float
    floor: float
    steps: int
    """The number of tokens in the answer."""
    source: str
    """The request's modality and a digest of its media or text, such as `image:1a2b3c4d`.

    Requests with the same source share their rounding, so their errors are not independent.
    """
    prompt: str = ""
    """A digest of the request's text.

    In the test for a common bias, requests with equal `source` and `prompt` count once.
    """
    tolerance: float = 1.0
    """The factor by which the request's case scales its limits. It is 1 if the case sets none."""
    is_resampled: bool = False
    """Whether the target scales or resamples the media in a way of its own."""

    @property
    def ratio(self) -> float:
        return self.error / self.floor


@dataclass(frozen=True)
class Timing:
    """How long the target took for one attempt at a case."""

    seconds: float = 0.0
    first_token_seconds: float | None = None
    """The longest wait of any request for its first token, or None if the engine does not tell."""
    tokens_per_second: float | None = None


@dataclass(frozen=True)
class Sums:
    """Totals over the steps of some answers, from which the parity figures are worked out.

    The parity figures are top-token agreement, mean logprob difference and KL divergence. Each pair
    has the target's total and then the twin's.
    """

    steps: int = 0
    agreeing: tuple[float, float] = (0, 0)
    """The number of steps at which the target, and the twin, choose the reference's best token."""
    measured_steps: int = 0
    """The number of steps for which the target gave logprobs."""
    difference: tuple[float, float] = (0, 0)
    """The summed distance of the chosen token's logprob from the reference's: target, twin."""
    kl: tuple[float, float] = (0, 0)
    """The summed KL divergence from the reference, estimated from the top tokens: target, twin."""


@dataclass(frozen=True)
class Candidate:
    """A token that the target or the reference considered at a step, as text, with its logprob."""

    token: str
    logprob: float


@dataclass(frozen=True)
class Divergence:
    """The first step at which an answer is wrong, with the target's and the reference's top tokens.

    `error` and `floor` are the step's logprob error and noise floor, or None if the target gave too
    few logprobs there.
    """

    request: int
    step: int
    text_before: str
    target: tuple[Candidate, ...]
    reference: tuple[Candidate, ...]
    error: float | None
    floor: float | None
