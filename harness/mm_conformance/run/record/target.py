"""An engine under test, started when it is first needed and again after a crash."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace

from mm_conformance.config import Target
from mm_conformance.judge.whole import mismatch
from mm_conformance.media.audio import to_mono
from mm_conformance.protocol.commands import (
    EngineCode,
    FilesRead,
    Generate,
    Generated,
    HubCommit,
    Load,
    SaveWeights,
)
from mm_conformance.protocol.engine import TOP_K, EngineInfo, Setup
from mm_conformance.protocol.precision import parse_precision
from mm_conformance.protocol.query import Media, Query
from mm_conformance.recording.entries import Crash, During, TargetLoaded
from mm_conformance.recording.file import Recording
from mm_conformance.recording.manifest import (
    Manifest,
    difference,
    of_engine,
    of_engine_process,
    of_files,
)
from mm_conformance.recording.provenance import manifest_of
from mm_conformance.run.identity import changed_under_way, file_hash, hashes_of, hub_commit
from mm_conformance.run.own_weights import weights_path
from mm_conformance.run.session import Session
from mm_conformance.worker.client import Worker, WorkerError
from mm_conformance.worker.registry import find_adapter


class AnotherEngine(WorkerError):
    """What has started is not what gave the answers so far."""

    def __init__(self, field: str) -> None:
        super().__init__("other", f"it came back as another engine. What differs is {field}")
        self.field = field


class RunningTarget:
    """Every start is held to the first that the recording has."""

    def __init__(
        self, session: Session, recording: Recording, target: Target, top_k: int = TOP_K
    ) -> None:
        self._session, self._config, self.target = session, session.config, target
        self._recording, self._top_k = recording, top_k
        self._model = target.model or self._config.model
        self._worker: Worker | None = None
        self._loaded: TargetLoaded | None = None

    @property
    def is_loaded(self) -> bool:
        return self._loaded is not None

    @property
    def loaded(self) -> TargetLoaded:
        assert self._loaded is not None
        return self._loaded

    def load(self, seconds: float | None = None) -> EngineInfo:
        if self._loaded is None:
            target = self.target
            self._session.progress.loading(target.label)
            self._worker = self._session.worker("engine", target.label, target.python, target.env)
            try:
                self._loaded = self._load(self._worker, seconds or self._config.load_timeout)
            except WorkerError as error:
                self.close(at_once=error.is_fatal)
                # A shorter deadline than the user's is only the end of the diagnosis's budget.
                if error.kind == "crash" or (error.is_fatal and seconds is None):
                    self.record_crash("loading", error)
                raise
        return self._loaded.info

    def record_crash(self, during: During, error: WorkerError, case: str | None = None) -> None:
        self._recording.append(Crash(self.target.label, during, str(error), error.log_tail, case))

    def generate(self, queries: Sequence[Query], seconds: float | None = None) -> Generated:
        info = self.load()
        assert self._worker is not None
        date = self._recording.header.date
        sent = [
            replace(query, media=tuple(_as_sent(item, info) for item in query.media), date=date)
            for query in queries
        ]
        try:
            limit = self._config.case_timeout if seconds is None else seconds
            generated = self._worker.call(Generate(tuple(sent)), limit)
            if len(generated.answers) != len(queries):
                count = len(generated.answers)
                raise WorkerError("crash", f"it gave {count} answers to {len(queries)} requests")
        except WorkerError as error:
            if error.is_fatal:
                self.close(at_once=True)
            raise
        return generated

    def save_weights(self) -> str | None:
        """The hash of its dequantised weights, once they lie beside the recording."""
        assert self._worker is not None
        folder = self._recording.path.parent
        draft = (folder / ".weights.tmp").absolute()
        try:
            if not self._worker.call(SaveWeights(str(draft)), self._config.load_timeout):
                return None
            name = file_hash(draft)
            draft.replace(weights_path(folder, name))
        finally:
            draft.unlink(missing_ok=True)
        return name

    def close(self, *, at_once: bool = False) -> None:
        worker, self._worker, self._loaded = self._worker, None, None
        if worker:
            if at_once:
                worker.kill()
            if (error := worker.close()) and error.kind == "crash":
                self.record_crash("shutting down", error)

    def _load(self, worker: Worker, seconds: float) -> TargetLoaded:
        target, config, cache = self.target, self._config, self._session.cache
        is_own = self._model != config.model
        files, revision = (
            self._session.model_files(self._model),
            None if is_own else config.revision,
        )
        identity = files.identity if files else self._hub_commit(worker, seconds, revision)
        setup = Setup(
            self._model,
            hub_commit(identity) or revision,
            target.device,
            parse_precision(target.dtype, target.declare),
            target.options,
            config.trust_remote_code,
            config.layers,
            self._top_k,
        )
        adapter = find_adapter(target.engine_name, "engine")
        info = worker.call(Load(adapter, setup), seconds)
        if problem := mismatch(target, info, config.layers):
            raise WorkerError("usage", problem)
        expected = None if is_own else self._recording.header.model_identity
        file = files and files.changed_file(cache)
        if file or expected not in (None, identity):
            raise changed_under_way(file or self._model)
        code = worker.call(EngineCode(adapter), seconds)
        variables = {name: value for name, value in os.environ.items() if name not in target.env}
        now = of_engine(target.label, identity, info)
        now |= of_engine_process(target.label, info, code, variables)
        read = worker.call(FilesRead(with_modules=False), seconds)
        now |= Manifest(target=of_files(target.label, hashes_of(read)))
        if found := difference(manifest_of(self._recording), now, "target", "share"):
            raise AnotherEngine(found.field)
        return TargetLoaded(target.label, identity, info, manifest=now)

    def _hub_commit(self, worker: Worker, seconds: float, revision: str | None) -> str | None:
        """The run's own, so that a push to the hub in mid-run changes nothing."""
        if self._model == self._config.model and self._recording.header.model_identity:
            return self._recording.header.model_identity
        # A server's name for its model need not be on the hub, so the engine has the last word.
        with contextlib.suppress(WorkerError):
            return worker.call(HubCommit(self._model, revision), seconds)
        return None


def _as_sent(item: Media, info: EngineInfo) -> Media:
    if item.modality not in info.decodes:
        item = replace(item, file=None)
    if item.modality == "audio" and info.audio_rate:
        return to_mono(item, info.audio_rate)
    return item
