"""Tuning faults in how a sampler reads the parameters of a request."""

import functools

from benchmarks.sampling.runs import Run, all_of, planted

_planted = functools.partial(planted, "parameters")

FAULTS: tuple[Run, ...] = (
    _planted(
        "presence-and-frequency-swapped",
        "presence_penalty and frequency_penalty are swapped",
        all_of(
            "presence|frequency",
            "swap|exchange|each other|(presence.*frequency|frequency.*presence).*(instead|in place)"
            "|(acts?|applied|treated|used) (as|like) (an? |the )?(presence|frequency)"
            "|presence.{0,60}(each|every) (time|occurrence|repe)|frequency.{0,60}(only )?once",
        ),
    ),
    _planted(
        "logit-bias-after-temperature",
        "logit_bias is added after the temperature",
        all_of(
            "logit.bias",
            "(after|before) (the )?(temperature|logit.bias)|not (divided|scaled)"
            "|(multiplied|scaled) by the temperature",
        ),
    ),
    _planted(
        "min-tokens-counts-the-end",
        "min_tokens lets an answer end one token early",
        all_of("min_tokens", r"early|too (soon|short|few)|before|fewer|lower|off by (one|1)\b"),
    ),
    _planted(
        "largest-top-k-of-the-batch",
        "each row with a top_k gets the largest top_k of its batch",
        all_of("top_k", r"(another|other) (request|row)|neighbour|\bbatch|largest"),
    ),
    _planted(
        "noise-multiplied",
        "the probabilities are multiplied by the exponential noise, and not divided by it",
        all_of(
            r"(noise|gumbel).{0,60}(\bsign|multipl|subtract|negat|invert)"
            r"|(\btail|(unlikely|rare) tokens).{0,60}(rarely|seldom|less often|too few)"
            r"|(likely|likeliest|best) tokens?.{0,60}too often"
        ),
    ),
    _planted(
        "stop-string-left-in-text",
        "the text of an answer keeps the stop string that ended it",
        all_of(
            "stop.? string",
            r"\btext",
            r"keeps?\b|kept|includ|contain|still|left in|ends with"
            "|not (cut|removed|left out|stripped|trimmed)",
        ),
    ),
)
