"""The reference cache: one .npz file for each key, with no pickles and no index to corrupt."""

import contextlib
import io
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mm_conformance.storage.atomic import write_atomically

FORMAT = 1
ASSETS = "assets"
"""The folder, beside that of the entries, which keeps downloads under their hashes."""
_ABANDONED_SECONDS = 3600
_BULKY = "bulky"


class Cache:
    """Only ever a shortcut: whatever goes wrong with it is a miss."""

    def __init__(self, folder: Path, megabytes: int) -> None:
        self.folder = folder / f"v{FORMAT}"
        self._most_bytes = megabytes << 20
        self.write_error: str | None = None

    def get(self, key: str, *, is_bulky: bool = False) -> dict[str, Any] | None:
        path = self._path(key, is_bulky)
        try:
            # The archive's checksums catch a damaged entry, and the key a misplaced one.
            with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as archive:
                arrays = dict(archive)
            stored = json.loads(arrays.pop("json").tobytes())
            if stored["key"] != key:
                return None
            values = {**stored["values"], **arrays}
        except Exception:  # zipfile, zlib, NumPy and json each have their own.
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return values

    def put(self, key: str, values: Mapping[str, Any], *, is_bulky: bool = False) -> None:
        """Bulky entries get half of the room at most, so that they do not crowd out the scores."""
        arrays: dict[str, Any] = {n: v for n, v in values.items() if isinstance(v, np.ndarray)}
        plain = {name: value for name, value in values.items() if name not in arrays}
        text = json.dumps({"key": key, "values": plain}).encode()
        buffer = io.BytesIO()
        np.savez(buffer, json=np.frombuffer(text, np.uint8), **arrays)
        try:
            (path := self._path(key, is_bulky)).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, buffer.getvalue())
        except OSError as error:
            self.write_error = f"{self.folder}: {error.strerror}"

    def prune(self) -> None:
        """Drops the least recently used entries over the limit, and what killed jobs left."""
        assets = [*self.folder.parent.glob(f"{ASSETS}/{'[0-9a-f]' * 64}")]
        self._prune([*self.folder.glob(f"{_BULKY}/*"), *assets], self._most_bytes // 2)
        self._prune([*self.folder.glob("*/*"), *assets], self._most_bytes)

    def _prune(self, paths: list[Path], most_bytes: int) -> None:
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

    def _path(self, key: str, is_bulky: bool) -> Path:
        return self.folder / (_BULKY if is_bulky else key[:2]) / f"{key}.npz"
