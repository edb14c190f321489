"""The contract test for engine adapters. It needs no reference."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mm_conformance.judge import structure
from mm_conformance.protocol.commands import Adapter, Close, Generate, Generated, Load
from mm_conformance.protocol.device_names import same_device
from mm_conformance.protocol.engine import UNKNOWN, Answer, EngineInfo, Setup
from mm_conformance.protocol.precision import parse_precision
from mm_conformance.protocol.query import Media, Message, Query
from mm_conformance.storage.redaction import find_secrets
from mm_conformance.worker.client import Launch, Worker, WorkerError
from mm_conformance.worker.registry import find_adapter

_SECONDS = 1800
_MODALITIES = ("text", "image", "video", "audio")
# Two logprobs count as the same within this distance. In 16 bits, a prefix cache or a neighbour in
# a batch changes a logprob by far less.
_SAME_LOGPROB = 0.5


def check_engine(
    engine: str,
    model: str | Path,
    *,
    modalities: Sequence[str] = ("text", "image"),
    dtype: str = "float32",
    device: str | None = None,
    declare: Sequence[str] = (),
    options: Mapping[str, Any] | None = None,
    env: Mapping[str, str] | None = None,
    python: str | None = None,
) -> EngineInfo:
    """Load an engine's adapter in a worker, and test that it keeps to the engine protocol.

    Return what the engine reports about itself, or raise an `AssertionError` that lists each
    breach. `modalities` are the kinds of input that the model takes on this engine. `options`,
    `env` and `python` stand for `--engine-option`, `--engine-env` and `--engine-python` of
    `mm-conformance run`, and the other arguments for the flags of the same name. No answer is
    compared with a reference.
    """
    if not modalities or not set(modalities) <= set(_MODALITIES):
        raise ValueError(f"modalities: give some of {', '.join(_MODALITIES)}")
    setup = Setup(str(model), None, device, parse_precision(dtype, declare), dict(options or {}))
    adapter, secrets = find_adapter(engine, "engine"), find_secrets(env or {}, setup.options)
    with tempfile.TemporaryDirectory() as folder:
        launch = Launch("engine", python, Path(folder) / "engine.log", env or {}, secrets)
        with contextlib.closing(Worker(launch)) as worker:
            hosted, breaches = _Hosted(worker, adapter), list[str]()
            try:
                breaches.extend(_bad_setup_breaches(hosted, setup))
                info = hosted.load(setup)
                breaches.extend(_info_breaches(info, setup))
                breaches.extend(_answer_breaches(hosted, info, modalities))
                hosted.close()
            except WorkerError as error:
                breaches.append(f"it failed: {error}\n{error.log_tail}".strip())
    if breaches:
        listed = "".join(f"\n- {breach}" for breach in dict.fromkeys(breaches))
        raise AssertionError(f"{engine} breaks the engine contract:{listed}")
    return info


@dataclass(frozen=True)
class _Hosted:
    worker: Worker
    adapter: Adapter

    def load(self, setup: Setup) -> EngineInfo:
        return self.worker.call(Load(self.adapter, setup), _SECONDS)

    def generate(self, *queries: Query) -> Generated:
        generated = self.worker.call(Generate(queries), _SECONDS)
        if (count := len(generated.answers)) != len(queries):
            raise WorkerError("crash", f"it gave {count} answers to {len(queries)} requests")
        return generated

    def close(self) -> None:
        self.worker.call(Close(), _SECONDS)


def _bad_setup_breaches(hosted: _Hosted, setup: Setup) -> Iterator[str]:
    with _allowing("usage"):
        hosted.load(replace(setup, options={**setup.options, "no_such_option": 1}))
        yield "it accepts an unknown option. Raise SetupError, as read_options does"
        hosted.close()
    with _allowing("usage"):
        if "abacus" in hosted.load(replace(setup, device="abacus")).device:
            yield "info.device repeats the device that was asked for. Read it from the engine"
        hosted.close()


def _info_breaches(info: EngineInfo, setup: Setup) -> Iterator[str]:
    if info.dtype not in (setup.dtype, UNKNOWN):
        yield f"info.dtype is {info.dtype!r}, where {setup.dtype!r} was asked for"
    if setup.device and info.device != UNKNOWN and not same_device(setup.device, info.device):
        yield f"info.device is {info.device!r}, where {setup.device!r} was asked for"


def _answer_breaches(hosted: _Hosted, info: EngineInfo, modalities: Sequence[str]) -> Iterator[str]:
    for modality in [name for name in _MODALITIES[1:] if name not in (*modalities, *info.lacks)]:
        with _allowing("refusal"):
            hosted.generate(_query(modality, 0, info))
            yield f"it answers a request with {modality}, which is not in `modalities`. Refuse it"
    for modality in modalities:
        first, second = _query(modality, 0, info), _query(modality, 1, info)
        calls = [[first], [second], [replace(second, max_tokens=1), first]]
        results = [hosted.generate(*queries) for queries in calls]
        for queries, result in zip(calls, results, strict=True):
            for query, answer in zip(queries, result.answers, strict=True):
                yield from _shape_breaches(query, answer, result.seconds)
        (one,), (other,), (other_again, one_again) = (result.answers for result in results)
        if one.top_k and np.array_equal(one.top_logprobs, other.top_logprobs):
            yield f"its logprobs do not depend on the request's {modality}"
        if not (_begin_alike(one, one_again) and _begin_alike(other, other_again)):
            yield f"in a batch with {modality}, its answers are out of order or affect each other"


def _shape_breaches(query: Query, answer: Answer, seconds: float) -> Iterator[str]:
    for flaw in structure.answer_flaws(answer, query.max_tokens, query.ignore_eos, None):
        yield flaw.text
    if answer.first_token_seconds is not None and not 0 <= answer.first_token_seconds <= seconds:
        yield "first_token_seconds lies outside the call to generate"


def _begin_alike(one: Answer, other: Answer) -> bool:
    if one.prompt_ids != other.prompt_ids or not (one.top_k and other.top_k):
        return one.prompt_ids == other.prompt_ids
    logprobs = dict(zip(other.top_ids[0], other.top_logprobs[0], strict=True))
    return bool(
        abs(logprobs.get(one.top_ids[0, 0], np.inf) - one.top_logprobs[0, 0]) < _SAME_LOGPROB
    )


def _query(modality: str, seed: int, info: EngineInfo) -> Query:
    """Build a small query with made-up media of this modality, or with text alone.

    Seeds 0 and 1 give requests that differ only in their media, or for `text` only in their text.
    `info` gives the sample rate for audio.
    """
    if modality == "text":
        text = ("Name a colour.", "How many legs does a spider have, and how many a fly?")[seed]
        return Query((Message("user", (text,)),), max_tokens=4, ignore_eos=True)
    random = np.random.default_rng(seed)
    frames = random.integers(0, 256, (4, 4, 4, 3), np.uint8).repeat(28, 1).repeat(28, 2)
    rate = info.audio_rate or 16000
    tone = np.sin(np.arange(rate, dtype=np.float32) * (seed + 1) / 8)[None] / 2
    item = {
        "image": Media("image", frames[0]),
        "video": Media("video", frames, 2.0, (0, 1, 2, 3), 4),
        "audio": Media("audio", tone, rate),
    }[modality]
    return Query((Message("user", (0, "Describe this.")),), (item,), max_tokens=4)


@contextlib.contextmanager
def _allowing(kind: str) -> Iterator[None]:
    try:
        yield
    except WorkerError as error:
        if error.kind != kind:
            raise
