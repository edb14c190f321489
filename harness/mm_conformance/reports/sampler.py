"""Says in a line what a run could have seen of each target's sampler, and how it speculated."""

from collections.abc import Iterator

from mm_conformance.results.run import Results
from mm_conformance.results.sampling import SamplerAccount


def sampler_facts(results: Results, target: str | None = None) -> Iterator[tuple[str, str]]:
    """Yield titled lines for each target that has an account, or only for the label `target`."""
    for each in (each for each in results.samplers if target in (None, each.target)):
        if each.tokens:
            seen = f"enough to show a temperature {each.visible}% off"
            power = seen if each.visible else "too few to show a wrong temperature"
            yield title_of("Sampler", each, results), f"{each.tokens:,} random tokens, {power}"
        if each.drafted is not None:
            rate = f" ({each.accepted / each.drafted:.0%})" if each.drafted else ""
            text = f"{each.accepted:,} of {each.drafted:,} drafted tokens accepted{rate}"
            yield title_of("Speculation", each, results), text


def title_of(word: str, account: SamplerAccount, results: Results) -> str:
    """Return `word`, followed by the model's and the target's name if the run has several."""
    target = account.target if len(results.targets) > 1 else None
    return " ".join(filter(None, (word, account.model, target)))
