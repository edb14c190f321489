"""Finds the media files ("assets") of a case inside the allowed folders, and checks them."""

import base64
import contextlib
import functools
import hashlib
import os
import re
import tempfile
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from mm_conformance.cases.discovery import is_inside, real_path
from mm_conformance.cases.download import UnreachableError, download, store_by_hash
from mm_conformance.cases.kept_assets import copy_of, keep, present_downloads
from mm_conformance.cases.model import Asset
from mm_conformance.inputs import limits
from mm_conformance.media.decode import decode, has_sound
from mm_conformance.media.formats import MediaError
from mm_conformance.protocol.query import Modality
from mm_conformance.storage.sizes import spoken_size

# In "assets\new.png", JSON has already taken the backslash and the letter for one character.
_WINDOWS_SEPARATORS = str.maketrans(
    {"\\": "/", "\b": "/b", "\f": "/f", "\n": "/n", "\r": "/r", "\t": "/t"}
)

_MOST_REMEMBERED, _SECONDS_WITH_A_COPY = 4096, 5
# The pairs of a modality and a value of `send` that cannot be combined.
_UNSENDABLE = ("video", "file"), ("audio", "embeddings")


@dataclass(frozen=True)
class _Inspection:
    """What decoding a media file has shown about the file."""

    sha256: str
    modality: Modality
    shape: tuple[int, ...]
    has_sound: bool
    notes: tuple[str, ...]


@dataclass
class AssetFinder:
    """Turns the asset entries of case files into checked `Asset` objects.

    It locates or downloads each media file, and tests that the file decodes. It remembers its
    downloads and what it learnt about each file, since many cases share an asset.
    """

    downloads: Path
    """The folder in the cache that keeps the downloads whose sha256 a case states."""
    allowed_hosts: tuple[str, ...]
    """The hosts from which assets may be downloaded even if their address is private."""
    unreachable: set[str | None] = field(default_factory=set)
    """The hosts that gave no answer, so that the copies which `fetch` has kept were used."""
    _fetched: dict[tuple[str, str | None], Path] = field(default_factory=dict)
    _inspected: dict[tuple[str, int | None, bool], _Inspection] = field(default_factory=dict)

    def find(
        self,
        entry: str | dict[str, Any],
        folder: Path,
        allowed: list[Path],
        *,
        shows_name: bool = True,
    ) -> Asset:
        """Locate or download the media that a case's `entry` names, and check that it decodes.

        The entry gives a path, a URL or a `data:` URI. A path is relative to `folder`, and must
        lead into one of the `allowed` folders. Any problem raises `MediaError`, whose message
        includes the path or URL only if `shows_name` is true.
        """
        settings: dict[str, Any] = {"path": entry} if isinstance(entry, str) else entry
        if ("path" in settings) == ("url" in settings):
            raise MediaError("give exactly one of `path` and `url`.")
        name: str = settings.get("path") or settings["url"]
        pinned = settings.get("sha256", "").lower() or None
        is_inline = name[:5].lower() == "data:"
        is_url = "url" in settings or re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", name)
        # A URL's password or query may be a credential.
        shown = re.sub(r"(?<=://)[^/]*@|\?.*", "", name) if is_url else name
        shown = name[:40].partition(",")[0] if is_inline else shown
        try:
            if is_inline:
                path = store_by_hash(_data_uri_bytes(name), Path(_scratch().name))
            else:
                path = (
                    self._fetch(name, pinned, f"{shown:.200}" if shows_name else "an asset")
                    if is_url
                    else _locate(name, folder, allowed)
                )
            num_frames, send = settings.get("num_frames"), settings.get("send", "decoded")
            track = settings.get("track")
            found = self._inspect(path, num_frames, track == "audio")
            if pinned not in (None, found.sha256):
                raise MediaError(
                    f"its sha256 is {found.sha256}, not {pinned}. Restore the file, or update "
                    "`sha256` in the case."
                )
            if num_frames and found.modality != "video":
                raise MediaError(f"this {found.modality} has no frames. Remove `num_frames`.")
            if (found.modality, send.removeprefix("own-")) in _UNSENDABLE:
                raise MediaError(f"{found.modality} cannot be sent as {send}. Remove `send`.")
            if track not in (None, found.modality):
                raise MediaError(f"this {found.modality} has no {track} track. Remove `track`.")
        except MediaError as error:
            raise MediaError(f"{shown:.200}: {error}" if shows_name else str(error)) from None
        return Asset(
            *(shown, str(path), found.sha256, found.modality, num_frames, send),
            track="audio" if track == "audio" else None,
            unheard_sound=found.has_sound and track is None,
            notes=found.notes,
        )

    def shape(self, asset: Asset) -> tuple[int, ...]:
        """Return the shape of the array that the asset decodes to, before any resizing."""
        return self._inspect(Path(asset.path), asset.num_frames, bool(asset.track)).shape

    def _fetch(self, url: str, pinned: str | None, shown: str) -> Path:
        """Return a private copy of the asset at `url`, which messages call `shown`."""
        if (url, pinned) not in self._fetched:
            if len(self._fetched) > _MOST_REMEMBERED:
                self._fetched.clear()
            # Another job may prune the cache while this one still needs the file.
            content = self._content(url, pinned, shown)
            self._fetched[url, pinned] = store_by_hash(content, Path(_scratch().name))
        return self._fetched[url, pinned]

    def _content(self, url: str, pinned: str | None, shown: str) -> bytes:
        """Return the asset at `url`, from its host or from the copy that `fetch` has kept.

        The copy serves if it has the pinned hash, or else if the host cannot be reached.
        """
        downloads, copy = present_downloads(), copy_of(url, self.downloads.parent)
        kept = read_asset(copy) if copy.is_file() else None
        if kept is not None and hashlib.sha256(kept).hexdigest() == pinned:
            keep(kept, copy)
            return kept
        spare = None if pinned or downloads.keeps else kept
        host = None if spare is None else urlsplit(url).hostname
        if spare is not None and host in self.unreachable:
            return spare

        def announce(size: int | None) -> None:
            downloads.say(f"Downloading {shown}: {spoken_size(size) if size else 'size unknown'}")

        folder = self.downloads if pinned else Path(_scratch().name)
        patience = () if spare is None else (_SECONDS_WITH_A_COPY,)
        try:
            path = download(url, pinned, folder, self.allowed_hosts, announce, *patience)
        except UnreachableError:
            if spare is None:
                raise
            self.unreachable.add(host)
            return spare
        with contextlib.suppress(OSError):
            os.utime(path)
        keep(content := read_asset(path), copy)
        return content

    def _inspect(self, path: Path, num_frames: int | None, sound_track: bool) -> _Inspection:
        key = str(path), num_frames, sound_track
        if key not in self._inspected:
            if len(self._inspected) > _MOST_REMEMBERED:
                self._inspected.clear()
            content = read_asset(path)
            media = decode(content, num_frames, sound_track=sound_track)
            self._inspected[key] = _Inspection(
                hashlib.sha256(content).hexdigest(),
                media.modality,
                media.data.shape,
                media.modality == "video" and has_sound(content),
                media.notes,
            )
        return self._inspected[key]


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Return the process's one temporary folder for inline and downloaded media.

    The folder is made on the first call, and removed when the process ends.
    """
    return tempfile.TemporaryDirectory(prefix="mm-conformance-assets-")


def read_asset(path: Path) -> bytes:
    """Return a media file's bytes. Raise `MediaError` if the file is too large or unreadable."""
    try:
        if path.stat().st_size > limits.ASSET_BYTES:
            raise MediaError(f"it is over the limit of {limits.ASSET_BYTES} bytes. Shrink it.")
        return path.read_bytes()
    except OSError as error:
        raise MediaError(f"{error.strerror}. Make the file readable.") from None


