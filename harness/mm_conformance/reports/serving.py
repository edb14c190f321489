"""Says in one line which serving conditions a run of `stress` has really met on each target."""

from collections.abc import Iterator

from mm_conformance.judge.serving.conditions import BLOCK
from mm_conformance.judge.serving.notes import ranges
from mm_conformance.results.run import Results
from mm_conformance.results.serving import Serving

_ENGINE_COUNTS = {
    "preemptions": "preemptions",
    "cached_tokens": "prompt tokens from its cache",
    "drafted_tokens": "drafted tokens",
    "accepted_tokens": "accepted tokens",
}


def serving_facts(results: Results, target: str | None = None) -> Iterator[tuple[str, str]]:
    """Yield a title and a line for each target under load, or only for the label `target`."""
    for each in results.serving:
        if each.requests and target in (None, each.target):
            yield title_of(each, results), "; ".join(_phrases(each))


def title_of(serving: Serving, results: Results) -> str:
    """Return "Load", followed by the model's and the target's name if the run has several."""
    target = serving.target if len(results.targets) > 1 else None
    return " ".join(filter(None, ("Load", serving.model, target)))


def _phrases(serving: Serving) -> Iterator[str]:
    met = serving.conditions
    yield f"{serving.requests:,} requests{', in waves' if serving.in_waves else ''}"
    if met.batch_sizes:
        yield f"batches of {ranges(met.batch_sizes)}"
    if met.lengths:
        yield f"{met.lengths} prompt lengths modulo {BLOCK}"
    counts = {
        "arrivals in mid-decode": met.arrivals_in_decode,
        "cancelled at once": met.cancelled_at_once,
        "cancelled in prefill": met.cancelled_in_prefill,
        "cancelled in decode": met.cancelled_in_decode,
        "repeated prompts": met.repeated_prompts,
        "shared prefixes": met.shared_prefixes,
        "with shared media": met.repeated_media,
        "with the same text on other media": met.alike_media,
        "idle gaps": met.idle_gaps,
        "without logprobs": met.without_logprobs,
    }
    yield from (f"{count:,} {name}" for name, count in counts.items() if count)
    told = met.engine_counts
    if own := [f"{told[name]:,.0f} {w}" for name, w in _ENGINE_COUNTS.items() if name in told]:
        yield f"the engine counts {', '.join(own)}"
