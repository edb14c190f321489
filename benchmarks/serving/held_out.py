"""The held-out serving faults, which a model wrote without reading how `stress` works."""

import functools

from benchmarks.serving.targets import Run, as_a_server, planted
from benchmarks.vllm_on_cpu import NGRAM

_planted = functools.partial(planted, "traffic")

FAULTS: tuple[Run, ...] = (
    _planted(
        "causal-mask-starts-top-left",
        "the rest of a partly cached or chunked prompt attends only to the prompt's start",
    ),
    _planted(
        "prefix-read-before-written",
        "of requests that bring a new prefix in the same step, all but the first read it empty",
    ),
    _planted(
        "first-row-chooses-the-bucket",
        "a decode batch attends only up to its first row's length, rounded up to 256 tokens",
    ),
    _planted(
        "answer-is-cached-unwritten",
        "the next turn of a conversation gets empty blocks for the last answer",
        block_size=32,
    ),
    _planted(
        "preempted-answer-starts-again",
        "in a pool of 96 blocks of 32, a preempted request sends its answer again from the start",
        None,
        block_size=32,
        num_gpu_blocks_override=96,
        max_model_len=1024,
    ),
    _planted(
        "logprobs-of-the-first-rows",
        "behind a request without logprobs, a request gets another row's logprobs",
    ),
    _planted(
        "bonus-token-of-another-row",
        "behind a request without a draft, an accepted draft is followed by another row's token",
        speculative_config=NGRAM,
    ),
    Run(
        "late-joiner",
        as_a_server(behind="coalescing:LateJoiner"),
        "a gateway joins a request to an equal one under way, without the tokens so far",
        needs=3,
    ),
)
