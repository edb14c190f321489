"""The toy with a sampler of its own, which is written plainly and can be made wrong to order.

Beside the toy's options, `sampler_fault` names one of `FAULTS`. `sampler_lacks` lists parameters
that it says it cannot take, and `drafts` gives the counts of speculation that it claims for a call.
Under a `response_format`, its grammar allows the ids that are multiples of `allowed_every`. With
`on_white`, it lays transparent pictures on white.
"""

import itertools
import json
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np

from mm_conformance.engines import Answer, SamplerInfo, Sampling
from mm_conformance.media.images import on_white

toy = runpy.run_path(str(Path(__file__).with_name("toy.py")))
WORDS, END = toy["WORDS"], toy["END"]


def _without(*names):
    return lambda s, _: replace(s, **{name: getattr(Sampling(), name) for name in names})


def _heated(change):
    return lambda s, _: replace(s, temperature=change(s.temperature)) if s.temperature else s


# Each of these gives the parameters that are really used, from a request's and its batch's.
PARAMETER_FAULTS = {
    "greedy": _heated(lambda _: 0),
    "temperature-ignored": _heated(lambda _: 1),
    "temperature-twice": _heated(lambda t: t * t),
    "a-little-colder": _heated(lambda t: t * 0.8),
    "top_p-ignored": _without("top_p"),
    "top_k-ignored": _without("top_k"),
    "min_p-ignored": _without("min_p"),
    "min_p-lost-beside-top_p": lambda s, _: replace(s, min_p=s.min_p * (s.top_p == 1)),
    "top_k-less-one": lambda s, _: replace(s, top_k=max(s.top_k - 1, 0)),
    "hidden-top_k": lambda s, _: replace(s, top_k=s.top_k or 20),
    "penalties-ignored": _without("presence_penalty", "frequency_penalty", "repetition_penalty"),
    "first-rows-penalties": lambda s, batch: replace(
        s, presence_penalty=batch[0].presence_penalty, frequency_penalty=batch[0].frequency_penalty
    ),
    "logit_bias-ignored": _without("logit_bias"),
    "logit_bias-only-up": lambda s, _: replace(
        s, logit_bias={token: bias for token, bias in s.logit_bias.items() if bias > 0}
    ),
    "logit_bias-late": lambda s, _: replace(
        s, logit_bias={token: bias * s.temperature for token, bias in s.logit_bias.items()}
    ),
    "min_tokens-ignored": _without("min_tokens"),
    "min_tokens-less-one": lambda s, _: replace(s, min_tokens=max(s.min_tokens - 1, 0)),
    "min_tokens-plus-one": lambda s, _: replace(s, min_tokens=s.min_tokens and s.min_tokens + 1),
    "stop-ignored": _without("stop"),
    "stop_token_ids-ignored": _without("stop_token_ids"),
    "stops-at-a-prefix": lambda s, _: replace(s, stop=tuple(stop[:2] for stop in s.stop)),
    "seed-ignored": _without("seed"),
    "seeded-at-1": lambda s, _: s if s.seed is None else replace(s, temperature=1.0),
    "one-stream": lambda s, _: replace(s, seed=7),
    "n-ignored": _without("n"),
    "format-ignored": _without("response_format"),
}
FAULTS = (
    *PARAMETER_FAULTS,
    *("top_p-first", "crossing-dropped", "partly-greedy", "stray-tokens", "stop-kept"),
    *("schema-ignored", "drafts-at-1"),
)


def probabilities(logits, sampling, prompt, tokens, fault=None):
    """Return the distribution of the next token, by vLLM's conventions."""
    logits = logits.copy()
    for token, bias in sampling.logit_bias.items():
        logits[int(token)] += bias
    seen, penalty = list({*prompt, *tokens}), sampling.repetition_penalty
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    counts = np.bincount(np.array(tokens, int), minlength=len(logits))
    logits -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    if len(tokens) < sampling.min_tokens:
        logits[[END, *sampling.stop_token_ids]] = -np.inf
    if not sampling.temperature:
        return (np.arange(len(logits)) == logits.argmax()).astype(float)
    pairs = list(itertools.pairwise([*prompt, *tokens]))
    is_drafted = fault == "drafts-at-1" and pairs[-1] in pairs[:-1]
    weights = np.exp((logits - logits.max()) / (1 if is_drafted else sampling.temperature))
    weights[weights < sampling.min_p] = 0
    if 0 < sampling.top_k < len(logits):
        weights[weights < np.sort(weights)[-sampling.top_k]] = 0
    if sampling.top_p < 1:
        basis = (weights > 0) * np.exp(logits - logits.max()) if fault == "top_p-first" else weights
        order = np.argsort(-basis)
        shares = basis[order] / basis.sum()
        before = shares.cumsum() - (0 if fault == "crossing-dropped" else shares)
        weights[order[1:][before[1:] >= sampling.top_p]] = 0
    weights /= weights.sum()
    if fault == "partly-greedy":
        weights = (
            0.8 * weights + 0.2 * (weights == weights.max()) / (weights == weights.max()).sum()
        )
    return 0.97 * weights + 0.03 / len(weights) if fault == "stray-tokens" else weights


