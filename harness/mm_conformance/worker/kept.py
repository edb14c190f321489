"""Keeps workers alive from run to run, since starting a worker can take longer than its cases."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from mm_conformance.protocol.commands import Load, LookUp
from mm_conformance.storage.redaction import redact
from mm_conformance.worker.client import Launch, Worker


class _KeptWorker:
    """A substitute for `Worker` whose process survives `close` and `kill`, for use by a later run.

    A `Load` command equal to the last one gets the earlier reply, and loads nothing. A different
    `Load` starts a new process, which frees the device's memory. With `in_place`, the process is
    kept instead, and an engine, unlike a reference, is loaded again by every `Load`.
    """

    def __init__(self, launch: Launch, in_place: bool) -> None:
        self.launch, self._worker, self._in_place = launch, Worker(launch), in_place
        self._latest = launch
        self.change: Callable[[Any], Any] = lambda command: command
        self._loaded: tuple[Load, Any] | None = None
        self._unanswered: tuple[LookUp, float] | None = None
        self.folder, self._calls = Path.cwd(), 0

    def suits(self, launch: Launch) -> bool:
        """Return whether the process is alive, with a new one's interpreter and folder."""
        is_same = (launch.python, Path.cwd()) == (self.launch.python, self.folder)
        return is_same and self._worker.is_running

    def hand_over(self, launch: Launch) -> None:
        self._latest, self._unanswered = launch, None
        self._worker.hand_over(launch)

    def call(self, command: Any, *more: Any) -> Any:
        if isinstance(command, Load) and self._loaded:
            is_fresh = self._in_place and self.launch.role == "engine"
            if self._loaded[0] == command and not is_fresh:
                return self._loaded[1]
            self._loaded = None
            if not self._in_place:
                self.end()
                self._worker = Worker(self.launch)
                self._worker.hand_over(self._latest)
                if self._unanswered:  # The new process must also learn that the hub is away.
                    self._worker.call(*self._unanswered)
        self._calls += 1
        try:
            reply = self._worker.call(self.change(command), *more)
        finally:
            self._calls -= 1
        if isinstance(command, Load):
            self._loaded = command, reply
        elif isinstance(command, LookUp) and reply.unreachable:
            self._unanswered = command, more[0]
        return reply

    def close(self) -> None:
        """Move the log so far to the latest run's own, and leave the process alive for the next."""
        with contextlib.suppress(OSError):
            text = self.launch.log.read_text("utf-8", "replace")
            self.launch.log.unlink()
            self._latest.log.parent.mkdir(parents=True, exist_ok=True)
            with self._latest.log.open("a", encoding="utf-8") as log:
                log.write(redact(text, self._latest.secrets))

    def kill(self) -> None:
        """End the process only if another thread waits for it, as when a run is interrupted."""
        if self._calls:
            self._worker.kill()

    def end(self) -> None:
        """Close the worker's process for good."""
        self._worker.close()


class KeptWorkers:
    """A pool that keeps one worker alive across runs for each of `roles`.

    A run calls `start` where it would create a `Worker`. The workers write their logs to the
    folder `logs`, from where each run gets its part when it closes the worker.
    """

    loads_in_place = False
    """Whether a kept worker loads the next model in the same process, and not in a new process."""

    def __init__(self, logs: Path, roles: Collection[str] = ("engine", "reference")) -> None:
        self._logs, self._roles = logs.absolute(), roles
        self._kept: dict[str, _KeptWorker] = {}
        self._changes: dict[str, Callable[[Any], Any]] = {}

    def start(self, launch: Launch) -> Any:
        """Return the kept worker for the launch's role, starting a worker if none is alive.

        A worker that is reused keeps the variables of its first launch. A role that the pool does
        not keep gets an ordinary `Worker`.
        """
        role, kept = launch.role, self._kept.get(launch.role)
        if role not in self._roles:
            return Worker(launch)
        if not kept or not kept.suits(launch):
            if kept:
                kept.end()
            kept = self._kept[role] = _KeptWorker(
                replace(launch, log=self._logs / f"{role}.log"), self.loads_in_place
            )
        kept.hand_over(launch)
        kept.change = self._changes.get(role, lambda command: command)
        return kept

    @contextlib.contextmanager
    def changing(self, role: str, change: Callable[[Any], Any]) -> Iterator[None]:
        """Pass each command through `change` before it is sent to the kept worker for `role`.

        This applies to a worker that `start` hands out within the `with` block, until its next
        `start`.
        """
        self._changes[role] = change
        try:
            yield
        finally:
            del self._changes[role]

    def close(self) -> None:
        for kept in self._kept.values():
            kept.end()
