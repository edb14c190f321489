"""Carries out a worker's commands in this process, on an engine that the caller has loaded."""

import contextlib
import io
import secrets
import time
import traceback
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any, TypeVar, cast

from mm_conformance.protocol import commands, wire
from mm_conformance.protocol.codec import MalformedError, from_data
from mm_conformance.protocol.commands import Command
from mm_conformance.protocol.engine import EngineInfo, Setup
from mm_conformance.protocol.query import Query
from mm_conformance.storage.redaction import redact
from mm_conformance.worker import hub
from mm_conformance.worker.client import Launch, WorkerError
from mm_conformance.worker.host import Host, describe_error, described
from mm_conformance.worker.logs import log_size, log_tail

T = TypeVar("T")


class LoadedWorker:
    """A substitute for `Worker` that calls `engine` on the caller's own thread.

    The engine is never built, closed or interrupted. So a call that takes too long counts as a
    timeout only once it has returned. Commands and replies are copied as if they crossed a pipe, so
    that neither side can change what the other holds.

    Where a run would restart a worker, it makes a new `LoadedWorker` for the same engine. That asks
    the engine to empty its caches, through `begin_run`. An engine without that method gets a new
    cache salt on every query instead.
    """

    def __init__(self, engine: Any, launch: Launch) -> None:
        self._engine, self._launch, self._host = engine, launch, Host(engine)
        self._salt = None if hasattr(engine, "begin_run") else secrets.token_hex(8)
        self._log_start = log_size(launch.log)

    def call(
        self, command: Command[T], seconds: float, on_part: Callable[[Any], None] = lambda _: None
    ) -> T:
        """Carry out a command and return the reply, or raise `WorkerError`, as `Worker` does."""
        value = self._guarded(lambda: self._obey(_copied(type(command), command)), command, seconds)
        if isinstance(value, Generator):
            with contextlib.closing(value) as parts:
                while True:
                    is_last, value = self._guarded(lambda: _next_of(parts), command, seconds)
                    if is_last:
                        break
                    on_part(self._checked(command.part_type, value))
        return cast(T, self._checked(command.reply_type(), value))

    def close(self) -> None:
        """Do nothing, since the engine belongs to the caller."""

    kill = close

    def _obey(self, command: Command[Any]) -> Any:
        match command:
            case commands.Load(_, setup):
                return self._begin(setup)
            case commands.LookUp():
                return hub.look_up(command, goes_offline=False)
            case commands.EngineCode() | commands.FilesRead():
                return {}  # These tell whether answers may be reused, and an object's never are.
            case commands.Generate() | commands.Serve() | commands.Trace():
                command = replace(command, queries=self._salted(command.queries))
            case commands.Embed(query):
                command = replace(command, query=self._salted(query))
        return self._host.obey(command)

    def _begin(self, setup: Setup) -> EngineInfo:
        getattr(self._engine, "begin_run", lambda _: None)(setup)
        return replace(described(self._engine.info), outlives_worker=True)

    def _salted(self, queries: Any) -> Any:
        """Return a query, or a tuple or dict of them, with this worker's salt if it has none."""
        if isinstance(queries, Query):
            return replace(queries, cache_salt=queries.cache_salt or self._salt)
        if isinstance(queries, dict):
            return {key: self._salted(query) for key, query in queries.items()}
        return tuple(map(self._salted, queries))

    def _guarded(self, work: Callable[[], Any], command: Command[Any], seconds: float) -> Any:
        """Return the result of `work`. Raise `WorkerError` if it fails, or takes over `seconds`."""
        deadline = time.monotonic() + seconds
        try:
            result = work()
        except (Exception, SystemExit) as error:
            self._log(traceback.format_exc())
            kind, message = describe_error(error, loading=command.is_loading)
            raise self._error("crash" if kind == "missing" else kind, message) from None
        if time.monotonic() > deadline:
            raise WorkerError("timeout", f"no reply within {seconds:g} s")
        return result

    def _checked(self, kind: Any, reply: Any) -> Any:
        try:
            return _copied(kind, reply)
        except (MalformedError, TypeError) as error:
            raise self._error("crash", f"its reply makes no sense ({error})") from None

    def _error(self, kind: str, message: str) -> WorkerError:
        tail = log_tail(self._launch.log, self._log_start) if kind == "crash" else ""
        return WorkerError(kind, redact(message, self._launch.secrets)[:2000], tail, may_quote=True)

    def _log(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._launch.log.parent.mkdir(parents=True, exist_ok=True)
            with self._launch.log.open("a", encoding="utf-8", errors="backslashreplace") as log:
                log.write(redact(text, self._launch.secrets))


def _next_of(parts: Generator[Any, None, Any]) -> tuple[bool, Any]:
    """Return False and the generator's next part, or else True and the generator's result."""
    try:
        return False, next(parts)
    except StopIteration as end:
        return True, end.value


def _copied(kind: Any, value: Any) -> Any:
    """Return a copy of `value` with the type `kind`, or raise `MalformedError` if it is none."""
    pipe = io.BytesIO(b"".join(wire.pack(value)))
    return from_data(kind, wire.unpack(lambda size: bytearray(pipe.read(size))))
