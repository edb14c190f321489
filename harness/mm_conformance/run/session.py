"""What every step of one run shares."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from mm_conformance.checkout.commit import current_commit
from mm_conformance.checkout.origin import Commit
from mm_conformance.checkout.setup import Prepared, read_prepared
from mm_conformance.protocol.commands import Snapshot
from mm_conformance.recording.entries import Time
from mm_conformance.recording.file import Recording
from mm_conformance.reports.progress import Progress
from mm_conformance.run.identity import ModelFiles, model_files
from mm_conformance.run.out_folder import log_path
from mm_conformance.settings.config import Config
from mm_conformance.storage.cache import Cache
from mm_conformance.storage.redaction import find_secrets
from mm_conformance.worker.capacity import usable_cores
from mm_conformance.worker.client import Launch, Worker, WorkerError

MOST_FAILURES_IN_A_ROW = 3
_CORES_TO_SPARE = 4


@dataclass(frozen=True)
class Session:
    config: Config
    out: Path
    progress: Progress
    cache: Cache
    start_worker: Callable[[Launch], Worker] = Worker
    secrets: tuple[str, ...] = field(default=(), repr=False)
    notes: tuple[str, ...] = ()
    """About the command line."""
    commit: Commit | None = None
    prepared: Prepared | None = None
    """What `setup` has left for the targets."""
    _models: dict[str, ModelFiles | None] = field(default_factory=dict)

    def model_files(self, model: str) -> ModelFiles | None:
        """As they were when this run first looked."""
        if model not in self._models:
            self._models[model] = model_files(model, self.cache)
        return self._models[model]

    def lora_files(self, call: Callable[[Snapshot], str]) -> ModelFiles | None:
        """`call` asks a worker, which fetches an adapter that is on the hub."""
        if not (name := self.config.lora):
            return None
        try:
            return self.model_files(name) or self.model_files(call(Snapshot(name, None)))
        except WorkerError as error:
            problem = f"--lora: {name} is no folder, and cannot be fetched. Check its name."
            raise (error if error.kind == "timeout" else WorkerError("usage", problem)) from None

    def worker(
        self, role: str, name: str, python: str | None, env: Mapping[str, str | None] | None = None
    ) -> Worker:
        log, progress = log_path(self.out, name), self.progress
        variables: Mapping[str, str | None] = env or {}
        if role == "engine" and self.prepared:
            python, variables = self.prepared.python, {**self.prepared.variables, **variables}
        return self.start_worker(
            Launch(
                role,
                python,
                log,
                variables,
                self.secrets,
                progress.waiting,
                progress.echo,
                progress.working,
                works_alone=role == "reference" and not may_overlap(self.config),
            )
        )


def may_overlap(config: Config) -> bool:
    """Whether the reference may work while the targets do."""
    if config.overlap is not None:
        return config.overlap
    elsewhere = all(target.device not in (None, "cpu") for target in config.targets)
    return elsewhere and config.reference_device == "cpu" and usable_cores() >= _CORES_TO_SPARE


def open_session(
    config: Config, out: Path, progress: Progress, notes: Sequence[str] = ()
) -> Session:
    holders = [holder for target in config.targets for holder in (target.env, target.options)]
    if set_up := read_prepared():
        holders.append(set_up.variables)
    cache = Cache(config.cache_path, config.cache_megabytes)
    progress.names_targets = len(config.targets) > 1
    progress.is_private = config.is_private
    return Session(
        config,
        out,
        progress,
        cache,
        secrets=find_secrets(*holders, config.reference_options),
        notes=tuple(notes),
        commit=current_commit(),
        prepared=set_up,
    )


@contextmanager
def timed(recording: Recording, phase: Literal["target", "diagnosis"]) -> Iterator[None]:
    started = time.monotonic()
    try:
        yield
    finally:
        recording.append(Time(phase, time.monotonic() - started))
