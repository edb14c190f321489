"""An engine under test, started when it is first needed and again after a crash."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mm_conformance.config import Target
from mm_conformance.engines.protocol import TOP_K, Answer, EngineInfo, Setup
from mm_conformance.engines.registry import find_adapter
from mm_conformance.engines.worker.client import Worker, WorkerError
from mm_conformance.judge.whole import mismatch
from mm_conformance.media.audio import to_mono
from mm_conformance.precision import parse_precision
from mm_conformance.query import Media, Query
from mm_conformance.run.identity import file_hash, folder_identity, hub_commit
from mm_conformance.run.session import Session


@dataclass(frozen=True)
class Generated:
    answers: tuple[Answer, ...]
    seconds: float


class RunningTarget:
    def __init__(
        self, session: Session, target: Target, model_identity: str | None, top_k: int = TOP_K
    ) -> None:
        self._session, self._config, self.target = session, session.config, target
        self._top_k = top_k
        self._model = target.model or self._config.model
        self.identity = model_identity if self._model == self._config.model else None
        self._worker: Worker | None = None
        self._info: EngineInfo | None = None

    @property
    def is_loaded(self) -> bool:
        return self._info is not None

    def load(self, seconds: float | None = None) -> EngineInfo:
        if self._info is None:
            target = self.target
            self._session.progress.loading(target.label)
            self._worker = self._session.worker("engine", target.label, target.python, target.env)
            try:
                self._info = self._load(self._worker, seconds or self._config.load_timeout)
            except WorkerError:
                self.close()
                raise
        return self._info

    def generate(self, queries: Sequence[Query], seconds: float | None = None) -> Generated:
        info = self.load()
        assert self._worker is not None
        sent = [replace(q, media=tuple(_as_sent(item, info) for item in q.media)) for q in queries]
        try:
            limit = self._config.case_timeout if seconds is None else seconds
            generated = self._worker.call("generate", Generated, limit, queries=sent)
            if len(generated.answers) != len(queries):
                count = len(generated.answers)
                raise WorkerError("crash", f"it gave {count} answers to {len(queries)} requests")
        except WorkerError as error:
            if error.is_fatal:
                self.close()
            raise
        return generated

    def save_weights(self) -> str | None:
        """The hash of its dequantised weights, once they are in the cache folder."""
        assert self._worker is not None
        draft = weights_path(self._session, f"{os.getpid()}").with_suffix(".tmp")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            if not self._worker.call(
                "save_weights", int, self._config.load_timeout, path=str(draft)
            ):
                return None
            name = file_hash(draft)
            draft.replace(weights_path(self._session, name))
        finally:
            draft.unlink(missing_ok=True)
        return name

    def close(self, *, at_once: bool = False) -> None:
        worker, self._worker, self._info = self._worker, None, None
        if worker:
            if at_once:
                worker.kill()
            worker.close()

    def _load(self, worker: Worker, seconds: float) -> EngineInfo:
        target, config = self.target, self._config
        revision = config.revision if self._model == config.model else None
        self.identity = self.identity or folder_identity(self._model, self._session.cache)
        if self.identity is None:
            # A server's name for its model need not be on the hub, so the engine has the last word.
            with contextlib.suppress(WorkerError):
                self.identity = worker.call(
                    "commit", str, seconds, model=self._model, revision=revision
                )
        setup = Setup(
            self._model,
            hub_commit(self.identity) or revision,
            target.device,
            parse_precision(target.dtype, target.declare),
            target.options,
            config.trust_remote_code,
            config.layers,
            self._top_k,
        )
        adapter = find_adapter(target.engine_name, "engine")
        info = worker.call("load", EngineInfo, seconds, adapter=adapter, setup=setup)
        if problem := mismatch(target, info, config.layers):
            raise WorkerError("usage", problem)
        return info


def weights_path(session: Session, name: str) -> Path:
    return (session.cache.folder / "weights" / f"{Path(name).name}.npz").absolute()


def _as_sent(item: Media, info: EngineInfo) -> Media:
    if item.modality not in info.decodes:
        item = replace(item, file=None)
    if item.modality == "audio" and info.audio_rate:
        return to_mono(item, info.audio_rate)
    return item
