"""Drives an engine under test, which starts when it is first needed and again after a crash."""

import contextlib
import functools
import os
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from mm_conformance.checkout.origin import Commit
from mm_conformance.judge.checks.setup import mismatch
from mm_conformance.media.audio import to_mono
from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.commands import (
    Command,
    EarlySeconds,
    Embed,
    EngineCode,
    FilesRead,
    Generate,
    Generated,
    Load,
    SaveWeights,
    Serve,
    Trace,
)
from mm_conformance.protocol.engine import TOP_K, Answer, EngineInfo, Setup, Switch
from mm_conformance.protocol.modules import TraceScope
from mm_conformance.protocol.precision import parse_precision
from mm_conformance.protocol.query import Media, Query
from mm_conformance.protocol.serving import BurstReport, Outcome
from mm_conformance.recording.differences import difference
from mm_conformance.recording.entries import Crash, During, TargetLoaded
from mm_conformance.recording.file import Recording
from mm_conformance.recording.manifest import (
    Manifest,
    of_engine,
    of_engine_process,
    of_files,
    of_lora,
)
from mm_conformance.reports.progress import Progress
from mm_conformance.run.hub import Call
from mm_conformance.run.identity import (
    RememberedFiles,
    changed_under_way,
    file_hash,
    hashes_of,
    hub_commit,
)
from mm_conformance.run.own_weights import weights_path
from mm_conformance.run.record.origin import with_origin
from mm_conformance.run.workers import WorkerStarter
from mm_conformance.settings.config import Config
from mm_conformance.settings.target import Target
from mm_conformance.worker.client import Worker, WorkerError
from mm_conformance.worker.registry import adapter_of

T = TypeVar("T")


class AnotherEngine(WorkerError):
    """The engine that has just started differs from the engine that gave the recorded answers."""

    def __init__(self, what: str) -> None:
        super().__init__("other", f"it came back as another engine. What differs is {what}")
        self.what = what


