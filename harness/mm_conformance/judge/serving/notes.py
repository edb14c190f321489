"""Writes the notes that say which serving conditions a run of `stress` has not met, and why."""

from collections.abc import Iterable, Iterator

from mm_conformance.judge.serving.conditions import BLOCK
from mm_conformance.results.serving import Serving
from mm_conformance.settings.config import Config


def serving_notes(serving: Serving, config: Config) -> Iterator[str]:
    """Yield a note on what the schedule has left untested on one target."""
    label, met = serving.target, serving.conditions
    if not serving.requests:
        return
    if serving.in_waves:
        yield (
            f"{label} has no `submit`, `step` and `cancel`, so it got its requests in waves, one "
            "batch at a time. No request arrived in mid-decode, and none was cancelled."
        )
    # A replay is not meant to meet every condition, and `record` has no scores to count them by.
    if config.schedule or not met.lengths:
        return
    if unmet := list(_unmet(serving, config.concurrency)):
        yield f"On {label}, these conditions were not met, and so not tested: {'; '.join(unmet)}."
    if met.lengths == BLOCK and met.cancelled_in_decode and not met.cancelled_in_prefill:
        yield (
            f"{label} finished each prefill before it could be cancelled. A smaller prefill chunk "
            "tests that, as with vLLM's max_num_batched_tokens=256."
        )
    counts = met.engine_counts
    if "accepted_tokens" in counts and not counts["accepted_tokens"]:
        yield f"{label} accepted no drafted token, so this run proves little about speculation."


def _unmet(serving: Serving, concurrency: int) -> Iterator[str]:
    met = serving.conditions
    if missing := sorted(set(range(1, concurrency + 1)) - set(met.batch_sizes)):
        yield f"batches of {ranges(missing)}"
    if met.lengths < BLOCK:
        yield f"{BLOCK - met.lengths} of the {BLOCK} prompt lengths modulo {BLOCK}"
    counts = {
        "repeated prompts": met.repeated_prompts,
        "shared prefixes": met.shared_prefixes,
        "idle gaps": met.idle_gaps,
        "answers without logprobs": met.without_logprobs,
    }
    if not serving.in_waves:
        counts["arrivals in mid-decode"] = met.arrivals_in_decode
        counts["cancellations in prefill"] = met.cancelled_in_prefill
        counts["cancellations in decode"] = met.cancelled_in_decode
    if "preemptions" in met.engine_counts:
        counts["preemption, which takes a small KV pool"] = int(met.engine_counts["preemptions"])
    yield from (name for name, count in counts.items() if not count)


def ranges(numbers: Iterable[int]) -> str:
    """Spell out sorted numbers with runs of three or more joined, as in "1 to 8, 12, 13"."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(
        f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs
    )
