"""Works out the parity figures, which say how closely each target follows the reference."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from mm_conformance.judge.parity import total
from mm_conformance.results.measures import Sums
from mm_conformance.results.run import Results


@dataclass(frozen=True)
class TargetAndTwin:
    """One measure of closeness to the reference, for the target and for the twin.

    The twin is the reference at the target's precision, so it shows what rounding alone costs.
    """

    target: float | None
    """The measure's value for the target, or None if the value is not finite."""
    rounding: float | None
    """The value that rounding alone gives, which is the twin's. None if it is not finite."""


@dataclass(frozen=True)
class Parity:
    """How closely one target follows the reference, over all of the target's scored tokens."""

    model: str | None
    """The model's name in a run of several models, and otherwise None."""
    target: str
    steps: int
    """The number of the target's tokens that the reference has scored."""
    top_token_agreement: TargetAndTwin
    """The share of steps at which the target, or the twin, picks the reference's best token."""
    mean_logprob_difference: TargetAndTwin | None
    """The mean distance of the chosen token's logprob from the reference's logprob for it.

    It is None if the target gives no logprobs.
    """
    kl_estimate: TargetAndTwin | None
    """The mean KL divergence from the reference, estimated from the top tokens of each step.

    It is None if the target gives no logprobs.
    """


def parities(results: Results) -> list[Parity]:
    """Return figures on how closely each target's tokens and logprobs follow the reference's.

    There is an entry for each model and target with scored tokens. Answers count whether or not
    they conform.
    """
    groups: defaultdict[tuple[str | None, str], list[Sums]] = defaultdict(list)
    for case in results.cases:
        groups[case.model, case.target] += case.sums
    totals = {key: total(parts) for key, parts in groups.items()}
    return [
        Parity(
            *key,
            sums.steps,
            _mean(sums.agreeing, sums.steps),
            _mean(sums.difference, sums.measured_steps) if sums.measured_steps else None,
            _mean(sums.kl, sums.measured_steps) if sums.measured_steps else None,
        )
        for key, sums in totals.items()
        if sums.steps
    ]


def parity_facts(results: Results, target: str | None = None) -> Iterator[tuple[str, str]]:
    """Yield for each target a title, and a line of figures on how closely it follows the reference.

    The figures are the top-token agreement and, if the target gives logprobs, the mean logprob
    difference and KL divergence. If the label `target` is given, leave out all other targets.
    """
    for each in (p for p in parities(results) if target in (None, p.target)):
        names = filter(None, (each.model, each.target if len(results.targets) > 1 else None))
        figures = (
            ("top-token agreement", each.top_token_agreement, ".1%"),
            ("mean logprob difference", each.mean_logprob_difference, ".2g"),
            ("KL, estimated from the top tokens,", each.kl_estimate, ".2g"),
        )
        texts = (
            f"{name} {_spelt(f.target, style)} (rounding alone {_spelt(f.rounding, style)})"
            for name, f, style in figures
            if f
        )
        yield (
            " ".join(("Parity", *names)),
            f"{'; '.join(texts)}; over all {each.steps:,} scored tokens",
        )


def _mean(sums: tuple[float, float], count: int) -> TargetAndTwin:
    """Divide `sums`, the target's and the twin's total, by `count`, to six significant digits."""
    return TargetAndTwin(
        *(float(f"{each / count:.6g}") if math.isfinite(each) else None for each in sums)
    )


def _spelt(value: float | None, style: str) -> str:
    return "not finite" if value is None else format(value, style)
