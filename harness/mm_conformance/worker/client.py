"""Starts a worker process, sends it commands with deadlines, and ends it with all its children."""

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar, cast

from mm_conformance.errors import InputError
from mm_conformance.protocol import wire
from mm_conformance.protocol.codec import MalformedError, from_data
from mm_conformance.protocol.commands import Close, Command
from mm_conformance.storage.redaction import redact
from mm_conformance.worker.environment import worker_environment
from mm_conformance.worker.logs import log_size, log_tail

T = TypeVar("T")

_FOLDER = Path(__file__).parent
_POLL_SECONDS = 0.2
_CLOSE_SECONDS = 10
_EXIT_SECONDS = 10
_CALLBACKS = ("on_wait", "on_output", "on_progress")
_DISTRIBUTIONS = {"PIL": "pillow", "fms": "ibm-fms"}


class WorkerError(Exception):
    """A failure of a worker process, or of one command that was sent to the worker.

    `kind` is `crash` or `timeout` if the worker is gone. Otherwise `kind` is `usage` (a wrong
    setup), `input` (an input that does not fit the model), `refusal` (a request that was rejected),
    or `other` (the harness has given up on the worker).
    """

    def __init__(
        self, kind: str, message: str, log_tail: str = "", *, may_quote: bool = False
    ) -> None:
        """Record the kind of failure, its message, and the end of the worker's log.

        `may_quote` says that the message comes from the engine, and so may repeat a private
        request.
        """
        super().__init__(message)
        self.kind, self.log_tail, self.may_quote = kind, log_tail, may_quote

    @property
    def is_fatal(self) -> bool:
        """Whether the worker is gone, so that further commands need a new worker."""
        return self.kind in ("crash", "timeout")


@dataclass(frozen=True)
class Launch:
    """The settings with which a worker process is started, and the callbacks that watch it."""

    role: str
    """What the worker hosts: `engine` or `reference`, as in the flag `--ROLE-python`."""
    python: str | None
    """The worker's interpreter. None leaves the choice to `find_python`."""
    log: Path
    env: Mapping[str, str | None] = field(default_factory=dict)
    """The changes to the environment that the worker inherits. The value None unsets a variable."""
    secrets: tuple[str, ...] = ()
    """The texts to mask in the worker's log and in its error messages."""
    on_wait: Callable[[Path], None] = lambda _: None
    """A function called with the log's path a few times a second while a reply is awaited."""
    on_output: Callable[[Path], None] = lambda _: None
    """A function called with the log's path whenever the worker may have written more to it."""
    on_progress: Callable[[str], None] = lambda _: None
    """A function called with each progress message that the worker sends during a command."""
    works_alone: bool = False
    """Whether no other worker of this run computes at the same time as this worker."""


def find_python(python: str | None, role: str) -> str:
    """Return the path of the interpreter for a role, or raise `InputError` if it is no program.

    If `python` is None, `MM_CONFORMANCE_<ROLE>_PYTHON` is used, or else this process's interpreter.
    """
    name = python or os.environ.get(f"MM_CONFORMANCE_{role.upper()}_PYTHON") or sys.executable
    found = shutil.which(Path(name).expanduser() if name.startswith("~") else name)
    if found is None:
        raise InputError(
            f"--{role}-python: {name} is not a program. Give the path of a Python interpreter."
        )
    return found


