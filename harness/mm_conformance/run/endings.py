"""Handles the ways in which a command can end: normally, by an error, or by a signal."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mm_conformance.errors import ConformanceError, InputError
from mm_conformance.judge.privacy import shown_log, shown_message
from mm_conformance.recording.file import Recording
from mm_conformance.reports.progress import Progress
from mm_conformance.results.checks import Problem
from mm_conformance.run.debug_log import debug_log
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.run.stopwatch import Stopwatch
from mm_conformance.settings.config import Config
from mm_conformance.storage.cache import Cache
from mm_conformance.storage.redaction import redact
from mm_conformance.worker.client import WorkerError


@contextmanager
def tidying_up(
    reference: CachedReference, out: Path, cache: Cache, progress: Progress
) -> Iterator[None]:
    """Write the debug log while the block runs. Then kill the reference and prune the cache."""
    try:
        with debug_log(out):
            yield
    finally:
        reference.worker.cancel()
        reference.release()
        cache.prune()
        if cache.write_error:
            progress.say(f"The reference cache was not kept: {cache.write_error}")


@contextmanager
def keeping_partial_results(
    recording: Recording,
    problems: list[Problem],
    stopwatch: Stopwatch,
    reference: CachedReference,
    secrets: tuple[str, ...],
) -> Iterator[None]:
    """Add an interruption or a `ConformanceError` in the block to `problems`, instead of raising.

    The caller can then still report the results so far. However the block ends, the reference is
    stopped for good, and the stopwatch's times are recorded.
    """
    try:
        try:
            yield
        finally:
            reference.worker.cancel()
            with suppress(ConformanceError):
                recording.append(*stopwatch.entries())
    except KeyboardInterrupt:
        problems.append(Problem("error", "the run was interrupted. Go on with --resume."))
    except ConformanceError as error:
        problems.append(
            Problem(
                "error",
                redact(str(error), secrets),
                bad_input=isinstance(error, InputError),
            )
        )


@contextmanager
def starting_the_reference(config: Config) -> Iterator[None]:
    """Turn a `WorkerError` in the block into a message for the user about the reference's start.

    A wrong setup becomes an `InputError`, and any other failure a `ConformanceError`.
    """
    try:
        yield
    except WorkerError as error:
        if error.kind == "usage":
            flag = "" if str(error).startswith("--") else "--model: "
            raise InputError(f"{flag}{error}") from None
        why = shown_message(str(error), config, may_quote=error.may_quote)
        log_tail = shown_log(error.log_tail, config)
        raise ConformanceError(f"the reference cannot start: {why}\n{log_tail}") from None
