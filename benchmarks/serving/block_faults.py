"""Tuning faults in how an engine keeps its KV blocks and buffers."""

import functools

from benchmarks.serving.targets import planted

_planted = functools.partial(planted, "blocks")

FAULTS = (
    _planted(
        "moved-row-loses-last-block",
        "a request that is moved into a finished one's row loses its last KV block",
    ),
    _planted(
        "evicted-block-stays-listed",
        "in a pool of 72 blocks, a block that was given away is still found by its old hash",
        None,
        num_gpu_blocks_override=72,
    ),
    _planted(
        "workspace-wraps-around",
        "the tokens of a step past the 1,024th get the MLP's results for the first ones",
    ),
    _planted(
        "abort-wipes-shared-blocks",
        "cancelling a request zeroes the prefix that a running one shares with it",
    ),
    _planted(
        "cascade-drops-the-prefix",
        "a decode batch of 8 or more that shares 256 tokens does not attend to them",
        8,
    ),
)
