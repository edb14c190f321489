"""Starts a run's worker processes, and holds the rules for when they may work."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mm_conformance.checkout.setup import Prepared
from mm_conformance.reports.progress import Progress
from mm_conformance.run.hub import Hub
from mm_conformance.run.out_folder import log_path
from mm_conformance.settings.config import Config
from mm_conformance.worker.capacity import usable_cores
from mm_conformance.worker.client import Launch, Worker
from mm_conformance.worker.loaded import LoadedWorker

MOST_FAILURES_IN_A_ROW = 3
"""The number of crashes or timeouts in a row at which a target or the reference is given up."""
_CORES_TO_SPARE = 4


@dataclass(frozen=True)
class WorkerStarter:
    """Starts worker processes that log to a run's output folder and show their progress."""

    out: Path
    progress: Progress
    start_worker: Callable[[Launch], Worker]
    secrets: tuple[str, ...] = field(repr=False)
    """The texts, such as API keys, to mask in the workers' logs and error messages."""
    prepared: Prepared | None
    """The environment that the `setup` commands made for targets. None if no `setup` was run."""
    reference_works_alone: bool
    """Whether the reference never computes at the same time as a target."""
    hub: Hub
    engines: Mapping[str, Any] = field(default_factory=dict)
    """The engines that the caller has already loaded, by their targets' labels."""

    def start(
        self, role: str, name: str, python: str | None, env: Mapping[str, str | None] | None = None
    ) -> Worker:
        """Start a worker in the role `engine` or `reference`, with a log file called `name`.

        If `setup` has prepared an environment, an engine gets that environment's interpreter in
        place of `python`, and its variables as well as `env`. Where both set a variable, `env`
        wins. An engine that is already loaded gets no process, and is called in this one.
        """
        variables: Mapping[str, str | None] = env or {}
        if role == "engine" and self.prepared:
            python, variables = self.prepared.python, {**self.prepared.variables, **variables}
        start: Callable[[Launch], Any] = self.start_worker
        if role == "engine" and name in self.engines:
            start = functools.partial(LoadedWorker, self.engines[name])
        return start(  # type: ignore[no-any-return]
            Launch(
                role,
                python,
                log_path(self.out, name),
                {**self.hub.variables, **variables},
                self.secrets,
                self.progress.waiting,
                self.progress.echo,
                self.progress.working,
                works_alone=role == "reference" and self.reference_works_alone,
            )
        )


def may_overlap(config: Config) -> bool:
    """Return whether the reference may compute while the targets are still answering.

    Unless `config.overlap` decides, the reference may do so if it is on the CPU, every target names
    another device, and the machine has at least four cores. Under `stress` it never does, since it
    must first see which answers repeat.
    """
    if config.stress:
        return False
    if config.overlap is not None:
        return config.overlap
    elsewhere = all(target.device not in (None, "cpu") for target in config.targets)
    return elsewhere and config.reference_device == "cpu" and usable_cores() >= _CORES_TO_SPARE


def may_work_during_loads(config: Config) -> bool:
    """Return whether the reference may compute while a diagnosis starts a target again.

    Unless `config.overlap` decides, it may if it is on the CPU. A load is not timed and leaves most
    cores idle, but an engine measures an accelerator's free memory as it loads.
    """
    return config.reference_device == "cpu" if config.overlap is None else config.overlap