def _on_white(picture):
    return replace(picture, data=on_white(picture.data))


class Sampler(toy["Target"]):
    def __init__(self, setup):
        super().__init__(setup)
        self.fault = setup.options.get("sampler_fault")
        assert self.fault in (None, *FAULTS), self.fault
        lacks = dict.fromkeys(setup.options.get("sampler_lacks", ()), "the toy has none")
        self.info = replace(self.info, sampler=SamplerInfo(lacks))
        self.random, self.calls = np.random.default_rng(setup.options.get("stream", 0)), 0

    def totals(self):
        return {name: n * self.calls for name, n in self.setup.options.get("drafts", {}).items()}

    def generate(self, queries):
        self.calls += 1
        if self.setup.options.get("on_white"):
            queries = [replace(q, media=tuple(map(_on_white, q.media))) for q in queries]
        batch = [query.sampling for query in queries if query.sampling]
        change = PARAMETER_FAULTS.get(self.fault, lambda sampling, _: sampling)
        return [
            self.sampled(query, change(query.sampling, batch))
            if query.sampling
            else super(Sampler, self).generate([query])[0]
            for query in queries
        ]

    def sampled(self, query, sampling):
        fault = toy["misbehave"](self.setup.options, toy["prompt_of"](query))
        answers = [self.one(query, sampling.of_answer(n), fault) for n in range(sampling.n)]
        if self.fault == "one-stream":
            answers = answers[:1] * sampling.n
        first, *others = toy["ANSWER_FAULTS"].get(fault, list)(answers)
        return replace(first, others=tuple(others))

    def one(self, query, sampling, fault):
        random = self.random if sampling.seed is None else np.random.default_rng(sampling.seed)
        spoil = toy["LOGIT_FAULTS"].get(fault, lambda logits, _: logits)
        words, prompt = self.toy.settings.get("words", WORDS), self.toy.prompt_ids(query)
        script = self.script(sampling, words)
        tokens, rows, text, stop = [], [], "", None
        while not stop:
            logits = self.toy.logits(query, prompt + tokens, self.rounding, "target")
            logits = spoil(logits, len(tokens))
            if script:  # As in vLLM, the grammar's mask comes before the raw logprobs.
                spacing = self.setup.options.get("allowed_every", 5 if tokens else 15)
                allowed = [script[len(tokens)], *range(0, len(logits), spacing)]
                logits = np.where(np.isin(range(len(logits)), allowed), logits, -np.inf)
            rows.append(logits - np.log(np.exp(logits).sum()))
            if script:
                token = script[len(tokens)]
            else:
                chances = probabilities(np.nan_to_num(logits), sampling, prompt, tokens, self.fault)
                token = int(random.choice(len(chances), p=chances))
            tokens.append(token)
            if (token == END and not query.ignore_eos) or token in sampling.stop_token_ids:
                stop = "stop"
                break
            before, text = len(text), text + words[token]
            for each in sampling.stop if len(tokens) > sampling.min_tokens else ():
                if not stop and (at := text.find(each, max(0, before - len(each) + 1))) >= 0:
                    text, stop = text[: at + len(each) * (self.fault == "stop-kept")], "stop"
            stop = stop or ("length" if len(tokens) == query.max_tokens else None)
        ids = np.argsort(-np.array(rows), axis=1)[:, : self.setup.top_k]
        logprobs = np.take_along_axis(np.array(rows), ids, 1)
        return Answer(tuple(tokens), stop, tuple(prompt), ids, logprobs, text=text)

    def script(self, sampling, words):
        """Return the tokens that a grammar would force: a word that is JSON, and the end token."""
        if not sampling.response_format:
            return None
        wanted = [] if self.fault == "schema-ignored" else sampling.json_schema.get("required", [])
        return [words.index(json.dumps(dict.fromkeys(wanted, 1))), END]
