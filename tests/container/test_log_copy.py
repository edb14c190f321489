"""A daemon whose stream of the log ends early, or never."""

import threading
from types import SimpleNamespace

import pytest

from mm_conformance.container.log_copy import LogCopy

WHOLE = [b"one\nt", b"wo\n10%\r20%\r\n", b"no line end"]


@pytest.mark.parametrize("hangs", [False, True])
@pytest.mark.parametrize("followed", range(len(WHOLE) + 1))
def test_each_line_comes_once(followed, hangs):
    released, lines = threading.Event(), []

    def logs(stream, follow):
        yield from WHOLE[:followed] if follow else [b"".join(WHOLE)]
        if follow and hangs:
            released.wait()

    LogCopy(SimpleNamespace(logs=logs), lines.append).finish(0.05)
    released.set()
    assert lines == ["one", "two", "20%", "no line end"]
