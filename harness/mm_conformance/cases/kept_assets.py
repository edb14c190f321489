"""Announces downloads of assets, and keeps the copies that `fetch` makes for offline runs."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from mm_conformance.media.formats import MediaError
from mm_conformance.storage.atomic import write_atomically

FETCHED = "fetched"
"""The cache's subfolder for the assets that `fetch` has downloaded. It is never pruned."""


@dataclass(frozen=True)
class Downloads:
    """How the present command treats downloads of assets."""

    say: Callable[[str], None] = lambda _: None
    """The function that prints a line for the user."""
    keeps: bool = False
    """Whether a copy of each asset is kept for later runs."""
    kept: set[Path] = field(default_factory=set)
    """The copies that this command has kept."""


_PRESENT = ContextVar[Downloads]("downloads")


@contextlib.contextmanager
def downloading(say: Callable[[str], None], *, keeps: bool = False) -> Iterator[Downloads]:
    """Announce each asset's download through `say`, wherever cases are read in the `with` block."""
    token = _PRESENT.set(downloads := Downloads(say, keeps))
    try:
        yield downloads
    finally:
        _PRESENT.reset(token)


def present_downloads() -> Downloads:
    return _PRESENT.get(Downloads())


def copy_of(url: str, cache: Path) -> Path:
    """Return the path at which `fetch` keeps the asset at `url`, whether or not it is there."""
    return cache / FETCHED / hashlib.sha256(url.encode(errors="surrogatepass")).hexdigest()


def keep(content: bytes, copy: Path) -> None:
    """Write an asset's copy if the command is `fetch`, or if an older copy is there already.

    Only `fetch` raises `MediaError` if that fails, since a run has the asset anyway.
    """
    downloads = present_downloads()
    try:
        if downloads.keeps or (copy.exists() and copy.read_bytes() != content):
            copy.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(copy, content)
            downloads.kept.add(copy)
    except OSError as error:
        if downloads.keeps:
            problem = f"{copy.parent}: {error.strerror}. Give another --cache-dir."
            raise MediaError(problem) from None
