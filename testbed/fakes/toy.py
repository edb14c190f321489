"""A toy model in NumPy, as a reference and as a target that misbehaves to order.

Workers load this file on its own, so it imports nothing else from the tests. A model is a folder
with a `toy.json`, which may hold `seed`, `modalities`, `context`, `can_end`, `tokenizer_end`,
`strength` (a factor on what media adds) and `reference` (the options below, for the reference).

The target's options:
  fault    a key of FAULTS, MEDIA_FAULTS, LOGIT_FAULTS or ANSWER_FAULTS
  when     only on prompts that hold this text, or `load` or `close`; default: on every case
  once     a file's path: misbehave only while it does not exist, and then create it
  noise    its rounding noise, as a multiple of the twin's; default 1
  delay    seconds for each call
  calls    a file that gets a line for each prompt
  say      text to print when loading; `$NAME` is read from the environment
  weights  true: its head is really quantised, and it hands that over
  moves    a file's path: once that exists, it comes up on another device
  device, dtype, lacks, embeddings, version    what it says about itself
"""

import copy
import ctypes
import json
import os
import signal
import subprocess
import sys
import time
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from mm_conformance.engines import Answer, EngineInfo, Refusal, SetupError, greedy_decode

# By its first name, so that the toy also runs on earlier releases.
from mm_conformance.protocol.reference import KEPT_IDS, ModelFacts, Scored, TooLongError

START, END, MEDIA = 0, 1, 2
SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiou"]
WORDS = ["<s>", "<end>", "<media>", *(f" {a}{b}" for a in SYLLABLES for b in ("", "n"))]
WIDTH, FEATURES = 32, 48
ROUNDING = {"float32": 0.0, "float16": 0.005, "bfloat16": 0.04}


class Toy:
    def __init__(self, folder):
        self.settings = json.loads((Path(folder) / "toy.json").read_text())
        random = np.random.default_rng(self.settings.get("seed", 0))
        self.embedding = random.normal(size=(len(WORDS), WIDTH))
        self.recurrence = random.normal(size=(WIDTH, WIDTH)) * 0.5 / WIDTH**0.5
        self.encoder = random.normal(size=(FEATURES, WIDTH)) * 4 / FEATURES**0.5
        self.head = random.normal(size=(WIDTH, len(WORDS))) * 0.5
        self.head[:, [START, MEDIA]] = 0
        self.bias = np.zeros(len(WORDS))
        self.bias[[START, MEDIA, END]] = -20, -20, 4 if self.settings.get("can_end") else -20

    def prompt_ids(self, query):
        ids = [START]
        for part in (part for message in query.messages for part in message.parts):
            ids += [MEDIA] * 4 if isinstance(part, int) else list(map(token_of, part.split()))
        return ids + list(map(token_of, query.answer_start.split()))

    def encode(self, item):
        if item.embeddings:
            return item.embeddings["embeds"][0]
        return features(item) @ self.encoder * self.settings.get("strength", 1)

    def logits(self, query, tokens, rounding=0.0, who=""):
        """Each `who` rounds in its own way, and always in the same."""
        seen = sum(self.encode(item) / (n + 1) for n, item in enumerate(query.media))
        state = np.zeros(WIDTH)
        for token in tokens:
            state = np.tanh(state @ self.recurrence + self.embedding[token] + seen)
        random = np.random.default_rng(zlib.crc32(repr((who, list(tokens))).encode()))
        return state @ self.head + self.bias + rounding * random.normal(size=len(WORDS))

    def answer(self, query, next_logits, top_k=10):
        ids = self.prompt_ids(query)
        return greedy_decode(query, ids, [END], lambda new: next_logits(ids + new, len(new)), top_k)


def token_of(word):
    if f" {word}" in WORDS:
        return WORDS.index(f" {word}")
    return 3 + zlib.crc32(word.encode(errors="replace")) % (len(WORDS) - 3)


def features(item):
    """The colours of a 4 by 4 grid, or the loudness of 48 stretches of sound."""
    if item.modality == "audio":
        stretches = np.array_split(np.abs(item.data).mean(axis=0), FEATURES)
        return np.array([4 * stretch.mean() for stretch in stretches])
    frames = item.data[None] if item.modality == "image" else item.data
    rows, columns = (np.linspace(0, size - 1, 16).astype(int) for size in frames.shape[1:3])
    samples = frames[:, rows][:, :, columns, :3] / 255 - 0.5
    grid = np.average(samples, axis=0, weights=np.arange(1, len(frames) + 1))
    return grid.reshape(4, 4, 4, 4, 3).mean(axis=(1, 3)).ravel()


