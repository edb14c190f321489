"""Runs cases from within a test, and turns the outcome into an assertion and warnings."""

import atexit
import dataclasses
import functools
import itertools
import os
import tempfile
import threading
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from mm_conformance.api import run_with
from mm_conformance.errors import ConformanceError, InputError
from mm_conformance.inputs.schemas import suggest
from mm_conformance.protocol.engine import Engine
from mm_conformance.reports.escape import log_safe
from mm_conformance.reports.opening import opening
from mm_conformance.reports.terminal import closing_lines
from mm_conformance.results.run import Results
from mm_conformance.run.out_folder import file_name, is_claimed
from mm_conformance.settings.config import DEFAULT_OUT, DEFAULT_SUITE, SELF_REFERENCE, Config
from mm_conformance.settings.policy import Policy
from mm_conformance.settings.target import Target
from mm_conformance.worker.client import Worker
from mm_conformance.worker.kept import KeptWorkers

PathName = str | os.PathLike[str]

_TAKEN = ".mm-conformance.taken"
# Any report that is older than this comes from an earlier session of tests.
_IMPORTED = time.time()
# Calls from several threads share the reference's process, which serves one run at a time.
_ONE_AT_A_TIME = threading.Lock()
_FLAGS_AS_SETTINGS = (
    "In Python, a flag is the field of that name in Config, Policy or Target. So --accept no-media "
    'is policy=Policy(accept=["no-media"]), and --lacks video is '
    'Target(engine=..., lacks=["video"]).'
)


class ConformanceWarning(UserWarning):
    """A note or a caution from a run that has passed, such as weak evidence that was accepted."""


def assert_conforms(
    engine: Engine | Target | str,
    model: PathName,
    cases: PathName | Sequence[PathName] = DEFAULT_SUITE,
    *,
    out: PathName = f"{DEFAULT_OUT}/tests",
    **settings: Any,
) -> Results:
    """Run the cases on an engine, and raise an `AssertionError` with the diagnosis unless all pass.

    `engine` is a loaded engine such as `adapt(llm)`, the name of an engine to start, or a `Target`
    that holds either. `model` is the checkpoint that the reference runs, and `settings` are further
    fields of `Config`. Each call writes its reports to a folder of its own under `out`, which is
    named after the running test.

    A run that passes returns its results, and issues a `ConformanceWarning` for each note and
    caution. A run that could not be judged fails too. Bad input raises `InputError`. The reference
    stays loaded, in its own process, for later calls with the same model.
    """
    __tracebackhide__ = True
    config = _config_of(engine, model, cases, settings)
    folder = _own_folder(Path(out).absolute())
    # A plugin may read files that change unseen, and a started engine may need the accelerator.
    is_kept = config.reference in ("transformers", SELF_REFERENCE) and (
        config.reference_device == "cpu" or not isinstance(config.targets[0].engine, str | None)
    )
    with _ONE_AT_A_TIME, warnings.catch_warnings():
        # A suite that turns warnings into errors must not make a library's warning a crash.
        warnings.simplefilter("default")
        try:
            results = run_with(config, folder, _kept_reference().start if is_kept else Worker)
        except InputError:
            raise
        except ConformanceError as error:
            raise AssertionError(f"Could not be judged: {error}\nReports: {folder}") from None
    if results.verdict != "pass":
        raise AssertionError(_failure(results, folder))
    for text in (*results.notes, *results.cautions):
        _warn(log_safe(text))
    return results


def _config_of(engine: Any, model: PathName, cases: Any, settings: dict[str, Any]) -> Config:
    own = {"targets", "models", "file", "name"}
    known = [each.name for each in dataclasses.fields(Config) if each.name not in own]
    for name in (name for name in settings if name not in known):
        remedy = suggest(name, known)
        if name in (each.name for each in dataclasses.fields(Policy)):
            remedy = f"Pass policy=Policy({name}=...)."
        elif name in (each.name for each in dataclasses.fields(Target)):
            remedy = f"Pass Target(engine=..., {name}=...) as the engine."
        raise InputError(f"assert_conforms: {name!r} is not a setting that it takes. {remedy}")
    target = engine if isinstance(engine, Target) else Target(engine=engine)
    # These would fall back on defaults, and so test something that the caller did not mean.
    if engine is None or not cases:
        raise InputError(f"assert_conforms: there {'is no engine' if cases else 'are no cases'}.")
    sources = (cases,) if isinstance(cases, str | os.PathLike) else tuple(cases)
    return Config(cases=sources, model=model, targets=(target,), **settings)  # type: ignore[arg-type]


def _own_folder(parent: Path) -> Path:
    """Take a folder under `parent` that no other call of this session, in any process, has taken.

    The folder is named after the running test and its file. An earlier session's folder is taken
    again, so that reports do not pile up.
    """
    test = os.environ.get("PYTEST_CURRENT_TEST", "run").rsplit(" (", 1)[0]
    file, _, function = test.partition("::")
    name = file_name(f"{Path(file).stem}.{function.replace('::', '.')}").strip(".-") or "run"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with FileLock(parent / ".lock"):
            folders = (parent / (f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))
            folder = next(each for each in folders if not _is_taken(each))
            folder.mkdir(exist_ok=True)
            (folder / _TAKEN).write_text(_session(), "utf-8")
    except OSError as error:
        raise InputError(f"out: {parent}: {error.strerror}. Give a folder to write to.") from None
    return folder


def _session() -> str:
    """Return an id that all processes of this session of tests share."""
    return os.environ.get("PYTEST_XDIST_TESTRUNUID") or f"{os.getpid()}-{_IMPORTED}"


def _is_taken(folder: Path) -> bool:
    """Return whether this session has used the folder, or another one that runs beside it."""
    if not (mark := folder / _TAKEN).exists():
        return folder.exists()
    is_recent = any(each.stat().st_mtime > _IMPORTED for each in (mark, folder))
    return is_recent or mark.read_text("utf-8") == _session() or is_claimed(folder)


@functools.cache
def _kept_reference() -> KeptWorkers:
    logs = tempfile.TemporaryDirectory(prefix="mm-conformance-")
    workers = KeptWorkers(Path(logs.name), ("reference",))
    atexit.register(logs.cleanup)
    atexit.register(workers.close)
    return workers


def _failure(results: Results, folder: Path) -> str:
    """Return the terminal's account of the run, with the verdict and the finding first."""
    start = opening(results)
    lines = [results.headline, *([f"{start.where.rstrip('.')}."] if start else [])]
    lines += [f"Report: {folder / 'report.html'}", *closing_lines(results, folder)]
    if any(" --" in line and not line.lstrip().startswith("Repeat:") for line in lines):
        lines.append(_FLAGS_AS_SETTINGS)
    return "\n".join(map(log_safe, lines))


def _warn(text: str) -> None:
    """Issue a warning at the caller of `assert_conforms`, even if warnings are set to be errors."""
    try:
        warnings.warn(text, ConformanceWarning, stacklevel=3)
    except ConformanceWarning:
        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.warn(text, ConformanceWarning, stacklevel=3)
