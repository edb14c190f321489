"""Caches the reference's results on disk: one .npz file for each key, with no pickles or index."""

import contextlib
import io
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mm_conformance.storage.atomic import write_atomically

FORMAT = 1
ASSETS = "assets"
"""The name of the cache's subfolder that keeps downloaded media, each file named by its hash."""
_ABANDONED_SECONDS = 3600

Shelf = Literal["scores", "bulky", "spare"]
"""Says how much room an entry may take, so that large entries do not crowd out the scores.

`bulky` entries share half of the limit with the downloaded media. `spare` entries save the least
time for their size. They get at most `SPARE_SHARE` of the limit, and only what nothing else needs.
"""
SPARE_SHARE = 0.25


class Cache:
    """A store on disk for the reference's results, limited to `megabytes` when it is pruned.

    The cache only saves time, so no failure of it is an error. An unreadable entry is a miss, and a
    failed write is noted in `write_error`.
    """

    def __init__(self, folder: Path, megabytes: int) -> None:
        self.folder = folder / f"v{FORMAT}"
        self._most_bytes = megabytes << 20
        self.write_error: str | None = None

    def get(self, key: str, shelf: Shelf = "scores") -> dict[str, Any] | None:
        """Return the values stored under `key`, or None if the entry is missing or damaged.

        `shelf` must be the same as when the entry was stored.
        """
        path = self._path(key, shelf)
        try:
            # The archive's checksums catch a damaged entry. The stored key catches a misplaced one.
            with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as archive:
                arrays = dict(archive)
            stored = json.loads(arrays.pop("json").tobytes())
            if stored["key"] != key:
                return None
            values = {**stored["values"], **arrays}
        except Exception:  # zipfile, zlib, NumPy and json each raise their own errors.
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return values

    def put(self, key: str, values: Mapping[str, Any], shelf: Shelf = "scores") -> None:
        """Store NumPy arrays and JSON values under `key`.

        Only `prune` enforces the size limits. A failed write is noted in `write_error`, and raises
        no error.
        """
        arrays: dict[str, Any] = {n: v for n, v in values.items() if isinstance(v, np.ndarray)}
        plain = {name: value for name, value in values.items() if name not in arrays}
        text = json.dumps({"key": key, "values": plain}).encode()
        buffer = io.BytesIO()
        np.savez(buffer, json=np.frombuffer(text, np.uint8), **arrays)
        try:
            (path := self._path(key, shelf)).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, buffer.getvalue())
        except OSError as error:
            self.write_error = f"{self.folder}: {error.strerror}"

    def prune(self) -> None:
        """Delete the least recently used entries and downloaded media beyond the size limit.

        Each `Shelf` is cut to its share. Temporary files of unfinished writes are deleted once they
        are an hour old.
        """
        assets = [*self.folder.parent.glob(f"{ASSETS}/{'[0-9a-f]' * 64}")]
        assets += self.folder.parent.glob(f"{ASSETS}/.{'[0-9a-f]' * 64}.*.tmp")
        self._prune([*self.folder.glob("bulky/*"), *assets], self._most_bytes // 2)
        others = [path for path in self.folder.glob("*/*") if path.parent.name != "spare"]
        left = self._most_bytes - self._prune([*others, *assets], self._most_bytes)
        self._prune([*self.folder.glob("spare/*")], min(left, self._most_bytes * SPARE_SHARE))

    def _prune(self, paths: list[Path], most_bytes: float) -> float:
        """Delete the oldest files beyond `most_bytes`, and return at most how many bytes stay."""
        files = []
        for path in paths:
            with contextlib.suppress(OSError):
                files.append((path.stat().st_mtime, path.stat().st_size, path))
        kept = 0
        for used, size, path in sorted(files, reverse=True):
            kept += size
            draft = path.suffix == ".tmp"
            if used < time.time() - _ABANDONED_SECONDS if draft else kept > most_bytes:
                with contextlib.suppress(OSError):
                    path.unlink()
        return min(kept, most_bytes)

    def _path(self, key: str, shelf: Shelf) -> Path:
        return self.folder / (key[:2] if shelf == "scores" else shelf) / f"{key}.npz"