class RunningTarget:
    """A target engine in its worker process, which starts on first use and again after a crash.

    Each start must match the recording's manifest, so that all answers come from the same engine.
    `top_k` is the number of top logprobs to report at each step. `off` lists features that a
    diagnosis switches off. With any such feature off, the engine need not match, and its crashes
    are not recorded.
    """

    def __init__(
        self,
        config: Config,
        progress: Progress,
        workers: WorkerStarter,
        model_files: RememberedFiles,
        commit: Commit | None,
        recording: Recording,
        target: Target,
        top_k: int = TOP_K,
        off: Sequence[Switch] = (),
    ) -> None:
        self._config, self._progress, self._workers = config, progress, workers
        self._model_files, self._commit, self._recording = model_files, commit, recording
        self.target, self.top_k, self._off = target, top_k, off
        self._model = target.model or self._config.model
        self._worker: Worker | None = None
        self._loaded: TargetLoaded | None = None
        self.has_answered = False
        """Whether the engine has answered any request since it last started."""
        self.start = ""
        """A random id that is new each time that the engine starts."""

    @property
    def is_loaded(self) -> bool:
        return self._loaded is not None

    @property
    def loaded(self) -> TargetLoaded:
        """The recording's entry that describes the running engine. The engine must have loaded."""
        assert self._loaded is not None
        return self._loaded

    def load(self, seconds: float | None = None) -> EngineInfo:
        """Start and load the engine unless it is running, and return what it says about itself.

        `seconds` replaces the config's load timeout. If the start fails, the process is ended, a
        crash or a hang is recorded, and `WorkerError` is raised. If `seconds` is given, a timeout
        is not recorded, since it only means that a diagnosis ran out of time.
        """
        if self._loaded is None:
            target, self.start = self.target, secrets.token_hex(4)
            if not target.is_loaded:
                self._progress.loading(target.label)
            variables = variables_of(target, self._off)
            started = time.monotonic()
            self._worker = self._workers.start("engine", target.label, target.python, variables)
            try:
                loaded = self._load(self._worker, seconds or self._config.load_timeout)
                early = self._worker.call(EarlySeconds(), self._config.load_timeout)
                self._loaded = replace(loaded, seconds=time.monotonic() - started + early)
            except WorkerError as error:
                self.close(at_once=error.is_fatal)
                # If `seconds` is given, a timeout only means that a diagnosis ran out of time.
                if error.kind == "crash" or (error.is_fatal and seconds is None):
                    self.record_crash("loading", error)
                raise
        return self._loaded.info

    def record_crash(self, during: During, error: WorkerError) -> None:
        """Append a `Crash` to the recording, to say that the engine died or hung outside any case.

        Nothing is recorded if a diagnosis has switched off any of this engine's features.
        """
        if not self._off:
            details = str(error), error.log_tail
            self._recording.append(
                Crash(self.target.label, during, *details, may_quote=error.may_quote)
            )

    def generate(self, queries: Sequence[Query], seconds: float | None = None) -> Generated:
        """Return the engine's answers to one batch, starting the engine first if needed.

        `seconds` replaces the case timeout. Raise `WorkerError` if the engine refuses, crashes or
        hangs. A wrong number of answers counts as a crash. Each answer is given its query's
        `sampling`.
        """
        generated = self._call(Generate(tuple(map(self.as_sent, queries))), seconds)
        if (count := len(generated.answers)) != len(queries):
            self.close(at_once=True)
            raise WorkerError("crash", f"it gave {count} answers to {len(queries)} requests")
        self.has_answered = True
        pairs = zip(generated.answers, queries, strict=True)
        return replace(generated, answers=tuple(as_asked(*pair) for pair in pairs))

    def serve(
        self, command: Serve, on_outcome: Callable[[Outcome], None], seconds: float | None = None
    ) -> BurstReport:
        """Have the engine serve a burst, and call `on_outcome` as each of its requests ends.

        The command's queries must come from `as_sent`. The engine has hung if no request ends for
        the case timeout, which `seconds` replaces. Raise `WorkerError` if it crashes or hangs.
        """
        report = self._call(command, seconds, on_outcome)
        self.has_answered = True
        return report

    def embed(self, item: Media, query: Query, seconds: float | None = None) -> dict[str, Array]:
        """Return the engine's own embeddings for one piece of the query's media."""
        return self._call(Embed(self.as_sent(query.of_only(item))), seconds)

    def trace(
        self, queries: Sequence[Query], folder: str, scope: TraceScope, seconds: float
    ) -> Answer:
        """Return the first answer to a batch, and have the modules' tensors written to `folder`."""
        return self._call(Trace(tuple(map(self.as_sent, queries)), folder, scope), seconds)

    def save_weights(self) -> str | None:
        """Save the engine's dequantised weights beside the recording, and return the file's hash.

        Return None if the engine hands over no weights.
        """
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
        """End the engine's process. With `at_once`, kill it without letting the engine tidy up.

        A crash while the engine shuts down is recorded.
        """
        worker, self._worker, self._loaded = self._worker, None, None
        self.has_answered = False
        if worker:
            if at_once:
                worker.kill()
            if (error := worker.close()) and error.kind == "crash":
                self.record_crash("shutdown", error)

    def as_sent(self, query: Query) -> Query:
        """Return the query with the run's date, and with its media in the form the engine takes."""
        media = tuple(_media_as_sent(item, self.load()) for item in query.media)
        return replace(query, media=media, date=self._recording.header.date)

    def _call(
        self, command: Command[T], seconds: float | None, *on_part: Callable[[Any], None]
    ) -> T:
        self.load()
        assert self._worker is not None
        try:
            limit = self._config.case_timeout if seconds is None else seconds
            return self._worker.call(command, limit, *on_part)
        except WorkerError as error:
            if error.is_fatal:
                self.close(at_once=True)
            raise

    def _load(self, worker: Worker, seconds: float) -> TargetLoaded:
        """Load the engine in `worker`, and return the entry that describes the engine.

        Raise `WorkerError` if the engine is not as configured, if the model has changed during the
        run, or if the engine differs from the recording's although no feature is switched off.
        """
        target, config, prepared = self.target, self._config, self._workers.prepared
        is_own = self._model != config.model
        files = self._model_files.of_model(self._model)
        revision = None if is_own else config.revision

        def call(command: Command[T]) -> T:
            return worker.call(command, seconds)

        identity = files.identity if files else self._hub_commit(call, revision)
        snapshot = functools.partial(self._workers.hub.snapshot, call)
        lora = self._model_files.of_lora(config.lora, snapshot)
        setup = Setup(
            self._model,
            hub_commit(identity) or revision,
            target.device,
            parse_precision(target.dtype, target.declare),
            _options(target, self._off),
            config.trust_remote_code,
            config.layers,
            self.top_k,
            lora=lora.model if lora else None,
        )
        adapter = adapter_of(target)
        info = worker.call(Load(adapter, setup), seconds)
        if problem := mismatch(target, info, config):
            raise WorkerError("usage", problem)
        expected = None if is_own else self._recording.header.model_identity
        changed_file = self._model_files.changed_file
        file = (files and changed_file(files)) or (lora and changed_file(lora))
        if file or expected not in (None, identity):
            raise changed_under_way(file or self._model)
        code = worker.call(EngineCode(adapter), seconds)
        exported = prepared.variables if prepared else {}
        inherited = {**os.environ, **exported}.items()
        variables = {
            n: value for n, value in inherited if n not in target.env and value is not None
        }
        now = of_engine(target.label, identity, info) | of_lora(lora.identity if lora else None)
        now |= of_engine_process(target.label, info, code, variables)
        read = worker.call(FilesRead(with_modules=False), seconds)
        now |= Manifest(target=of_files(target.label, hashes_of(read)))
        # Only what both manifests name is compared: a file that has appeared since the first start
        # was written by the engine itself, as an autotuner's cache is.
        found = difference(self._recording.manifest, now, "target", "share", only_shared=True)
        if found and not self._off:
            raise AnotherEngine(found.what)
        loaded = TargetLoaded(target.label, identity, info, manifest=now)
        copy = prepared.copy if prepared else None
        return with_origin(loaded, self._commit, copy, adapter.module, call)

    def _hub_commit(self, call: Call, revision: str | None) -> str | None:
        """Return the hub commit of the target's model, or None if the hub does not tell.

        The commit in the recording is preferred, so that a push to the hub during the run changes
        nothing.
        """
        recorded = (
            self._recording.header.model_identity if self._model == self._config.model else None
        )
        # A server's name for its model need not be on the hub, so a failure here is no error.
        with contextlib.suppress(WorkerError):
            commit = self._workers.hub.commit(self._model, hub_commit(recorded) or revision, call)
            return recorded or commit
        return recorded


