"""Makes the titled lines, such as "Target: …", in which every report says what was tested."""

from collections.abc import Iterator

from mm_conformance.checkout.origin import Package
from mm_conformance.reports.parity import parity_facts
from mm_conformance.reports.sampler import sampler_facts
from mm_conformance.reports.serving import serving_facts
from mm_conformance.results.run import Results
from mm_conformance.results.tested import Provenance, Side


def facts_of(results: Results, target: str | None = None) -> Iterator[tuple[str, str]]:
    """Yield the title and the text of each line that says what a run has tested.

    The lines give the commit, the imported packages, the engines, any load that was put on each
    target, what was seen of its sampler, and how closely it follows the reference. `target` is a
    target's label, and limits only those last three kinds of line to the one target.
    """
    tested = results.tested
    if tested.commits:
        yield "Commit", "; ".join(commit.description for commit in tested.commits)
    if tested.packages:
        yield "Imported", "; ".join(map(_origin, tested.packages))
    for model in dict.fromkeys(side.model_name for side in tested.targets):
        for title, side in _sides(tested, model):
            yield f"{model}, {title.lower()}" if model else title, side.description
    yield from serving_facts(results, target)
    yield from sampler_facts(results, target)
    yield from parity_facts(results, target)


def _sides(tested: Provenance, model: str | None) -> Iterator[tuple[str, Side]]:
    targets = [side for side in tested.targets if side.model_name == model]
    yield from ((f"Target {s.name}" if len(targets) > 1 else "Target", s) for s in targets)
    yield from (("Reference", side) for side in tested.references if side.model_name == model)


def _origin(package: Package) -> str:
    origin = f"{package.name} from {package.path}"
    return f"{origin} (the checkout's)" if package.relation == "itself" else origin
