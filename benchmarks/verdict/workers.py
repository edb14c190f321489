"""Keeps worker processes from run to run, since importing torch takes longer than most cases."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from mm_conformance.protocol.commands import Load
from mm_conformance.worker.client import Launch, Worker, WorkerError


class _KeptWorker:
    """A target is loaded afresh for each use, and a reference only for another model."""

    def __init__(self, launch: Launch, logs: Path) -> None:
        self.worker = Worker(replace(launch, log=logs / f"{launch.role}.log"))
        self.is_alive, self._keeps_model = True, launch.role == "reference"
        self._loaded: tuple[Any, Any] = None, None

    def call(self, command: Any, *more: Any) -> Any:
        if isinstance(command, Load) and self._keeps_model and self._loaded[0] == command:
            return self._loaded[1]
        if isinstance(command, Load):
            self._loaded = None, None
        try:
            reply = self.worker.call(command, *more)
        except WorkerError as error:
            self.is_alive = not error.is_fatal
            raise
        if isinstance(command, Load):
            self._loaded = command, reply
        return reply

    def close(self) -> None:
        """Nothing, so that the next run finds it."""

    kill = close


class Workers:
    def __init__(self, logs: Path) -> None:
        self._logs = logs.absolute()
        self._kept: dict[str, _KeptWorker] = {}

    def start(self, launch: Launch) -> Any:
        if launch.python or launch.env:
            return Worker(launch)
        if launch.role not in self._kept or not self._kept[launch.role].is_alive:
            self._kept[launch.role] = _KeptWorker(launch, self._logs)
        return self._kept[launch.role]

    def close(self) -> None:
        for kept in self._kept.values():
            kept.worker.close()