class TargetFactory(Protocol):
    """A function that makes a `RunningTarget` for one run, so that callers need not know how."""

    def __call__(
        self, target: Target, top_k: int = TOP_K, off: Sequence[Switch] = ()
    ) -> RunningTarget: ...


def as_asked(answer: Answer, query: Query) -> Answer:
    """Return the answer and its `others` with the query's `sampling`, and with their number."""
    if not (sampling := query.sampling):
        return replace(answer, sampling=None, others=(), is_partial=False, choices=1)
    first, *others = (
        replace(each, sampling=sampling, others=(), choices=1 + len(answer.others))
        for each in (answer, *answer.others)
    )
    return replace(first, others=tuple(others))


def variables_of(target: Target, off: Sequence[Switch] = ()) -> dict[str, str | None]:
    """Return the variables that a target's process gets, with the features in `off` switched off.

    The value None unsets a variable.
    """
    changed = {s.name: None if s.off is None else str(s.off) for s in off if s.is_variable}
    return {**parse_precision(target.dtype, target.declare).variables, **target.env, **changed}


def _options(target: Target, off: Sequence[Switch]) -> dict[str, Any]:
    """Return the target's engine options, changed so that the features in `off` are off."""
    own = [switch for switch in off if not switch.is_variable]
    gone = {name for switch in own for name in (switch.name, *switch.without)}
    kept = {name: value for name, value in target.options.items() if name not in gone}
    return kept | {switch.name: switch.off for switch in own if switch.off is not None}


def _media_as_sent(item: Media, info: EngineInfo) -> Media:
    """Return the media as the engine takes it.

    The encoded file is kept only if the engine decodes such files itself. Audio becomes mono at the
    engine's sample rate, if the engine names a rate.
    """
    if item.modality not in info.decodes:
        item = replace(item, file=None)
    if item.modality == "audio" and info.audio_rate:
        return to_mono(item, info.audio_rate)
    return item