def rounding_of(precision):
    return ROUNDING[precision.dtype] + {None: 0, 8: 0.06, 4: 0.8}[precision.weight_bits]


def prompt_of(query):
    parts = (part for message in query.messages for part in message.parts)
    return " ".join(part for part in parts if isinstance(part, str))


def rank_of(logits):
    return np.argsort(np.argsort(-logits))


def hang():
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    print("hanging", flush=True)
    time.sleep(600)


def flood():
    for _ in range(40):
        sys.stdout.buffer.write(b"chatter \xff\x1b[31m\n" * 40_000)
    print("the flood is over", flush=True)


def fork():
    """A child, an orphan in a session of its own, and a copy that returns to the worker's loop."""
    subprocess.Popen(["sleep", "600"])
    subprocess.run(["sh", "-c", "trap '' TERM INT HUP; sleep 600 &"], start_new_session=True)
    if os.fork() == 0 and os.fork() == 0:
        os.setsid()
        time.sleep(600)


def segfault():
    print("last words", flush=True)
    ctypes.string_at(0)


def throw(error):
    raise error


FAULTS = {
    "crash": segfault,
    "out-of-memory": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda: os._exit(0),
    "raise": lambda: throw(RuntimeError(f"a kernel failed {os.environ.get('TOY_TOKEN', '')}")),
    "refuse": lambda: throw(Refusal("it takes no such request")),
    "bad-setup": lambda: throw(SetupError("there is no such card. Plug one in.")),
    "missing-module": lambda: __import__("toy_runtime"),
    "hang": hang,
    "flood": flood,
    "fork": fork,
    "fork-and-crash": lambda: (fork(), segfault()),
    "fork-and-hang": lambda: (fork(), hang()),
    # The worker's second argument is its end of the pipe for replies.
    "garbage": lambda: os.write(int(sys.argv[2]), b"this is no reply at all\n"),
}
MEDIA_FAULTS = {
    "channels-swapped": lambda pixels: pixels[..., 2::-1],
    "half-swapped": lambda pixels: np.uint8(0.7 * pixels[..., 2::-1] + 0.3 * pixels[..., :3]),
    "mirrored": lambda pixels: pixels[..., ::-1, :],
    "blind": lambda pixels: np.full_like(pixels, 128),
}
LOGIT_FAULTS = {
    "drift": lambda logits, step: logits * (1 + 0.05 * step),
    "one-step": lambda logits, step: logits + (step == 5) * np.sin(np.arange(len(logits))),
    "101st": lambda logits, step: np.where(rank_of(logits) == 100, logits.max() + 1, logits),
    "8th": lambda logits, step: np.where(rank_of(logits) == 7, logits.max() + 1, logits),
    "nan": lambda logits, step: logits * (np.nan if step == 2 else 1),
    "nondeterminism": lambda logits, step: logits + np.random.normal(0, 0.002, len(logits)),
}
ANSWER_FAULTS = {
    "no-answers": lambda answers: [],
    "extra-answer": lambda answers: [*answers, answers[0]],
    "not-answers": lambda answers: ["fine"] * len(answers),
    "lie": lambda answers: [replace(a, tokens=tuple(a.top_ids[:, 3].tolist())) for a in answers],
    "huge-token": lambda answers: [replace(a, tokens=(10**30, *a.tokens[1:])) for a in answers],
    "wrong-prompt": lambda answers: [replace(a, prompt_ids=(0, *a.prompt_ids)) for a in answers],
    "empty": lambda answers: [Answer((), "stop", a.prompt_ids) for a in answers],
    "false-stop": lambda answers: [replace(a, stop="stop") for a in answers],
    "nan-time": lambda answers: [replace(a, first_token_seconds=np.nan) for a in answers],
    "negative-time": lambda answers: [replace(a, first_token_seconds=-1.0) for a in answers],
    "no-stop": lambda answers: [replace(a, stop=None) for a in answers],
    "tokens-only": lambda answers: [
        replace(a, top_ids=a.top_ids[:0, :0], top_logprobs=a.top_logprobs[:0, :0]) for a in answers
    ],
}


