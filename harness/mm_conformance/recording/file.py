"""Appends to recording.jsonl a line at a time, and reads it back a case at a time."""

import array
import functools
import itertools
import json
import os
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import TypeVar

from mm_conformance.cases.model import Case
from mm_conformance.errors import ConformanceError, InputError
from mm_conformance.protocol.codec import MalformedError, from_data, json_leaf, to_data
from mm_conformance.recording import FILE_NAME as FILE_NAME
from mm_conformance.recording import migration
from mm_conformance.recording.entries import (
    ENTRY_TYPES,
    FORMAT,
    CaseEntry,
    Entry,
    Header,
    Planned,
    Preview,
    ReferenceLoaded,
    RunEntry,
    Served,
    TargetLoaded,
)
from mm_conformance.recording.manifest import Manifest, of_reference_versions
from mm_conformance.recording.masking import without_secrets
from mm_conformance.recording.several import folders_in

T = TypeVar("T")

_NAMES = {kind: name for name, kind in ENTRY_TYPES.items()}
# Matches the start of a case's or a preview's line, so that indexing need not parse the rest.
_START = re.compile(rb'\{"entry":"(\w+)","(case|key)":"([ !#-\[\]-~]*)",')
_BURST_START = b'{"entry":"served",'
_RECENT_ENTRIES = 128


@dataclass(frozen=True)
class _Place:
    line: int
    offset: int
    size: int


