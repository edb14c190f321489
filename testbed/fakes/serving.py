"""The toy as an engine that takes arrivals and cancellations, with faults that need them.

Its options are the toy's, and:
  needs   a key of CONDITIONS: the engine misbehaves only for requests that meet it
  then    what it does to such a request: `wrong` (the default), `lose`, `error`, `crash` or `hang`
  seats   the most requests that it decodes at once

`Waves` has the same faults, and only `generate`.
"""

import collections
import dataclasses
import functools
import importlib.util
import time
from pathlib import Path

import numpy as np

from mm_conformance.engines import Update

_spec = importlib.util.spec_from_file_location("toy", Path(__file__).with_name("toy.py"))
toy = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(toy)

CHUNK = 256
"""The prompt tokens of one request that a step prefills."""

CONDITIONS = {
    "nothing": lambda engine, request: True,
    "first": lambda engine, request: request.number == 0,
    "ninth-row": lambda engine, request: request.row >= 8,
    "batch-of-13": lambda engine, request: engine.batch == 13,
    "after-cancel": lambda engine, request: request.follows_a_cancellation,
    "ever-after-cancel": lambda engine, request: engine.has_cancelled,
    "half-prefilled": lambda engine, request: request.key in engine.half_prefilled,
    "late": lambda engine, request: request.is_late,
    "cached": lambda engine, request: request.is_cached,
    "idle": lambda engine, request: request.waited > 1,
    "no-logprobs": lambda engine, request: not request.query.logprobs,
    "multiple-of-64": lambda engine, request: len(request.prompt) % 64 == 0,
    "length-or-apple": lambda engine, request: (
        len(request.prompt) == 64 or "apple" in toy.prompt_of(request.query)
    ),
    "every-500th": lambda engine, request: request.number % 500 == 499,
    "marked": lambda engine, request: (
        Path("marked").exists() and "apple" in toy.prompt_of(request.query)
    ),
    "pictures": lambda engine, request: bool(request.query.media),
}


@dataclasses.dataclass
class Request:
    query: object
    prompt: list
    number: int
    waited: float
    follows_a_cancellation: bool
    is_late: bool
    is_cached: bool = False
    row: int = 0
    prefilled: int = 0
    logits: list = dataclasses.field(default_factory=list)

    @functools.cached_property
    def key(self):
        return self.query.cache_salt, tuple(self.prompt), len(self.query.media)

    @property
    def tokens(self):
        return [int(row.argmax()) for row in self.logits]


class Waves:
    def __init__(self, setup):
        self.plain, self.options, self.top_k = toy.Target(setup), setup.options, setup.top_k
        self.info, self.toy = self.plain.info, self.plain.toy
        self.running, self.count, self.batch = {}, 0, 0
        self.has_cancelled = self.has_just_cancelled = False
        self.cached, self.half_prefilled = set(), set()
        self.last_work = time.monotonic()
        self.known = collections.defaultdict(dict)

    def generate(self, queries):
        for number, query in enumerate(queries):
            self._submit(number, query)
        answers = {}
        while updates := self._step():
            answers |= {each.name: each.answer for each in updates if each.answer}
        return [answers[number] for number in sorted(answers)]

    def _submit(self, name, query):
        toy.misbehave(self.options, toy.prompt_of(query))
        waited = 0 if self.running or not self.count else time.monotonic() - self.last_work
        is_late = any(each.logits for each in self.running.values())
        prompt = self.toy.prompt_ids(query)
        request = Request(query, prompt, self.count, waited, self.has_just_cancelled, is_late)
        request.is_cached = request.key in self.cached and len(prompt) > CHUNK
        self.running[name], self.has_just_cancelled = request, False
        self.count += 1

    def _step(self):
        if not self.running:
            return None
        seated = list(self.running.items())[: self.options.get("seats")]
        self.batch, updates = len(seated), []
        for row, (name, request) in enumerate(seated):
            request.row, request.prefilled = row, request.prefilled + CHUNK
            updates += self._advance(name, request)
        self.last_work = time.monotonic()
        return updates

    def _advance(self, name, request):
        if request.prefilled < len(request.prompt):
            return [Update(name)]
        self.cached.add(request.key)
        needs, then = self.options.get("needs"), self.options.get("then", "wrong")
        is_struck = needs and CONDITIONS[needs](self, request)
        if is_struck and then in ("lose", "error"):
            del self.running[name]
            return [Update(name, error=RuntimeError("no block is free"))] * (then == "error")
        if is_struck and then != "wrong":
            toy.FAULTS[then]()
        logits = self._logits(request)
        request.logits.append(logits + bool(is_struck) * 3 * np.sin(np.arange(len(logits))))
        if len(request.logits) < request.query.max_tokens:
            return [Update(name, len(request.logits))]
        return [Update(name, len(request.logits), self._answer(self.running.pop(name)))]

    def _logits(self, request):
        """Like a real engine, it rounds in another way at each batch size."""
        known, tokens = self.known[request.key[1:]], tuple(request.tokens)
        if request.query.media or tokens not in known:
            known[tokens] = self.toy.logits(request.query, [*request.prompt, *tokens])
        random = np.random.default_rng([self.batch, len(request.prompt), *tokens])
        noise = self.plain.rounding * self.options.get("noise", 1)
        return known[tokens] + noise * random.normal(size=len(toy.WORDS))

    def _answer(self, request):
        query = dataclasses.replace(request.query, max_tokens=len(request.logits), ignore_eos=True)
        answer = self.toy.answer(query, lambda _, step: request.logits[step], self.top_k)
        return answer if query.logprobs else toy.ANSWER_FAULTS["tokens-only"]([answer])[0]


class Serving(Waves):
    submit, step = Waves._submit, Waves._step

    def cancel(self, name):
        request = self.running.pop(name)
        self.has_cancelled = self.has_just_cancelled = True
        if 0 < request.prefilled < len(request.prompt):
            self.half_prefilled.add(request.key)
        return self._answer(request) if request.logits else None
