"""The folder that a run writes to, which holds one run's files and no other's."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from mm_conformance.errors import ConformanceError, InputError
from mm_conformance.judge.verdicts import Problem, Results
from mm_conformance.recording.file import FILE_NAME
from mm_conformance.redaction import find_secrets, redact
from mm_conformance.reports.files import write_reports
from mm_conformance.reports.names import remove_reports

_PREVIOUS = "recording.previous.jsonl"


@contextlib.contextmanager
def claimed(out: Path) -> Iterator[None]:
    """From here on, the reports in `out` are this run's, however it ends."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock = FileLock(out / ".lock", timeout=0)
        lock.acquire()
    except Timeout:
        raise InputError(f"--out: another run is writing to {out}. Give each its own.") from None
    except OSError as error:
        raise InputError(f"--out: {out}: {error.strerror}. Give a folder to write to.") from None
    try:
        remove_reports(out)
        _leave(out, Problem("error", "the run has not finished: it is under way, or was killed"))
        yield
    except ConformanceError as error:
        text = redact(str(error), find_secrets())
        with contextlib.suppress(ConformanceError):
            _leave(out, Problem("error", text, bad_input=isinstance(error, InputError)))
        raise
    finally:
        lock.release()


def set_aside_last_run(out: Path) -> None:
    """A forgotten --resume must not cost the hours in a recording."""
    if (out / FILE_NAME).exists():
        (out / FILE_NAME).replace(out / _PREVIOUS)
    for log in (out / "logs").glob("*.log"):
        log.unlink()


def _leave(out: Path, problem: Problem) -> None:
    write_reports(out, Results(problems=(problem,), complete=False))