class Recording:
    """A recording file, open for reading and appending.

    The entries about the run as a whole stay in memory. The entries of cases, bursts and
    previews are large, so they are read from the file when they are needed.
    """

    def __init__(self, path: Path, secrets: Sequence[str] = ()) -> None:
        self.path, self._secrets = path, secrets
        self._run_entries: list[RunEntry] = []
        self._cases: dict[str, list[_Place]] = defaultdict(list)
        self._previews: dict[str, _Place] = {}
        # The line, offset and size of each burst. A long schedule has millions, so they are packed.
        self._bursts = array.array("q")
        self._lines = self._end = 0
        self._is_migrated = False
        self._appending = threading.Lock()
        # Recent entries are cached, since scoring, judging and each report read a case again.
        self._entry_at = functools.lru_cache(_RECENT_ENTRIES)(self._read_one)

    @classmethod
    def create(cls, path: Path, header: Header, secrets: Sequence[str] = ()) -> "Recording":
        path.unlink(missing_ok=True)
        recording = cls(path, secrets)
        recording.append(header)
        return recording

    @classmethod
    def open(cls, path: Path, secrets: Sequence[str] = ()) -> "Recording":
        """Open an existing recording, given its file or its folder.

        A last line that was only partly written is ignored. A recording of format 1 is upgraded in
        memory. `secrets` are masked in whatever is written later. Raise `InputError` if the file
        cannot be read, is no valid recording, or only lists several models.
        """
        recording = cls(path / FILE_NAME if path.is_dir() else path, secrets)
        if folders := folders_in(path):
            raise InputError(
                f"{recording.path}: it lists the recordings of several models. Give the recording "
                f"of one model, such as {next(iter(folders.values()))}."
            )
        try:
            with recording.path.open("rb") as file:
                for line in file:
                    if line.endswith(b"\n") or _is_json(line):
                        recording._index(line)
        except OSError as error:
            raise InputError(f"{recording.path}: {error.strerror}. Give a {FILE_NAME}.") from None
        if len(recording.of_type(Header)) != 1:
            raise InputError(
                f"{recording.path}: a recording has exactly one header. Give a {FILE_NAME} as "
                "`run` or `record` wrote it, and join several with `merge`."
            )
        if recording._is_migrated:
            upgraded = migration.upgraded_run(recording._run_entries, recording.entries_of)
            recording._run_entries = list(upgraded)
        return recording

    @property
    def header(self) -> Header:
        return next(entry for entry in self._run_entries if isinstance(entry, Header))

    @property
    def manifest(self) -> Manifest:
        """The header's manifest, joined with the manifest of each engine that has loaded since."""
        whole = self.header.manifest
        for target in self.of_type(TargetLoaded):
            whole |= target.manifest
        for reference in self.of_type(ReferenceLoaded):
            whole |= of_reference_versions(reference.info) | reference.manifest
        return whole

    def show_requests(self, shows: bool) -> None:
        """Set the header's `show_requests`, which lets results quote requests from JSONL files.

        Only the header in memory changes, and the file stays as it is.
        """
        header, place = self.header, self._run_entries.index(self.header)
        config = replace(header.config, show_requests=shows)
        self._run_entries[place] = replace(header, config=config)

    def of_type(self, kind: type[T]) -> list[T]:
        """Return the entries of this type among those about the run as a whole, in order.

        For a type of a case's entry, such as `Answered`, or for `Preview`, the list is empty.
        """
        return [entry for entry in self._run_entries if isinstance(entry, kind)]

    def entries_of(self, case_id: str) -> list[CaseEntry]:
        entries = self._read(self._places_of(case_id))
        return [entry for entry in entries if isinstance(entry, CaseEntry)]

    def case(self, case_id: str) -> Case | None:
        first = next(self._read(self._places_of(case_id)[:1]), None)
        return first.content if isinstance(first, Planned) else None

    def served(self, target: str | None = None) -> Iterator[tuple[int, Served]]:
        """Yield the bursts that a target has served, or with None those of all targets, in order.

        Each comes with the position from which `burst_at` reads it again.
        """
        for position in range(len(self._bursts) // 3):
            if target in (None, (served := self.burst_at(position)).target):
                yield position, served

    def burst_at(self, position: int) -> Served:
        entry = self._read_one(_Place(*self._bursts[3 * position : 3 * position + 3]))
        assert isinstance(entry, Served)
        return entry

    def has_preview(self, key: str) -> bool:
        return key in self._previews

    def preview(self, key: str) -> Preview:
        entry = next(self._read([self._previews[key]])) if key in self._previews else None
        return entry if isinstance(entry, Preview) else Preview(key, ())

    def all_entries(self) -> Iterator[Entry]:
        yield from self._run_entries
        for places in (*self._cases.values(), self._previews.values()):
            yield from self._read(places)
        yield from (served for _, served in self.served())

    def append(self, *entries: Entry) -> None:
        lines = [_line(entry, self._secrets) for entry in entries]
        with self._appending:
            try:
                self._write_at_end(b"".join(lines))
            except OSError as error:
                raise ConformanceError(
                    f"{self.path}: {error.strerror}. Make room there, and go on with --resume."
                ) from None
            for line in lines:
                self._index(line)

    def write_copy(
        self, path: Path, header: Header, keeps: Callable[[Entry], bool] | None = None
    ) -> None:
        """Write a copy to `path`, with another header and only the entries that `keeps` accepts.

        If `keeps` is None, all entries are copied.
        """
        with path.open("wb") as copy:
            copy.write(_line(header, self._secrets))
            copy.writelines(self._lines_to_copy(keeps))

    def _lines_to_copy(self, keeps: Callable[[Entry], bool] | None) -> Iterator[bytes]:
        """Yield the lines after the header that `keeps` accepts, or all of them if it is None.

        The lines are copied byte for byte, unless the recording was upgraded from an older format.
        """

        def is_kept(entry: Entry) -> bool:
            return not isinstance(entry, Header) and (keeps is None or keeps(entry))

        if self._is_migrated:
            yield from (_line(each, self._secrets) for each in filter(is_kept, self.all_entries()))
            return
        with self.path.open("rb") as source:
            for number, line in enumerate(itertools.islice(source, self._lines), 1):
                needs_no_look = keeps is None and _START.match(line)
                if line.strip() and (
                    needs_no_look or is_kept(self._parse(line, _Place(number, 0, 0)))
                ):
                    yield line.rstrip(b"\n") + b"\n"

    def _places_of(self, case_id: str) -> list[_Place]:
        return self._cases.get(case_id, [])

    def _write_at_end(self, lines: bytes) -> None:
        """Write after the last whole line, over any partial line left by a kill or a full disk."""
        with os.fdopen(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            file.truncate(self._end)
            file.seek(max(0, self._end - 1))
            missing = b"\n" if self._end and file.read(1) != b"\n" else b""
            file.write(missing + lines)
        self._end += len(missing)

    def _index(self, line: bytes) -> None:
        place = _Place(self._lines + 1, self._end, len(line))
        # The end moves first, so that after an interruption no indexed line can be overwritten.
        self._lines, self._end = place.line, place.offset + place.size
        if match := _START.match(line):
            self._remember_place(match[1] == b"preview", match[3].decode(), place)
        elif line.startswith(_BURST_START):
            self._bursts.extend(astuple(place))
        elif line.strip():
            entry = self._parse(line, place)
            if isinstance(entry, Preview):
                self._remember_place(True, entry.key, place)
            elif isinstance(entry, Served):
                self._bursts.extend(astuple(place))
            elif isinstance(entry, CaseEntry):
                self._remember_place(False, entry.case, place)
            else:
                self._run_entries.append(entry)

    def _remember_place(self, is_preview: bool, key: str, place: _Place) -> None:
        if is_preview:
            self._previews[key] = place
        else:
            self._cases[key].append(place)

    def _read(self, places: Iterable[_Place]) -> Iterator[Entry]:
        return map(self._entry_at, list(places))

    def _read_one(self, place: _Place) -> Entry:
        with self.path.open("rb", buffering=0) as file:
            return self._parse(os.pread(file.fileno(), place.size, place.offset), place)

    def _parse(self, line: bytes, place: _Place) -> Entry:
        try:
            data = json.loads(line)
            if not isinstance(data, dict) or str(data.get("entry")) not in ENTRY_TYPES:
                raise MalformedError("this line is not an entry of a recording")
            kind = ENTRY_TYPES[data.pop("entry")]
            if kind is Header:
                self._read_format(data.get("format"))
            if self._is_migrated:
                return migration.upgraded_entry(from_data(kind, migration.upgraded_fields(data)))
            return from_data(kind, data)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{self.path}: line {place.line}: {error!s:.200}. Copy it again, or record again."
            ) from None

    def _read_format(self, number: object) -> None:
        if number not in (1, FORMAT):
            raise InputError(
                f"{self.path}: it has format {number!r:.20}, and this release reads only formats 1 "
                f"and {FORMAT}. Upgrade mm-conformance."
            )
        self._is_migrated = number != FORMAT


def _line(entry: Entry, secrets: Sequence[str]) -> bytes:
    data = {"entry": _NAMES[type(entry)], **without_secrets(to_data(entry, json_leaf), secrets)}
    return json.dumps(data, separators=(",", ":")).encode() + b"\n"


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
