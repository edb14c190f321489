"""Copies a container's log, in whole lines and each of them once."""

import contextlib
import threading
from collections.abc import Callable

from docker.errors import DockerException
from docker.models.containers import Container

Log = Callable[[str], None]


class LogCopy:
    """Follows the log from now on. A secret or a workflow command can span two chunks."""

    def __init__(self, container: Container, log: Log) -> None:
        self._container, self._log = container, log
        self._copied, self._rest, self._lock = 0, b"", threading.Lock()
        self._follower = threading.Thread(target=self._read, args=(True,), daemon=True)
        self._follower.start()

    def finish(self, seconds: float, *, read_again: bool = True) -> None:
        """Podman's stream may end before the last lines, or never, so the log is read again."""
        self._follower.join(seconds)
        if read_again:
            self._read(False)
        with self._lock:
            if self._rest:
                self._write(b"\n")

    def _read(self, follow: bool) -> None:
        place = 0
        # A daemon may keep no log, and a removal cuts the stream. Neither changes the verdict.
        with contextlib.suppress(DockerException, OSError):
            for chunk in self._container.logs(stream=True, follow=follow):
                with self._lock:
                    self._write(chunk[self._copied - place :])
                    place += len(chunk)
                    self._copied = max(self._copied, place)

    def _write(self, chunk: bytes) -> None:
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        for line in lines:
            self._log(line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace"))
