"""Manages a run's output folder, so that its files are never mixed with another run's."""

import contextlib
import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from mm_conformance.errors import ConformanceError, InputError
from mm_conformance.recording import FILE_NAME
from mm_conformance.recording.several import MODELS, model_folders
from mm_conformance.recording.superseded import MARK, is_superseded, mark
from mm_conformance.reports.names import OUTDATED, remove_reports
from mm_conformance.run.earlier_recordings import keep_as_previous
from mm_conformance.settings.target import DEFAULT_ENGINE
from mm_conformance.storage.own_files import is_run_output, refuse_to_overwrite
from mm_conformance.storage.redaction import find_secrets, redact

DEBUG_LOG = "debug"
TRACES = ".mm-conformance-traces"
"""The folder that holds the tensors of a target's modules while they are being compared."""
_LOGS_BESIDE_THE_USERS = "mm-conformance-logs"
_LOCK = ".mm-conformance.lock"


@contextlib.contextmanager
def claimed(out: Path, *, records_afresh: bool = False, resumes: bool = False) -> Iterator[None]:
    """Lock the output folder for one command, and remove the earlier run's reports from it.

    However the command ends, the folder's reports are then about this command: until the command
    writes its own, placeholders say that it is unfinished, or why it stopped. `records_afresh` also
    sets the earlier recording aside. `resumes` says that --resume was given. Raise `InputError` if
    another command holds the folder, or if the folder cannot be written to.
    """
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
            problem = f"another run is writing to {out}. Give each run its own folder."
            raise InputError(f"--out: {problem}") from None
        except OSError as error:
            problem = f"{error.filename or out}: {error.strerror}. Give a folder to write to."
            raise InputError(f"--out: {problem}") from None
        try:
            _write_placeholder_reports(
                out, "the run has not finished: it is under way, or was killed"
            )
            yield
        except BaseException as error:
            if isinstance(error, InputError) and not (out / FILE_NAME).exists():
                # The mark lets --resume go on with the earlier run after a mistyped command.
                mark(earlier)
            elif isinstance(error, InputError) and resumes:
                mark_superseded(out, by_resuming=True)
            text = str(error) or "the run was interrupted"
            with contextlib.suppress(ConformanceError):
                _write_placeholder_reports(
                    out, redact(text, find_secrets()), bad_input=isinstance(error, InputError)
                )
            raise


def is_claimed(out: Path) -> bool:
    """Return whether a command is writing to the output folder now."""
    with contextlib.suppress(Timeout), FileLock(out / _LOCK, timeout=0):
        return False
    return True


def mark_outdated(out: Path, why: str) -> None:
    """Mark the reports in `out` as outdated, so that they are not published as a later command's.

    The reports themselves stay as they are. `why` is stored in the mark.
    """
    with contextlib.suppress(OSError):
        if is_run_output(out / "results.json"):
            (out / OUTDATED).write_text(redact(why, find_secrets()), "utf-8", "backslashreplace")


def mark_superseded(out: Path, *, by_resuming: bool = False) -> None:
    """Mark the recordings in `out` as due to be replaced, so that later commands refuse them.

    Replacing a recording removes its mark. `by_resuming` says that the mark is left by a refused
    --resume, so that the run may still be resumed.
    """
    with contextlib.suppress(OSError):
        folders = [each for each in (out, *model_folders(out)) if is_run_output(each / FILE_NAME)]
        mark(folders, by_resuming=by_resuming)


def log_path(out: Path, name: str) -> Path:
    """Return the path of the log called `name` in the output folder.

    Logs go to `logs/`, or to `mm-conformance-logs/` if the user already had files in `logs/`.
    """
    logs = _LOGS_BESIDE_THE_USERS if (out / _LOGS_BESIDE_THE_USERS).is_dir() else "logs"
    return out / logs / f"{file_name(name)}.log"


def file_name(text: str) -> str:
    """Return the text with each run of unsafe characters as a hyphen, cut to 100 characters."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text)[:100]


@contextlib.contextmanager
def replacing_recording(out: Path, sources: Collection[Path]) -> Iterator[Path]:
    """Yield a temporary path to write a recording to, and then make that the recording in `out`.

    The old recording is set aside first, unless the new recording holds all of its entries. If the
    block raises, the old recording stays as it is. `sources` are the recordings that the new one is
    made from, which are kept however old they are.
    """
    draft, path = out / f".{FILE_NAME}.tmp", out / FILE_NAME
    try:
        yield draft
        if path.exists() and not _holds_all_of(draft, path):
            set_aside_last_run(out, sources)
        draft.replace(path)
        (out / MARK).unlink(missing_ok=True)
    finally:
        draft.unlink(missing_ok=True)


def set_aside_last_run(out: Path, in_use: Collection[Path] = ()) -> list[Path]:
    """Rename the recording in `out`, and those of its models, to make room for a new run.

    Their logs are moved too, and marks as superseded are removed. Return the folders that held a
    recording or such a mark. Each folder keeps only its last few recordings, and those `in_use`.
    """
    marked = [file.parent for file in out.glob(f"{MODELS}/*/{MARK}")]
    folders = dict.fromkeys([*model_folders(out), *marked, out])
    held = [each for each in folders if (each / FILE_NAME).exists() or is_superseded(each)]
    for folder in held:
        if (folder / FILE_NAME).exists():
            _move_logs(folder)
            keep_as_previous(folder, in_use)
        (folder / MARK).unlink(missing_ok=True)
    return held


def _move_logs(out: Path) -> None:
    """Move the logs of the folder's recording into a subfolder `previous`."""
    for log in filter(Path.exists, _logs_of(out / FILE_NAME)):
        (log.parent / "previous").mkdir(exist_ok=True)
        log.replace(log.parent / "previous" / log.name)


def _logs_of(recording: Path) -> list[Path]:
    """Return the paths of the logs that the recording's run may have written, existing or not.

    These are the reference's log, each target's, and the debug log. Other logs are the user's.
    """
    names = ["reference", DEBUG_LOG]
    with recording.open("rb") as file, contextlib.suppress(ValueError, LookupError, TypeError):
        targets = json.loads(file.readline())["config"]["targets"]
        names += [str(target["name"] or target["engine"] or DEFAULT_ENGINE) for target in targets]
    return [log_path(recording.parent, name) for name in names]


def _holds_all_of(new: Path, old: Path) -> bool:
    """Return whether the file `new` starts with the same lines as `old`, apart from the header.

    A last line of `old` that was only partly written is ignored.
    """
    with new.open("rb") as ours, old.open("rb") as theirs:
        pairs = itertools.islice(zip(theirs, itertools.chain(ours, itertools.repeat(b""))), 1, None)  # noqa: B905
        return all(one == other or not one.endswith(b"\n") for one, other in pairs)


def _write_placeholder_reports(out: Path, text: str, *, bad_input: bool = False) -> None:
    """Write reports that hold no verdicts, and only say `text` about why there are none."""
    # These imports take a while, and an earlier run's reports must be gone before that.
    from mm_conformance.reports.files import write_reports
    from mm_conformance.results.run import unjudged

    write_reports(out, unjudged(text, bad_input=bad_input))