def _data_uri_bytes(uri: str) -> bytes:
    """Return the bytes that a `data:` URI holds."""
    kind, _, data = uri.partition(",")
    if not kind.lower().endswith(";base64"):
        return unquote_to_bytes(data)
    try:
        # Encoders wrap their lines, and some leave the padding out.
        bare = "".join(unquote(data).split()).rstrip("=")
        return base64.b64decode(bare + "=" * (-len(bare) % 4), b"-_", validate=True)
    except ValueError:
        raise MediaError("the data is not valid base 64. Encode the file again.") from None


def _locate(name: str, folder: Path, allowed: list[Path]) -> Path:
    """Return the real path of the file `name`, which is relative to `folder`.

    Windows separators and both Unicode spellings of accents are accepted. Raise `MediaError` if the
    file is missing or lies outside the `allowed` folders.
    """
    portable = name.translate(_WINDOWS_SEPARATORS).strip()
    # macOS stores accents as separate characters, and other systems do not.
    forms = (unicodedata.normalize("NFC", portable), unicodedata.normalize("NFD", portable))
    for spelling in (portable, *forms):
        try:
            path = real_path(folder / spelling)
            if not is_inside(path, allowed):
                raise MediaError(
                    "this leads outside the allowed folders. Move the file beside the cases, "
                    "or name its folder with --allow-path."
                )
            if path.is_file():
                return path
        except (OSError, ValueError):
            break
    raise MediaError(f"there is no such file in {folder}. Paths are relative to the case file.")
