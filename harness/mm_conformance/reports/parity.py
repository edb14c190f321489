"""Works out the parity figures, which say how closely each target follows the reference."""

import math
from collections import defaultdict
from collections.abc import Iterator

from mm_conformance.judge.parity import total
from mm_conformance.results.measures import Sums
from mm_conformance.results.parity import Parity, TargetAndTwin
from mm_conformance.results.run import Results


def parities(results: Results) -> list[Parity]:
    """Return figures on how closely each target's tokens and logprobs follow the reference's.

    There is an entry for each model and target with scored tokens. Answers count whether or not
    they conform.
    """
    if results.stored_parity:
        return list(results.stored_parity)
    groups: defaultdict[tuple[str | None, str], list[Sums]] = defaultdict(list)
    for case in results.cases:
        groups[case.model, case.target] += case.sums
    totals = {key: total(parts) for key, parts in groups.items()}
    return [
        Parity(
            model=model,
            target=target,
            steps=sums.steps,
            top_token_agreement=_mean(sums.agreeing, sums.steps),
            mean_logprob_difference=_mean(sums.difference, sums.measured_steps)
            if sums.measured_steps
            else None,
            kl_estimate=_mean(sums.kl, sums.measured_steps) if sums.measured_steps else None,
        )
        for (model, target), sums in totals.items()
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
