"""A run's parity figures for each target, as data and as a sentence."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from mm_conformance.judge.parity import total
from mm_conformance.results.measures import Sums
from mm_conformance.results.run import Results


@dataclass(frozen=True)
class Beside:
    target: float | None
    rounding: float | None
    """None where it is not finite."""


@dataclass(frozen=True)
class Parity:
    model: str | None
    target: str
    steps: int
    top_token_agreement: Beside
    mean_logprob_difference: Beside | None
    kl_estimate: Beside | None


def parities(results: Results) -> list[Parity]:
    """Over every answer that was scored, whether or not it conforms."""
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
    """Each with its title."""
    for each in (p for p in parities(results) if target in (None, p.target)):
        names = filter(None, (each.model, each.target * (len(results.targets) > 1)))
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


def _mean(sums: tuple[float, float], count: int) -> Beside:
    return Beside(*(float(f"{each / count:.6g}") if math.isfinite(each) else None for each in sums))


def _spelt(value: float | None, style: str) -> str:
    return "not finite" if value is None else format(value, style)
