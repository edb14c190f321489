"""A process between the harness and a worker, which kills all of the worker's processes at the end.

The guardian runs as a script. It reads one line of JSON from its standard input, which says how to
start the worker. It then waits until the worker ends, or the harness dies or sends a further word.
The word `stack` first makes the worker print its stack.

The guardian writes the worker's log. At the end it prints the worker's exit status, or None if the
worker was still running.
"""

import contextlib
import ctypes
import json
import os
import runpy
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LARGEST_LOG, _LONGEST_LINE = 16 << 20, 1 << 20
_KILL_SECONDS, _STACK_SECONDS = 3, 0.3
# The module is loaded by its path, since this script's interpreter may be unable to import it.
_redact = runpy.run_path(str(Path(__file__).parents[1] / "storage/redaction.py"))["redact"]


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _keep_log(source: IO[bytes], path: Path, secrets: list[str]) -> None:
    """Copy the worker's output from `source` to the log at `path`, with secrets masked.

    An unfinished line is held back until its end arrives, since a secret may span two reads.
    """
    held = b""
    while True:
        chunk = os.read(source.fileno(), 1 << 16)
        text = held + chunk
        cut = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1 if chunk else len(text)
        if len(text) - cut > _LONGEST_LINE:
            cut = text.rfind(b" ", cut + 1) + 1 or len(text)
        held = text[cut:]
        masked = _redact(text[:cut].decode(errors="surrogateescape"), secrets)
        with contextlib.suppress(OSError):  # A full disk must not block the engine.
            _append(path, masked.encode(errors="surrogateescape"))
        if not chunk:
            return


def _append(path: Path, text: bytes) -> None:
    """Append text to the log, and cut out the log's middle if the file has grown too large."""
    with path.open("ab") as log:
        log.write(text)
        size = log.tell()
    if size > _LARGEST_LOG:
        content, kept = path.read_bytes(), _LARGEST_LOG // 8
        path.write_bytes(content[:kept] + b"\n[the middle of this log was cut]\n" + content[-kept:])


def _kill_descendants(worker: "subprocess.Popen[bytes]") -> None:
    deadline = time.monotonic() + _KILL_SECONDS
    with contextlib.suppress(OSError):
        os.killpg(worker.pid, signal.SIGKILL)
    while (family := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        if worker.poll() is not None:
            _reap()
        time.sleep(0.005)


def _reap() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _guard(order: dict[str, Any], is_stopped: Callable[[], bool]) -> int | None:
    """Run the worker that `order` describes until it ends or must stop, then kill its processes.

    The worker must stop when `is_stopped()` is true, or when this process's standard input closes
    or has more to read. Its output goes to its log, with secrets masked. Return the worker's exit
    status, or None if the worker was still running.
    """
    # Orphans, even those in a session of their own, become this process's children.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    worker = subprocess.Popen(
        order["command"],
        env=order["env"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=order["fds"],
        start_new_session=True,
        preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
    )
    try:
        for descriptor in order["fds"]:
            os.close(descriptor)
        arguments = worker.stdout, Path(order["log"]), order["secrets"]
        logger = threading.Thread(target=_keep_log, args=arguments, daemon=True)
        logger.start()
        while worker.poll() is None and not is_stopped():
            if select.select([sys.stdin], [], [], 0.02)[0]:
                if os.read(sys.stdin.fileno(), 16) == b"stack":
                    worker.send_signal(signal.SIGUSR2)
                    time.sleep(_STACK_SECONDS)
                break
        status = worker.poll()
    finally:
        _kill_descendants(worker)
    logger.join(1)
    return status


if __name__ == "__main__":
    _stopped = threading.Event()
    for _number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(_number, lambda *_: _stopped.set())
    if (_line := sys.stdin.readline()).endswith("\n"):
        _status = _guard(json.loads(_line), _stopped.is_set)
        with contextlib.suppress(OSError):
            os.write(sys.stdout.fileno(), str(_status).encode())
