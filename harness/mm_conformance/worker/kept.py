"""Workers that last from run to run, since starting one can take longer than its cases."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from mm_conformance.protocol.commands import Load
from mm_conformance.worker.client import Launch, Worker, WorkerError


class _Kept:
    """Loads only what it has not loaded, and then in a new process, which frees the device.

    With `in_place`, it keeps its process, and a target loads every time.
    """

    def __init__(self, launch: Launch, in_place: bool) -> None:
        self.launch, self._worker, self._in_place = launch, Worker(launch), in_place
        self.change: Callable[[Any], Any] = lambda command: command
        self._loaded: tuple[Load, Any] | None = None
        self.is_alive = True

    def call(self, command: Any, *more: Any) -> Any:
        if isinstance(command, Load) and self._loaded:
            is_fresh = self._in_place and self.launch.role == "engine"
            if self._loaded[0] == command and not is_fresh:
                return self._loaded[1]
            self._loaded = None
            if not self._in_place:
                self.end()
                self._worker = Worker(self.launch)
        try:
            reply = self._worker.call(self.change(command), *more)
        except WorkerError as error:
            self.is_alive = not error.is_fatal
            raise
        if isinstance(command, Load):
            self._loaded = command, reply
        return reply

    def close(self) -> None:
        """Nothing, so that the next run finds it."""

    kill = close

    def end(self) -> None:
        self._worker.close()


class KeptWorkers:
    """One for each of `roles`. `start` stands in for `Worker`."""

    loads_in_place = False

    def __init__(self, logs: Path, roles: Collection[str] = ("engine", "reference")) -> None:
        self._logs, self._roles = logs.absolute(), roles
        self._kept: dict[str, _Kept] = {}
        self._changes: dict[str, Callable[[Any], Any]] = {}

    def start(self, launch: Launch) -> Any:
        role, kept = launch.role, self._kept.get(launch.role)
        if role not in self._roles:
            return Worker(launch)
        if not kept or not kept.is_alive:
            if kept:
                kept.end()
            kept = self._kept[role] = _Kept(
                replace(launch, log=self._logs / f"{role}.log"), self.loads_in_place
            )
        kept.change = self._changes.get(role, lambda command: command)
        return kept

    @contextlib.contextmanager
    def changing(self, role: str, change: Callable[[Any], Any]) -> Iterator[None]:
        """The commands to a worker that is asked for meanwhile."""
        self._changes[role] = change
        try:
            yield
        finally:
            del self._changes[role]

    def close(self) -> None:
        for kept in self._kept.values():
            kept.end()
