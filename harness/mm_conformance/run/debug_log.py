"""logs/debug.log: each pass of the reference, the cache's hits, and peak memory."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mm_conformance.run.out_folder import DEBUG_LOG, log_path

_PACKAGE = logging.getLogger("mm_conformance")


class _Handler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported where the recording meets it."""


@contextmanager
def debug_log(out: Path) -> Iterator[None]:
    """For this thread, and for those whose name is its name and a slash."""
    path, thread = log_path(out, DEBUG_LOG), threading.current_thread().name
    path.parent.mkdir(exist_ok=True)
    handler = _Handler(path, encoding="utf-8", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    # A program may have several runs going at once.
    handler.addFilter(lambda record: (record.threadName or "").partition("/")[0] == thread)
    _PACKAGE.setLevel(logging.DEBUG)
    _PACKAGE.addHandler(handler)
    try:
        yield
    finally:
        _PACKAGE.removeHandler(handler)
        with suppress(OSError):
            handler.close()
