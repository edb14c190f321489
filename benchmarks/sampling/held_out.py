"""The held-out sampler faults, which a model wrote without reading how `@sampling` works."""

import functools

from benchmarks.sampling.runs import Run, all_of, planted
from benchmarks.vllm_on_cpu import NGRAM

_planted = functools.partial(planted, "choosing")

_IGNORED = r"ignor|\blos[et]|dropped|skipped|not applied|no effect|left out"

FAULTS: tuple[Run, ...] = (
    _planted(
        "penalties-count-the-prompt",
        "presence_penalty and frequency_penalty count the prompt's tokens too",
        all_of(
            "presence|frequency",
            "(count|includ|penali[sz]|appl|cover).{0,60}prompt"
            "|prompt.{0,60}(count|includ|penali[sz])",
        ),
    ),
    _planted(
        "logit-bias-replaces-the-logit",
        "logit_bias replaces a logit, and is not added to it",
        all_of("logit.bias", r"replac|overwrit|assign|\bsets? (the|a|to)\b|in place of|instead of"),
    ),
    _planted(
        "min-p-lost-beside-other-cuts",
        "min_p is ignored in a request that has top_k or top_p",
        all_of(f"min_p.{{0,80}}({_IGNORED})|({_IGNORED}|without).{{0,20}}min_p"),
    ),
    _planted(
        "first-token-is-greedy",
        "the first token of every answer is greedy",
        all_of(
            r"first (\w+ )?(token|step|position)|prefill",
            "greedy|argmax|(best|likeliest|most likely) (token|one)|not (sampled|drawn|random)",
        ),
    ),
    _planted(
        "seed-zero-is-no-seed",
        "the seed 0 is taken for no seed",
        all_of(
            r"\bseed",
            f"{_IGNORED}|no seed|unseeded|differ|other tokens|diverge|not (repeat|reproduc)",
        ),
    ),
    _planted(
        "held-back-text-is-lost",
        "the text of an answer that meets none of its stop strings lacks its last characters",
        all_of(
            r"\btext|characters",
            r"\blacks|missing|\blos[et]|dropped|truncat|cut (short|off)|shorter|held back|flush"
            "|(ends|stops) (too )?(early|short)|(leaves|left) out",
        ),
    ),
    _planted(
        "grammar-after-the-cuts",
        "top_k and top_p cut before the mask of a response_format",
        all_of(
            "grammar|schema|response.format|mask",
            "top_[kp].{0,60}(before|after)|(before|after).{0,60}top_[kp]"
            "|top_[kp].{0,60}(unmasked|whole vocabulary)",
        ),
    ),
    _planted(
        "stop-token-in-a-draft-missed",
        "a stop token or end token inside an accepted draft does not end the answer",
        all_of(
            r"(stop|end).token|\beos\b",
            "ignored|missed|past|beyond|(go(es)?|went|r[ua]ns?) on|continue|not (end|stop)",
        ),
        speculative_config=NGRAM,
    ),
)
