"""Tuning faults in the arithmetic of a sampler, and one real fault of vLLM."""

import functools

from benchmarks.sampling.runs import Run, planted
from benchmarks.serving.targets import in_process
from benchmarks.vllm_on_cpu import NGRAM

_planted = functools.partial(planted, "sampler")

FAULTS = (
    _planted("greedy", "every request is greedy", "the choice is greedy"),
    _planted(
        "top-p-before-temperature",
        "top_p cuts before the temperature",
        "top_p is applied before the temperature",
    ),
    _planted("top-p-ignored", "top_p is ignored", "top_p is ignored"),
    _planted("temperature-ignored", "every temperature but 0 is 1", "the temperature is ignored"),
    _planted("temperature-twice", "the temperature is applied twice", "is applied twice"),
    _planted("top-k-less-one", "top_k keeps one token too few", "top_k acts as if it were 1 lower"),
    _planted("crossing-token-dropped", "the token that crosses top_p is dropped", "crosses top_p"),
    _planted(
        "a-fifth-greedy",
        "a fifth of the tokens are greedy",
        "(15|20|25)% of the steps, the choice is greedy",
    ),
    _planted("hidden-top-k-of-20", "a hidden top_k of 20", "hidden top_k of about 20"),
    _planted("hidden-top-k-of-50", "a hidden top_k of 50", "hidden top_k of about 50"),
    _planted(
        "a-tenth-colder",
        "every temperature is a tenth lower",
        r"temperature 1; the tokens fit 0\.(8[7-9]|9[0-3])",
    ),
    _planted(
        "speculation-ignores-temperature",
        "drafts are verified at the temperature 1",
        "has a draft, the temperature is ignored",
        speculative_config=NGRAM,
    ),
    _planted(
        "neighbours-penalties",
        "each row gets the penalties of the row before",
        "the penalties of another request",
    ),
    _planted(
        "one-stream-for-a-batch",
        "all rows share their random numbers",
        "independent random numbers",
    ),
    Run(
        "vllm-ngram-as-released",
        in_process(speculative_config=NGRAM),
        "nothing is planted: drafts are verified with parameters from unwritten memory",
        "drawn from the whole vocabulary|the target crashed",
    ),
)
