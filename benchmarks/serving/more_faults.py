"""Tuning faults that need a certain combination of serving conditions."""

from typing import Any

from benchmarks.serving.targets import Run, as_a_server, in_process


def _planted(name: str, what: str, needs: int = 3, **fields: Any) -> Run:
    target = in_process(plant=f"more_serving.{name.replace('-', '_')}")
    return Run(name, target, what, needs=needs, **fields)


FAULTS: tuple[Run, ...] = (
    _planted(
        "padding-overwrites-last-row",
        "in a padded decode batch of over 16, the padding overwrites the last row's new KV",
        17,
    ),
    _planted("hash-covers-half-a-block", "the prefix cache compares 64 of a block's 128 tokens"),
    _planted(
        "one-token-prefill-is-a-decode",
        "a prompt that is cached but for its last token loses that token",
    ),
    _planted(
        "idle-release-keeps-hashes",
        "KV memory is released after a second of idling, and the prefix cache is not reset",
    ),
    _planted(
        "cached-images-come-last",
        "in one step, requests with cached images and with new images get each other's",
        model="llava",
        layers=None,
    ),
    _planted(
        "abort-drops-the-next-request",
        "cancelling a decoding request loses the one behind it in the queue",
        settings={"case_timeout": 60},
    ),
    Run(
        "shared-look-ahead",
        as_a_server(behind="more_gateways:SharedLookAhead"),
        "a gateway mixes up the tokens of overlapping streams that have no logprobs",
        needs=3,
    ),
)
