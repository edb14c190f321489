"""Says exactly which weights and which code a result came from."""

import functools
import hashlib
import time
from pathlib import Path

import mm_conformance.engines
from mm_conformance.codec import digest
from mm_conformance.engines.registry import Adapter
from mm_conformance.run.cache import Cache

_FOLDER_PREFIX = "sha256:"
_SETTLED_SECONDS = 2
_SHARED_CODE = ("greedy.py", "profiles.*", "prompting.py", "scoring.py", "transformers/*.py")


def folder_identity(model: str, cache: Cache) -> str | None:
    """A hash of every file in a model's folder, or None if the model is no folder."""
    folder = Path(model)
    if not folder.is_dir():
        return None
    files = {
        path.relative_to(folder).as_posix(): path
        for path in folder.rglob("*")
        if path.is_file()
        and not any(p.startswith((".", "__pycache__")) for p in path.relative_to(folder).parts)
    }
    return _FOLDER_PREFIX + digest({name: _remembered_hash(files[name], cache) for name in files})


def hub_commit(identity: str | None) -> str | None:
    return None if identity is None or identity.startswith(_FOLDER_PREFIX) else identity


@functools.cache
def code_identity(adapter: Adapter) -> str:
    """The source of the adapter and of what it builds on, which a version number could miss."""
    engines = Path(mm_conformance.engines.__file__).parent
    files = {path for pattern in _SHARED_CODE for path in engines.glob(pattern)}
    if adapter.module.startswith(f"{mm_conformance.engines.__name__}."):
        stack = adapter.module.split(".")[2]
        files.update(engines.glob(f"{stack}.py"), engines.glob(f"{stack}/*.py"))
    elif adapter.location:
        location = Path(adapter.location)
        files.update(location.parent.rglob("*.py") if location.stem == "__init__" else [location])
    return digest([adapter.module, adapter.attribute, sorted(map(file_hash, files))])


def file_hash(path: Path) -> str:
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            hasher.update(block)
    return hasher.hexdigest()


def _remembered_hash(path: Path, cache: Cache) -> str:
    """No program can change a file and keep its `ctime`."""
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
