"""Copies a container's output in whole lines.

A secret or a command to GitHub's runner can span two chunks of output, and would then not be
recognised.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable

from docker.models.containers import Container

Log = Callable[[str], None]


def copy_log(container: Container, log: Log) -> threading.Thread:
    """Start and return a thread that passes each line of a container's output to `log`.

    Call this before the container starts. The thread ends when the output does. Reading the
    daemon's stored log instead would not do, since a busy Podman drops lines from that log.
    """
    chunks = container.attach(stream=True)
    copier = threading.Thread(target=_copy, args=(chunks, log), daemon=True)
    copier.start()
    return copier


def _copy(chunks: Iterable[bytes], log: Log) -> None:
    def write(line: bytes) -> None:
        # A closed output must not end the reading, or the container would wait to write.
        with contextlib.suppress(OSError):
            log(line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace"))

    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            write(line)
    if rest:
        write(rest)
