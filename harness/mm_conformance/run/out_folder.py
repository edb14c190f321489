"""The folder that a run writes to, which holds one run's files and no other's."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from mm_conformance.errors import ConformanceError, InputError
from mm_conformance.recording import FILE_NAME
from mm_conformance.recording.several import MODELS, model_folders
from mm_conformance.recording.superseded import MARK, is_superseded, mark
from mm_conformance.reports.names import OUTDATED, remove_reports
from mm_conformance.settings.target import DEFAULT_ENGINE
from mm_conformance.storage.own_files import is_run_output, refuse_to_overwrite
from mm_conformance.storage.redaction import find_secrets, redact

PREVIOUS = "recording.previous.jsonl"
DEBUG_LOG = "debug"
_LOGS_BESIDE_THE_USERS = "mm-conformance-logs"
_LOCK = ".mm-conformance.lock"


@contextlib.contextmanager
def claimed(out: Path, *, records_afresh: bool = False, resumes: bool = False) -> Iterator[None]:
    """From here on, the reports in `out` are this run's, however it ends."""
    with contextlib.ExitStack() as stack:
        try:
            out.mkdir(parents=True, exist_ok=True)
            refuse_to_overwrite(out)
            stack.enter_context(FileLock(out / _LOCK, timeout=0))
            is_new = not any(
                map(is_run_output, [out / "results.json", *out.glob("recording*.jsonl")])
            )
            if is_new and any((out / "logs").glob("*")):
                (out / _LOGS_BESIDE_THE_USERS).mkdir(exist_ok=True)
            remove_reports(out)
            earlier = set_aside_last_run(out) if records_afresh else []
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
            if isinstance(error, InputError) and not (out / FILE_NAME).exists():
                mark(earlier)  # So that a mistake costs no unfinished run.
            elif isinstance(error, InputError) and resumes:
                mark_superseded(out, by_resuming=True)
            text = str(error) or "the run was interrupted"
            with contextlib.suppress(ConformanceError):
                _leave(out, redact(text, find_secrets()), bad_input=isinstance(error, InputError))
            raise


def mark_outdated(out: Path, why: str) -> None:
    """Leaves the reports as they are, but keeps them from being published as a later command's."""
    with contextlib.suppress(OSError):
        if is_run_output(out / "results.json"):
            (out / OUTDATED).write_text(redact(why, find_secrets()), "utf-8", "backslashreplace")


def mark_superseded(out: Path, *, by_resuming: bool = False) -> None:
    """Say that the folder's recording is about to be replaced. Replacing it removes the mark."""
    with contextlib.suppress(OSError):
        folders = [each for each in (out, *model_folders(out)) if is_run_output(each / FILE_NAME)]
        mark(folders, by_resuming=by_resuming)


def log_path(out: Path, name: str) -> Path:
    logs = _LOGS_BESIDE_THE_USERS if (out / _LOGS_BESIDE_THE_USERS).is_dir() else "logs"
    return out / logs / f"{file_name(name)}.log"


def file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text)[:100]


@contextlib.contextmanager
def replacing_recording(out: Path) -> Iterator[Path]:
    """Yields a draft to write, which then becomes the folder's recording."""
    draft, path = out / f".{FILE_NAME}.tmp", out / FILE_NAME
    try:
        yield draft
        if path.exists() and not _holds_all_of(draft, path):
            set_aside_last_run(out)
        draft.replace(path)
        (out / MARK).unlink(missing_ok=True)
    finally:
        draft.unlink(missing_ok=True)


def set_aside_last_run(out: Path) -> list[Path]:
    """Rename the folder's recording, and that of each of its models. Return their folders.

    No recording is ever deleted, since one can hold hours on an accelerator.
    """
    marked = [file.parent for file in out.glob(f"{MODELS}/*/{MARK}")]
    folders = dict.fromkeys([*model_folders(out), *marked, out])
    held = [each for each in folders if (each / FILE_NAME).exists() or is_superseded(each)]
    for folder in held:
        if (folder / FILE_NAME).exists():
            _set_aside(folder)
        (folder / MARK).unlink(missing_ok=True)
    return held


def _set_aside(out: Path) -> None:
    for log in filter(Path.exists, _logs_of(out / FILE_NAME)):
        (log.parent / "previous").mkdir(exist_ok=True)
        log.replace(log.parent / "previous" / log.name)
    if (out / PREVIOUS).exists():
        numbered = (out / f"recording.previous.{n}.jsonl" for n in itertools.count(1))
        (out / PREVIOUS).replace(next(path for path in numbered if not path.exists()))
    (out / FILE_NAME).replace(out / PREVIOUS)


def _logs_of(recording: Path) -> list[Path]:
    """Those of its engines. Any other file among the logs is the user's."""
    names = ["reference", DEBUG_LOG]
    with recording.open("rb") as file, contextlib.suppress(ValueError, LookupError, TypeError):
        targets = json.loads(file.readline())["config"]["targets"]
        names += [str(target["name"] or target["engine"] or DEFAULT_ENGINE) for target in targets]
    return [log_path(recording.parent, name) for name in names]


def _holds_all_of(new: Path, old: Path) -> bool:
    """Whether every line after the header is still there."""
    with new.open("rb") as ours, old.open("rb") as theirs:
        pairs = itertools.islice(zip(theirs, itertools.chain(ours, itertools.repeat(b""))), 1, None)  # noqa: B905
        return all(one == other or not one.endswith(b"\n") for one, other in pairs)


def _leave(out: Path, text: str, *, bad_input: bool = False) -> None:
    # These imports take a while, and an earlier run's reports must be gone before that.
    from mm_conformance.reports.files import write_reports
    from mm_conformance.results.run import unjudged

    write_reports(out, unjudged(text, bad_input=bad_input))