class Worker:
    """The harness's handle on a process that hosts an engine or the reference.

    Creating the object starts the process, under a guardian process that cleans up after it.
    """

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._python = find_python(launch.python, launch.role)
        self._calls = 0
        self._ending = threading.Lock()
        self._status: str | None = None
        launch.log.parent.mkdir(parents=True, exist_ok=True)
        self._log_start = log_size(launch.log)
        theirs_in, ours_out = os.pipe()
        ours_in, theirs_out = os.pipe()
        self._in, self._out = os.fdopen(ours_in, "rb", 0), os.fdopen(ours_out, "wb", 0)
        os.set_blocking(ours_out, False)
        descriptors = theirs_in, theirs_out
        isolation = ["-I"] if sys.flags.isolated else []
        self._guardian = subprocess.Popen(
            [sys.executable, *isolation, str(_FOLDER / "guardian.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=descriptors,
            start_new_session=True,
        )
        for descriptor in descriptors:
            os.close(descriptor)
        order = {
            "command": [self._python, str(_FOLDER / "boot.py"), *map(str, descriptors)],
            "env": worker_environment(
                launch.role, self._python, launch.env, works_alone=launch.works_alone
            ),
            "fds": descriptors,
            "log": str(launch.log),
            "secrets": launch.secrets,
        }
        assert self._guardian.stdin is not None
        self._guardian.stdin.write(json.dumps(order).encode() + b"\n")
        self._guardian.stdin.flush()

    @property
    def is_running(self) -> bool:
        return self._status is None and self._guardian.poll() is None

    def hand_over(self, launch: Launch) -> None:
        """Report to the callbacks of `launch` from now on, for a run that reuses this worker."""
        callbacks: dict[str, Any] = {name: getattr(launch, name) for name in _CALLBACKS}
        self._launch = replace(self._launch, **callbacks)

    def call(
        self,
        command: Command[T],
        seconds: float,
        on_part: Callable[[Any], None] = lambda _: None,
    ) -> T:
        """Send a command to the worker and return the reply, or raise `WorkerError`.

        The call times out after `seconds` without a sign of progress. A timeout, a crash or an
        interruption kills the worker. If the worker sends its results in parts, `on_part` is called
        with each part.
        """
        self._calls += 1
        self._launch.on_output(self._launch.log)
        call = {"id": self._calls, "name": type(command).__name__, "with": command}
        with self._ending_on_failure(seconds):
            deadline = time.monotonic() + seconds
            for part in wire.pack(call):
                self._write(part, deadline)
            while (reply := self._next_message(deadline)).keys() & {"progress", "part"}:
                if "part" in reply:
                    on_part(from_data(command.part_type, reply["part"]))
                else:
                    self._launch.on_progress(str(reply["progress"]))
                deadline = time.monotonic() + seconds
            if "error" not in reply:
                return cast(T, from_data(command.reply_type(), reply.get("value")))
        raise self._reported(str(reply["error"]), str(reply.get("message")))

    def _next_message(self, deadline: float) -> dict[str, Any]:
        message = wire.unpack(lambda size: self._read(size, deadline))
        if not isinstance(message, dict) or message.get("id") != self._calls:
            raise MalformedError("it answers no call")
        return message

    @contextlib.contextmanager
    def _ending_on_failure(self, seconds: float) -> Iterator[None]:
        """Kill the worker if the block fails, and turn a timeout or crash into a `WorkerError`.

        `seconds` is only quoted in a timeout's message. A call that stops halfway leaves the pipes
        unusable for another call.
        """
        try:
            yield
        except TimeoutError:
            self.kill(show_stack=True)
            raise self._fatal("timeout", f"no reply within {seconds:g} s") from None
        except (EOFError, BrokenPipeError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._guardian.wait(_EXIT_SECONDS)
            raise self._fatal("crash", f"its process {_describe_status(self.kill())}") from None
        except MalformedError as error:
            problem = redact(f"its reply makes no sense ({error})", self._launch.secrets)
            raise self._fatal("crash", problem, may_quote=True) from None
        except BaseException:
            self.kill()
            raise

    def close(self) -> WorkerError | None:
        """Call the adapter's `close`, unless the run is being cancelled, and then kill the worker.

        Return the error that the call caused, or None if there was no error.
        """
        try:
            if self._status is None and not isinstance(sys.exc_info()[1], KeyboardInterrupt):
                self.call(Close(), _CLOSE_SECONDS)
        except WorkerError as error:
            return error
        finally:
            self.kill()
            self._in.close()
            self._out.close()
            self._launch.on_output(self._launch.log)
        return None

    def kill(self, *, show_stack: bool = False) -> str:
        """Kill the worker and its descendants, and return its exit status as text.

        The status is "None" if the worker was still running. With `show_stack`, the worker first
        writes its stack to its log. This method is safe to call from any thread, and more than
        once.
        """
        with self._ending:
            if self._status is None:
                # An interrupted earlier call may have closed the guardian's input already.
                lifeline = self._guardian.stdin
                # Closing it is not enough, since a child that the caller has forked holds it too.
                word = b"stack" if show_stack else b"end"
                last_word = word if lifeline and not lifeline.closed else None
                self._status = self._guardian.communicate(last_word)[0].decode(errors="replace")
        return self._status

    def _reported(self, kind: str, message: str) -> WorkerError:
        """Return the `WorkerError` for an error that the worker sent, with secrets masked.

        The kind `missing` becomes a `usage` error that says which package to install. Any other
        kind but `usage`, `input` and `refusal` counts as a crash, and the worker is killed.
        """
        message = redact(message, self._launch.secrets)[:2000]
        if kind == "missing":
            package, role = _DISTRIBUTIONS.get(message, message), self._launch.role
            return WorkerError(
                "usage",
                f"{self._python} has no module {message}. Install {package} into that interpreter, "
                f"or name one that has it with --{role}-python.",
            )
        if kind in ("usage", "input", "refusal"):
            return WorkerError(kind, message, may_quote=True)
        return self._fatal("crash", message, may_quote=True)

    def _fatal(self, kind: str, message: str, *, may_quote: bool = False) -> WorkerError:
        """Kill the worker, and return a `WorkerError` that carries the end of the worker's log."""
        self.kill()
        tail = log_tail(self._launch.log, self._log_start)
        return WorkerError(kind, message, tail, may_quote=may_quote)

    def _write(self, data: bytes, deadline: float) -> None:
        rest = memoryview(data)
        while rest:
            self._wait(self._out.fileno(), select.POLLOUT, deadline)
            rest = rest[self._out.write(rest) or 0 :]

    def _read(self, size: int, deadline: float) -> bytearray:
        data = bytearray()
        while len(data) < size:
            self._wait(self._in.fileno(), select.POLLIN, deadline)
            if not (chunk := self._in.read(min(size - len(data), 1 << 20))):
                raise EOFError
            data += chunk
        return data

    def _wait(self, descriptor: int, event: int, deadline: float) -> None:
        poller = select.poll()  # `select` fails in a process that has over 1,024 open files.
        poller.register(descriptor, event)
        while (left := deadline - time.monotonic()) > 0:
            if poller.poll(1000 * min(left, _POLL_SECONDS)):
                return
            if self._guardian.poll() is not None:
                raise EOFError
            self._launch.on_output(self._launch.log)
            self._launch.on_wait(self._launch.log)
        raise TimeoutError


def _describe_status(status: str) -> str:
    if status == "None":
        return "stopped answering"
    try:
        code = int(status)
        name = signal.Signals(-code).name if code < 0 else None
    except ValueError:
        return f"ended ({status.strip()[-200:] or 'no status'})"
    if name == "SIGKILL":
        return "was killed by SIGKILL, which often means that memory ran out"
    return f"was killed by {name}" if name else f"exited with code {code}"