def misbehave(options, prompt):
    """Commits the fault that is due, if it is one of FAULTS, and returns its name."""
    if "calls" in options:
        with Path(options["calls"]).open("a") as calls:
            print(json.dumps(prompt), file=calls)
    fault, when = options.get("fault"), options.get("when")
    assert fault in (None, *FAULTS, *MEDIA_FAULTS, *LOGIT_FAULTS, *ANSWER_FAULTS), fault
    if prompt == "load" and when != prompt:
        return None
    time.sleep(options.get("delay", 0))
    if when is not None and when not in prompt:
        return None
    if "once" in options:
        if Path(options["once"]).exists():
            return None
        Path(options["once"]).touch()
    FAULTS.get(fault, lambda: None)()
    return fault


class Reference:
    def __init__(self, setup):
        self.toy = Toy(setup.model)
        self.options = self.toy.settings.get("reference", {})
        misbehave(self.options, "load")
        self.info = EngineInfo("cpu", "float32", {"toy": "1"}, layers=setup.layers)
        modalities = self.toy.settings.get("modalities", ["text", "image", "video", "audio"])
        ends = (END,), (self.toy.settings.get("tokenizer_end", END),)
        self.facts = ModelFacts(tuple(modalities), len(WORDS), *ends, (MEDIA,), 16000, 32)

    def vocabulary(self):
        return self.toy.settings.get("words", WORDS)

    def score(self, job, ids):
        misbehave(self.options, prompt_of(job.query))
        prompt = [START] * job.double_start + self.toy.prompt_ids(job.query)
        if len(prompt) + len(job.tokens) > self.toy.settings.get("context", 4096):
            raise TooLongError("the request does not fit the model's context. Shorten it.")
        rounding, toy = rounding_of(job.precision), copy.copy(self.toy)
        if job.weights:
            toy.head = np.load(job.weights)["head"]
        logits = np.array(
            [
                toy.logits(job.query, [*prompt, *job.tokens[:step]], rounding, "twin")
                for step in range(len(job.tokens) + 1)
            ]
        )
        logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
        ids = np.hstack([ids, np.argsort(-logprobs, axis=1)[:, :KEPT_IDS]])
        text = "".join(self.vocabulary()[token] for token in job.tokens)
        scored = Scored(tuple(prompt), ids, np.take_along_axis(logprobs, ids, 1), text)
        if hasattr(scored, "normalisers"):  # Earlier releases have no such field.
            scored = replace(scored, normalisers=(logits - logprobs)[:, 0])
        return scored

    def embed(self, query):
        return {"embeds": self.toy.encode(query.media[0])[None]}

    def generate(self, queries):
        return [self.toy.answer(q, lambda ids, _, q=q: self.toy.logits(q, ids)) for q in queries]


class Target:
    def __init__(self, setup):
        self.toy, self.setup, options = Toy(setup.model), setup, setup.options
        print(os.path.expandvars(options.get("say", "the toy is loading")))
        misbehave(options, "load")
        has_moved = "moves" in options and Path(options["moves"]).exists()
        self.rounding = rounding_of(setup.precision)
        if options.get("weights"):
            self.toy.head += 0.012 * np.random.default_rng(0).normal(size=self.toy.head.shape)
            self.rounding = ROUNDING[setup.dtype]
        self.info = EngineInfo(
            "cpu" if has_moved else options.get("device", "cpu"),
            options.get("dtype", setup.dtype),
            {"toy": str(options.get("version", os.environ.get("TOY_VERSION", "1")))},
            lacks={name: f"the toy lacks {name}" for name in options.get("lacks", [])},
            takes_embeddings=options.get("embeddings", True),
            audio_rate=16000,
            layers=setup.layers,
        )

    def generate(self, queries):
        faults = [misbehave(self.setup.options, prompt_of(query)) for query in queries]
        answers = [self.answer(*pair) for pair in zip(queries, faults, strict=True)]
        return ANSWER_FAULTS.get(faults[0], list)(answers)

    def weights(self):
        if self.setup.options.get("weights"):
            yield from {"head": self.toy.head, "ballast": np.zeros(1 << 18)}.items()

    def close(self):
        if self.setup.options.get("when") == "close":
            misbehave(self.setup.options, "close")

    def answer(self, query, fault):
        if fault in MEDIA_FAULTS:
            media = [
                m if m.modality == "audio" else replace(m, data=MEDIA_FAULTS[fault](m.data))
                for m in query.media
            ]
            query = replace(query, media=tuple(media))
        rounding = self.rounding * self.setup.options.get("noise", 1)
        spoil = LOGIT_FAULTS.get(fault, lambda logits, _: logits)

        def next_logits(ids, step):
            return spoil(self.toy.logits(query, ids, rounding, "target"), step)

        return self.toy.answer(query, next_logits, self.setup.top_k)
