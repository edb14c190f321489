"""Prints a run's progress while the run works."""

import os
import re
import shutil
import threading
import time
from pathlib import Path
from typing import TextIO

import click

from mm_conformance.reports.escape import log_safe, one_line, shorten
from mm_conformance.results.case import CaseResult
from mm_conformance.storage.sizes import spoken_size
from mm_conformance.worker.logs import log_size

_COLOURS = {"pass": "green", "fail": "red", "xpass": "red", "error": "yellow"}
_PLAIN_INTERVAL, _BAR_WIDTH = 20, 30
# Matches a tqdm progress bar that counts bytes, as the Hugging Face client draws for a download.
# Only some of tqdm's formats give the time left, so `Progress` works that out itself.
_DOWNLOAD = re.compile(rb"(\d{1,3})%\|[^|\r\n]*\| *([\d.]+[kMG])B? */ *([\d.]+[kMG])B?")


class Progress:
    """Prints a run's messages, each case's result, and a status that says how far the run is.

    On a terminal, the status is one line that is rewritten in place. Elsewhere it is printed as an
    ordinary line from time to time. If the stream is None, nothing is printed.
    """

    def __init__(self, stream: TextIO | None, *, verbose: bool = False) -> None:
        self._stream, self._verbose = stream, verbose
        self._is_terminal = bool(stream and stream.isatty() and os.environ.get("TERM") != "dumb")
        self._colour = self._is_terminal and not os.environ.get("NO_COLOR")
        self._writing = threading.Lock()
        self._phase = self._loading = self._detail = ""
        self._total = self._done = self._tenths = 0
        self._began = self._loading_since = self._last_line = time.monotonic()
        self._echoed: dict[Path, int] = {}
        # For each download, by its size: the time and the percentage at which it was first seen.
        self._downloads: dict[str, tuple[float, int]] = {}
        self.names_targets = False
        """Whether each result's line names its target, as is needed in a run of several."""
        self.is_private = False
        """Whether an engine's log may quote private requests, and so must not be printed."""

    def loading(self, what: str) -> None:
        """Print that `what`, such as "the reference", is starting, and begin to time the wait."""
        self.waiting_for(what)
        self.say(f"Starting {what}")

    def waiting_for(self, what: str) -> None:
        """Begin to time a wait for `what`, which later status lines name. Print nothing yet."""
        self._loading, self._loading_since = what, time.monotonic()

    def begin(self, phase: str, total: int) -> None:
        """Start counting `total` cases or requests under `phase`, such as "the reference"."""
        self._phase, self._total, self._done, self._loading = phase, total, 0, ""
        self._began = time.monotonic()

    def advance(self, case_id: str) -> None:
        """Count the case `case_id` as done in the present phase, and show the new count."""
        self._done, self._loading = self._done + 1, ""
        self._status(f"{self._count()} (after {case_id})", always=True)

    def advance_by(self, count: int) -> None:
        """Count several requests as done. Outside a terminal, each tenth gets a line."""
        before, self._done, self._loading = self._done, self._done + count, ""
        tenths = [10 * done // max(self._total, 1) for done in (before, self._done)]
        self._status(self._count(), always=tenths[0] != tenths[1])

    def result(self, result: CaseResult) -> None:
        """Print a case's result on one line. In the reference's phase, also count it as done."""
        self._detail = ""
        if self._phase == "the reference":
            self._done, self._loading = self._done + 1, ""
        detail = result.reason or str(result.figure or "")
        where = f" on {result.target}" if self.names_targets else ""
        line = f"{result.id}{where}  {detail}".rstrip()
        self.say(shorten(one_line(line), 400), label=result.status)

    def working(self, text: str) -> None:
        """Show a worker's own account of its progress, `text`, beside the count of cases."""
        self._loading, self._detail = "", text
        self._status(self._count())

    def transferred(self, done: int, total: int) -> None:
        """Draw a bar for a download of `total` bytes. In a log, each tenth gets a line."""
        if total:
            done = min(done, total)
            before, self._tenths = self._tenths, 10 * done // total
            bar = "#" * (_BAR_WIDTH * done // total)
            text = f"[{bar:-<{_BAR_WIDTH}}] {spoken_size(done)} of {spoken_size(total)}"
            self._status(text, always=before != self._tenths)

    def waiting(self, log: Path) -> None:
        """Refresh the status line during a wait for a worker.

        If the worker is still starting, the line also tells of any download that its `log` shows.
        """
        if not self._loading:
            if self._phase:
                self._status(self._count())
            return
        text = f"Waiting for {self._loading}: {_clock(time.monotonic() - self._loading_since)}"
        self._status(text + self._download(log))

    def echo(self, log: Path) -> None:
        """Print the new lines of a worker's log, if `--verbose` is on.

        In a run with private requests, which the log may quote, print only a notice instead, once
        for each log.
        """
        if not self._verbose:
            return
        if self.is_private:
            if log not in self._echoed:
                self._echoed[log] = 0
                self.say(f"{log} may quote private requests. To see it here, pass --show-requests.")
            return
        start = min(self._echoed.get(log, 0), log_size(log))  # A log shrinks when it is cut.
        fresh = _read_from(log, start)
        whole_lines = fresh[: fresh.rfind(b"\n") + 1]
        self._echoed[log] = start + len(whole_lines)
        for line in whole_lines.decode(errors="replace").splitlines():
            self.say(f"{log.stem} | {line}")

    def say(self, text: str, label: str = "") -> None:
        """Print a line of text, escaped for logs. `label` is a status to put in front of it."""
        prefix = f"{label.upper():<6}" if label else ""
        if self._colour and label in _COLOURS:
            prefix = click.style(prefix, fg=_COLOURS[label], bold=True)
        self._last_line = time.monotonic()
        self._write(f"{prefix}{log_safe(text)}\n")

    def finish(self) -> None:
        """Erase the status line from the terminal."""
        self._write("")

    def _count(self) -> str:
        text = f"{self._phase}: {self._done}/{self._total}" if self._total else self._phase
        if 0 < self._done < self._total:
            each = (time.monotonic() - self._began) / self._done
            text += f", {_clock(each * (self._total - self._done))} left"
        return f"{text} ({self._detail})" if self._detail else text

    def _download(self, log: Path) -> str:
        """Describe the unfinished download at the end of a log, or return "" if there is none."""
        bars = _DOWNLOAD.findall(_read_from(log, -2000))
        if not bars or (percent := int(bars[-1][0])) >= 100:
            return ""
        have, size, now = bars[-1][1].decode(), bars[-1][2].decode(), time.monotonic()
        since, first = self._downloads.setdefault(size, (now, percent))
        text = f", downloading {have}B of {size}B"
        if percent > first:
            text += f", {_clock((now - since) * (100 - percent) / (percent - first))} left"
        return text

    def _status(self, text: str, *, always: bool = False) -> None:
        """Show `text` as the status line, which a terminal rewrites in place.

        Outside a terminal, print the text only after 20 seconds of silence, or if `always` is set.
        """
        if self._is_terminal:
            width = shutil.get_terminal_size().columns - 1
            self._write(shorten(log_safe(one_line(text)), width))
        elif always or time.monotonic() - self._last_line > _PLAIN_INTERVAL:
            self.say(one_line(text))

    def _write(self, text: str) -> None:
        if self._stream is None:
            return
        clear = "\r\x1b[K" if self._is_terminal else ""
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        with self._writing:
            try:
                self._stream.write(
                    clear + text.encode(encoding, "backslashreplace").decode(encoding)
                )
                self._stream.flush()
            except OSError:  # A closed pipe must not end the run.
                self._stream = None


def _read_from(path: Path, offset: int) -> bytes:
    """Return a file's bytes from `offset` on, or no bytes if the file cannot be read.

    A negative offset counts from the end of the file.
    """
    try:
        with path.open("rb") as file:
            file.seek(offset if offset >= 0 else max(0, path.stat().st_size + offset))
            return file.read()
    except OSError:
        return b""


def _clock(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"
