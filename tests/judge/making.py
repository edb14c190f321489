"""Recordings made from tables of logits, so that the judge is tested with no model."""

from dataclasses import dataclass, replace

import numpy as np

from mm_conformance.cases.model import Asset, Case, Request
from mm_conformance.diagnose.findings import assess
from mm_conformance.protocol.engine import Answer, EngineInfo
from mm_conformance.protocol.query import Message
from mm_conformance.protocol.reference import ModelFacts
from mm_conformance.recording import entries
from mm_conformance.recording.file import Recording
from mm_conformance.recording.scores import BEST_COUNT, Scores
from mm_conformance.settings.config import Config
from mm_conformance.settings.policy import Policy
from mm_conformance.settings.target import Target

SIZE, END, PLACEHOLDER = 200, 0, 1
PROMPT = (5, PLACEHOLDER, PLACEHOLDER, 6, 7)
FACTS = ModelFacts(("text", "image"), SIZE, (END,), placeholder_ids=(PLACEHOLDER,))
ROUNDING = 0.05


@dataclass(frozen=True)
class Exchange:
    answer: Answer
    scores: Scores
    max_tokens: int

    def answering(self, **changes):
        return replace(self, answer=replace(self.answer, **changes))

    def scoring(self, **changes):
        return replace(self, scores=replace(self.scores, **changes))


def log_softmax(logits):
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def exchange(
    seed=0, steps=24, noise=ROUNDING, twin=ROUNDING, top_k=10, fault=None, ends=False, blind=False
):
    """`fault` changes the target's logits in place. With `ends`, the end token is due next."""
    random = np.random.default_rng(seed)
    logits = random.normal(0, 3, (steps + 1, SIZE))
    logits[:, END] = -20
    logits[-1, END] = 20 if ends else -20
    own = (logits + random.normal(0, noise, logits.shape))[:steps]
    if fault:
        fault(own)
    order = np.argsort(-own, axis=1, kind="stable")
    top = order[:, : top_k if steps else 0]
    answer = Answer(
        tuple(order[:, 0].tolist()),
        "length",
        PROMPT,
        top,
        np.take_along_axis(log_softmax(own), top, 1),
    )
    ids = np.hstack(
        [
            np.array([*answer.tokens, 0])[:, None],
            np.full((steps + 1, 1), END),
            np.argsort(-logits, axis=1)[:, :BEST_COUNT],
            np.vstack([top, np.zeros((1, top.shape[1]), int)]),
        ]
    )

    def table(deviation):
        noisy = logits + random.normal(0, deviation, logits.shape)
        return np.take_along_axis(log_softmax(noisy), ids, 1)

    scores = Scores(
        PROMPT,
        ids,
        table(0),
        None if twin is None else table(twin),
        blank=table(0 if blind else 2),
        pieces={str(token): f" w{token}" for token in range(SIZE)},
        ranks=tuple(
            int((row > row[token]).sum())
            for row, token in zip(logits, (*answer.tokens, END), strict=True)
        ),
    )
    return Exchange(answer, scores, steps)


def record(path, *exchanges, device="cpu", loaded_on="cpu", **target):
    """One case for each exchange. A list stands for the attempts at one case."""
    attempts = [each if isinstance(each, list) else [each] for each in exchanges]
    ids = tuple(f"case-{number}" for number in range(len(attempts)))
    target = Target("t", device=device, **target)
    config = Config(targets=(target,), repeat=max(map(len, attempts), default=1))
    recording = Recording.create(
        path, entries.Header(entries.FORMAT, "0", config, ids, ids, ids, "")
    )
    recording.append(
        entries.TargetLoaded("t", None, EngineInfo(loaded_on, target.dtype)),
        entries.ReferenceLoaded("r", None, EngineInfo("cpu", "float32"), FACTS),
    )
    for number, (case_id, tries) in enumerate(zip(ids, attempts, strict=True)):
        asset = Asset("a.png", "a.png", f"{number:012}", "image")
        request = Request((Message("user", (0, "?")),), (asset,), max_tokens=tries[0].max_tokens)
        recording.append(entries.Planned(case_id, Case(case_id, None, (request,))))
        for attempt, each in enumerate(tries):
            recording.append(
                entries.Answered(case_id, "t", attempt, (each.answer,), 1.0),
                entries.Rescored(case_id, "t", attempt, ((each.scores,),)),
            )
    return Recording.open(path)


def judged(folder, *exchanges, policy=None, **target):
    return assess(record(folder / "recording.jsonl", *exchanges, **target), policy or Policy())
