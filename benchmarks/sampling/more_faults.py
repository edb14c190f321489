"""Tuning faults in the state of a sampler, in endings, in grammars and in speculation."""

import functools

from benchmarks.sampling.runs import Run, all_of, planted
from benchmarks.vllm_on_cpu import NGRAM

_planted = functools.partial(planted, "more_sampler")


_PENALTY = "penalt|penali[sz]"
_OF_ANOTHER = r"(another|other|earlier|previous|former|finished) (request|answer)|stale|\brows?\b"
_DRAFT = "draft|speculat"

FAULTS: tuple[Run, ...] = (
    _planted(
        "top-p-beside-top-k",
        "top_p cuts the probabilities from before top_k",
        all_of(
            "top_p",
            "top_k",
            "(before|after) (the )?top_[kp]|same probabilities|normali[sz]|order|joint|independent",
        ),
    ),
    _planted(
        "absolute-min-p",
        "min_p is an absolute probability",
        all_of(
            "min_p",
            "absolute|not (scaled|relative|multiplied)|too (many|much|high|strict)|higher|stricter",
        ),
    ),
    _planted(
        "repetition-penalty-compounds",
        "repetition_penalty is applied for each occurrence",
        all_of(
            "repetition.penalty",
            "occurrence|(each|every) (time|repe)|compound|more than once|twice|too strong|stronger",
        ),
    ),
    _planted(
        "reused-row-keeps-counts",
        "the penalties count the answer of the row's last request",
        all_of(_PENALTY, "count|histor|tokens of|answer of", _OF_ANOTHER),
    ),
    _planted(
        "logit-bias-stays-in-its-row",
        "logit_bias does not move with its request",
        all_of("logit_bias", f"ignored|lost|dropped|not applied|{_OF_ANOTHER}"),
    ),
    _planted(
        "min-tokens-spares-stop-tokens",
        "min_tokens does not forbid stop tokens",
        all_of("min_tokens", r"stop.token|ignored|before|early|\bend(s|ed)\b|forbid|rule[sd] out"),
    ),
    _planted(
        "split-stop-string-missed",
        "a stop string that spans tokens is missed",
        all_of(
            "stop.? string",
            r"ignored|missed|past|beyond|(go(es)?|went|r[ua]ns?) on|continue|not (end|stop)|span",
        ),
    ),
    _planted(
        "only-first-stop-token",
        "only the first of stop_token_ids ends an answer",
        all_of(
            "stop.token",
            "ignored|missed|past|beyond|(go(es)?|went|r[ua]ns?) on|continue|not (end|stop)|only",
        ),
    ),
    _planted(
        "moved-request-loses-seed",
        "a request loses its seed when its row is moved",
        all_of(
            r"\bseed",
            r"ignored|\blos[et]|differ|other tokens|\bpart(s|ed)?\b|diverge|not (repeat|reproduc)",
        ),
    ),
    _planted(
        "n-answers-share-seed",
        "the n answers of a request with a seed are the same",
        all_of(
            r"\bn\b|answers|choices",
            r"identical|\bagree|copies|\bshare|independent|(are|all) the same",
        ),
    ),
    _planted(
        "schema-limits-dropped",
        "the grammar lacks a schema's enums, bounds and lengths",
        all_of(
            "schema|response.format",
            "not valid|invalid|violat|break|not (fit|match|conform|follow|one of)|enum|m(in|ax)imum"
            "|too (long|short|many|few)",
        ),
    ),
    _planted(
        "random-key-never-advances",
        "a request gets the same noise at every step",
        all_of(
            "(same|reuse[sd]?) (random|noise)|(random numbers?|noise) (is|are) (the same|reused)"
            "|not advance|reseed|too many repeat|repeat.{0,40}too often|too often.{0,40}repeat"
        ),
    ),
    _planted(
        "noise-from-bfloat16",
        "the Gumbel noise comes from uniform numbers in bfloat16",
        all_of(
            "(noise|random numbers).{0,60}(precision|bfloat16|bits|coarse)|hidden (min_p|cut)"
            r"|(\btail|(unlikely|rare) tokens).{0,60}(\bcut|rarely|seldom|never|missing|less often)"
        ),
    ),
    _planted(
        "rejected-draft-drawn-again",
        "a rejected draft can be drawn as its own replacement",
        all_of(
            _DRAFT,
            "too (often|many|likely|readily)|more often|again|second chance|favou?r|residual"
            "|not (excluded|removed|left out)",
        ),
        speculative_config=NGRAM,
    ),
    _planted(
        "drafts-escape-penalties",
        "drafts are verified without the penalties",
        all_of(_DRAFT, _PENALTY, "ignore|without|skip|not applied|left out"),
        speculative_config=NGRAM,
    ),
)
