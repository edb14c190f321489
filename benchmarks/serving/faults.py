"""Tuning faults that each need one plain serving condition."""

import functools

from benchmarks.serving.targets import Run, as_a_server, planted

_planted = functools.partial(planted, "serving", block_size=32)

FAULTS = (
    _planted("rows-past-the-eighth", "rows past the eighth miss 32 of 576 columns in the head", 9),
    _planted("aborted-prefill-is-cached", "blocks that an aborted prefill never wrote are cached"),
    _planted("cold-start", "one layer is wrong in the first step after loading"),
    _planted(
        "late-arrival-shifts-positions", "decoding rows lose their positions beside a prefill"
    ),
    _planted("fast-path-sees-half-the-vocabulary", "without logprobs, odd ids cannot be chosen"),
    _planted("one-block-in-500-requests", "one request in 500 loses a KV block of one layer", None),
    Run(
        "stale-buffer",
        as_a_server("--block-size", "32", behind="gateways:StaleBuffer"),
        "a gateway gives a dropped request's messages to the next",
        needs=3,
    ),
)
