"""A container's output, however the daemon cuts it into chunks."""

from types import SimpleNamespace

import pytest

from mm_conformance.container.log_copy import copy_log

OUTPUT = "one\ntwö\n10%\r20%\r\nno line end".encode()


def copy(chunks, log):
    copy_log(SimpleNamespace(attach=lambda stream: chunks), log).join()


@pytest.mark.parametrize("size", [1, 7, len(OUTPUT)])
def test_lines_come_whole(size):
    lines = []
    copy((OUTPUT[start : start + size] for start in range(0, len(OUTPUT), size)), lines.append)
    assert lines == ["one", "twö", "20%", "no line end"]


def test_the_output_is_drained_when_nobody_reads_the_copy():
    def closed(line):
        raise BrokenPipeError

    copy(chunks := iter([b"one\n", b"two\n", b"three\n"]), closed)
    assert list(chunks) == []
