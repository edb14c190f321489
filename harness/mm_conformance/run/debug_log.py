"""Writes logs/debug.log, which shows each pass of the reference, cache hits, and peak memory."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mm_conformance.run.out_folder import DEBUG_LOG, log_path

_PACKAGE = logging.getLogger("mm_conformance")


class _Handler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore a failed write. If the disk is full, writing the recording will report that."""


@contextmanager
def debug_log(out: Path) -> Iterator[None]:
    """Write this run's debug messages to the debug log in `out` while the block runs.

    A message belongs to this run if it comes from the current thread, or from a thread whose name
    starts with the current thread's name and a slash.
    """
    path, thread = log_path(out, DEBUG_LOG), threading.current_thread().name
    path.parent.mkdir(exist_ok=True)
    handler = _Handler(path, encoding="utf-8", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    # A program may have several runs going at once.
    handler.addFilter(lambda record: (record.threadName or "").partition("/")[0] == thread)
    _PACKAGE.setLevel(logging.DEBUG)
    # pytest would print every message below a failure's finding. It also attaches itself to any
    # logger that does not propagate when a test begins, so this must end with the last run.
    _PACKAGE.propagate = False
    _PACKAGE.addHandler(handler)
    try:
        yield
    finally:
        _PACKAGE.removeHandler(handler)
        _PACKAGE.propagate = not any(isinstance(each, _Handler) for each in _PACKAGE.handlers)
        with suppress(OSError):
            handler.close()
