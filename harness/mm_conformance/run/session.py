"""The settings and services of one run, from which `commands` gives each step what it needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mm_conformance.checkout.commit import current_commit
from mm_conformance.checkout.origin import Commit
from mm_conformance.checkout.setup import Prepared, read_prepared
from mm_conformance.reports.progress import Progress
from mm_conformance.run.hub import Hub
from mm_conformance.run.identity import RememberedFiles
from mm_conformance.run.loaded_engines import LoadedEngines
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.run.score.reference_worker import ReferenceWorker
from mm_conformance.run.workers import WorkerStarter, may_overlap
from mm_conformance.settings.config import Config
from mm_conformance.storage.cache import Cache
from mm_conformance.storage.redaction import find_secrets
from mm_conformance.worker.client import Launch, Worker


@dataclass(frozen=True)
class Session:
    """The settings and services of one run of one model. `open_session` makes a session."""

    config: Config
    out: Path
    """The folder to which the run writes its recording, logs and reports."""
    progress: Progress
    cache: Cache
    model_files: RememberedFiles
    hub: Hub
    start_worker: Callable[[Launch], Worker] = Worker
    """The function that starts a worker. Callers may replace it, for example to reuse workers."""
    secrets: tuple[str, ...] = field(default=(), repr=False)
    """The texts, such as API keys, that are masked in logs, messages and the recording."""
    notes: tuple[str, ...] = ()
    """Remarks about the command line, which the reports show to the user."""
    commit: Commit | None = None
    """The Git commit of the code under test. None if no commit was found."""
    prepared: Prepared | None = None
    """The environment that the `setup` commands made for targets. None if no `setup` was run."""
    engines: Mapping[str, Any] = field(default_factory=dict)
    """The engines that the caller has already loaded, by their targets' labels."""

    @property
    def workers(self) -> WorkerStarter:
        """The object with which the run's steps start worker processes."""
        return WorkerStarter(
            self.out,
            self.progress,
            self.start_worker,
            self.secrets,
            self.prepared,
            reference_works_alone=not may_overlap(self.config),
            hub=self.hub,
            engines=self.engines,
        )

    def open_reference(self, revision: str | None = None) -> CachedReference:
        """Return the run's reference, whose worker starts when it is first needed.

        `revision` is the model's revision on the hub. None means the config's revision.
        """
        worker = ReferenceWorker(
            self.config, self.progress, self.workers, self.model_files, revision
        )
        return CachedReference(worker, self.config, self.cache)


def open_session(
    config: Config,
    out: Path,
    progress: Progress,
    notes: Sequence[str] = (),
    *,
    start_worker: Callable[[Launch], Worker] = Worker,
    engines: LoadedEngines | None = None,
) -> Session:
    """Return the session for a run of `config` that writes to `out`.

    This also tells `progress` whether to name targets and whether requests are private. `notes` are
    remarks about the command line, for the reports.
    """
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
        RememberedFiles(cache),
        Hub(config, progress),
        start_worker,
        secrets=find_secrets(*holders, config.reference_options),
        notes=tuple(notes),
        commit=current_commit(),
        prepared=set_up,
        engines={label: e for (model, label), e in (engines or {}).items() if model == config.name},
    )
