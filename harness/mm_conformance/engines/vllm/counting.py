"""Reads vLLM's running counts of what its scheduler has done."""

import contextlib
from typing import Any

_METRICS = {
    "vllm:iteration_tokens_total": "steps",
    "vllm:num_preemptions": "preemptions",
    "vllm:prefix_cache_hits": "cached_tokens",
    "vllm:spec_decode_num_draft_tokens": "drafted_tokens",
    "vllm:spec_decode_num_accepted_tokens": "accepted_tokens",
}


def totals_of(llm: Any) -> dict[str, float]:
    """Return vLLM's totals so far, such as `preemptions`, and `steps` that produced a token.

    A total that this vLLM does not keep is left out, and so are all if statistics are off.
    """
    totals: dict[str, float] = {}
    # `get_metrics` fails an assertion if statistics are off, or on the engine from before 0.11.
    with contextlib.suppress(AssertionError):
        for metric in llm.get_metrics():
            if name := _METRICS.get(metric.name):
                amount = metric.count if name == "steps" else metric.value
                totals[name] = totals.get(name, 0.0) + float(amount)
    return totals
