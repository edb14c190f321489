"""Hashes a model's files, to tell exactly which model a result came from."""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path

from mm_conformance.protocol.codec import digest
from mm_conformance.protocol.commands import Snapshot
from mm_conformance.recording.manifest import WRITTEN
from mm_conformance.storage.cache import Cache
from mm_conformance.storage.own_files import is_run_output
from mm_conformance.worker.capacity import usable_cores
from mm_conformance.worker.client import WorkerError

_FOLDER_PREFIX = "sha256:"
_SETTLED_SECONDS = 2
# The names of files that would change a model if they were added to its folder.
_MODEL_FILE_NAME = re.compile(
    r"[^/]*(config\.json|index\.json|\.jinja|\.safetensors)|tokenizer[^/]*"
)
_LOGS = (".log", ".out")


@dataclass(frozen=True)
class ModelFiles:
    """The hash of each file of a model on this machine, at one moment."""

    model: str
    """The path of the model's folder or single file."""
    hashes: dict[str, str]
    """The SHA-256 of each file, by the file's path relative to the model."""

    @property
    def identity(self) -> str:
        """One hash over all of the model's files, with the prefix `sha256:`."""
        return _FOLDER_PREFIX + digest(self.hashes)


class RememberedFiles:
    """Remembers the hashes of each model's files as a run first saw them, to check for changes."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._by_model: dict[str, ModelFiles | None] = {}

    def of_model(self, model: str) -> ModelFiles | None:
        """Return the model's file hashes as first seen, or None if `model` is no local path."""
        if model not in self._by_model:
            self._by_model[model] = _hash_model(model, self._cache)
        return self._by_model[model]

    def of_lora(self, name: str | None, call: Callable[[Snapshot], str]) -> ModelFiles | None:
        """Return the hashes of the files of the LoRA adapter `name`, or None if `name` is empty.

        An adapter on the hub is first downloaded by the worker to which `call` sends commands.
        Raise `WorkerError` if the adapter cannot be fetched.
        """
        if not name:
            return None
        try:
            return self.of_model(name) or self.of_model(call(Snapshot(name, None)))
        except WorkerError as error:
            problem = (
                f"--lora: {name} is not a folder, and cannot be fetched from the Hugging Face hub. "
                "Check its name."
            )
            raise (error if error.kind == "timeout" else WorkerError("usage", problem)) from None

    def changed_file(self, files: ModelFiles) -> str | None:
        """Return the path of a file that has changed or gone since `files` were hashed, or None.

        Logs do not count. A new file counts only if it is named like a config, template, tokenizer
        or weights file, since an engine may add files of its own to the folder.
        """
        now = _hash_model(files.model, self._cache)
        changed = set(files.hashes.items()) ^ set(now.hashes.items() if now else ())
        names = sorted(
            name
            for name, _ in changed
            if (
                not name.endswith(_LOGS)
                if name in files.hashes
                else _MODEL_FILE_NAME.fullmatch(name)
            )
        )
        return str(Path(files.model, names[0])) if names else None


def _hash_model(model: str, cache: Cache) -> ModelFiles | None:
    """Hash each of the model's files. Return None if `model` is neither a folder nor a file."""
    if not os.path.exists(model):  # noqa: PTH110 (never raises)
        return None
    files = list(_files(Path(model), {cache.folder.parent.resolve()}))
    names = (path.relative_to(model).as_posix() for path in files)
    # A ThreadPool's threads are daemons, so an interrupted run does not wait for a large file.
    with ThreadPool(2 * usable_cores()) as threads:
        hashes = threads.map(lambda path: _remembered_hash(path, cache), files, chunksize=1)
    return ModelFiles(model, dict(zip(names, hashes, strict=True)))


def changed_under_way(what: str) -> WorkerError:
    """Return the error to raise when the file or code named `what` has changed during the run."""
    return WorkerError("usage", f"{what} changed while the run was under way. Run again.")


def hub_commit(identity: str | None) -> str | None:
    """Return a model's identity if it is a commit on the hub, and None if it is a hash of files."""
    return None if identity is None or identity.startswith(_FOLDER_PREFIX) else identity


def file_hash(path: Path) -> str:
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            hasher.update(block)
    return hasher.hexdigest()


def hashes_of(paths: Mapping[str, str]) -> dict[str, str]:
    """Return the hash of each file that a worker has read, under the same names as in `paths`.

    An empty path stands for a file that the worker wrote itself, and gives `WRITTEN`. A missing
    file gives an empty string.
    """
    return {
        name: WRITTEN if not path else file_hash(Path(path)) if Path(path).is_file() else ""
        for name, path in paths.items()
    }


def _files(path: Path, seen: set[Path]) -> Iterator[Path]:
    """Yield the model's files under `path`, following links but skipping the folders in `seen`.

    Each folder that is entered is added to `seen`. Hidden files are left out. So is a run's output,
    which may lie in a model's folder.
    """
    if (
        path.is_file()
        and not is_run_output(path)
        and not path.match("weights-" + "?" * 64 + ".npz")
    ):
        yield path
    elif path.is_dir() and path.resolve() not in seen:
        seen.add(path.resolve())
        is_out = is_run_output(path / "results.json")
        for child in sorted(path.iterdir()):
            if not child.name.startswith((".", "__pycache__")) and not (
                is_out and child.name.endswith("logs")
            ):
                yield from _files(child, seen)


def _remembered_hash(path: Path, cache: Cache) -> str:
    """Return the file's SHA-256, which is cached if the file is over 1 MiB and not just written.

    A cached hash is used while the file's inode, size and times are unchanged. That is safe because
    no program can change a file and keep its `ctime`.
    """
    status = path.stat()
    marks = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    key = digest(["file", str(path.resolve()), marks])
    if known := cache.get(key):
        return str(known["sha256"])
    found = file_hash(path)
    # Within one tick of the clock, a second write would leave the same marks.
    if time.time() - status.st_ctime > _SETTLED_SECONDS and status.st_size > 1 << 20:
        cache.put(key, {"sha256": found})
    return found
