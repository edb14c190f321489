"""The folder that a run writes to, which holds one run's files and no other's."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from mm_conformance.errors import ConformanceError, InputError
from mm_conformance.recording import FILE_NAME
from mm_conformance.redaction import find_secrets, redact
from mm_conformance.reports.names import remove_reports

_PREVIOUS = "recording.previous.jsonl"


@contextlib.contextmanager
def claimed(out: Path, *, records_afresh: bool = False) -> Iterator[None]:
    """From here on, the reports in `out` are this run's, however it ends."""
    with contextlib.ExitStack() as stack:
        try:
            out.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(out / ".lock", timeout=0))
            remove_reports(out)
            if records_afresh:
                set_aside_last_run(out)
        except Timeout:
            problem = f"another run is writing to {out}. Give each its own."
            raise InputError(f"--out: {problem}") from None
        except OSError as error:
            problem = f"{error.filename or out}: {error.strerror}. Give a folder to write to."
            raise InputError(f"--out: {problem}") from None
        try:
            _leave(out, "the run has not finished: it is under way, or was killed")
            yield
        except BaseException as error:
            text = str(error) or "the run was interrupted"
            with contextlib.suppress(ConformanceError):
                _leave(out, redact(text, find_secrets()), bad_input=isinstance(error, InputError))
            raise


def set_aside_last_run(out: Path) -> None:
    """A forgotten --resume must not cost the hours in a recording."""
    if (out / FILE_NAME).exists():
        (out / FILE_NAME).replace(out / _PREVIOUS)
    for log in list((out / "logs").glob("*.log")):
        (out / "logs" / "previous").mkdir(exist_ok=True)
        log.replace(out / "logs" / "previous" / log.name)


def _leave(out: Path, text: str, *, bad_input: bool = False) -> None:
    # These imports take a while, and an earlier run's reports must be gone before that.
    from mm_conformance.judge.verdicts import Problem, Results
    from mm_conformance.reports.files import write_reports

    write_reports(out, Results(problems=(Problem("error", text, None, bad_input),), complete=False))
