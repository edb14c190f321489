"""Reads a JSONL file a line at a time, giving each line an id that other lines do not affect."""

import contextlib
import gzip
import hashlib
import json
import sqlite3
import unicodedata
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

from mm_conformance.cases.discovery import CaseFile, Line, check_link
from mm_conformance.errors import InputError
from mm_conformance.inputs import limits
from mm_conformance.inputs.jsonfile import depth_of, refuse_packed
from mm_conformance.storage.redaction import without_url_credentials

_ID_DIGITS, _LONGEST_ID = 12, 200


def lines_of(file: CaseFile) -> Iterator[CaseFile]:
    """Yield a `CaseFile` for each line of a JSONL file, skipping repeats of an earlier line.

    A line's id is the file's id, a slash, and the line's `custom_id` or else a hash of its content.
    A broken line is yielded too, with the reason in its `line.problem`. So is a line that reuses a
    `custom_id` for other content. A file that is unreadable or empty raises `InputError`.
    """
    check_link(file.path, file.allowed)
    # The ids seen so far are kept on disk, so that memory does not grow with the file.
    with contextlib.closing(sqlite3.connect("")) as seen:
        seen.execute("CREATE TABLE seen (id TEXT PRIMARY KEY, content TEXT, line INTEGER)")
        for number, text in _numbered_lines(file):
            try:
                data, name, content = _parsed(text)
            except ValueError as error:
                broken = Line(number, problem=str(error))
                yield replace(file, id=f"{file.id}/line-{number}", line=broken)
                continue
            first = seen.execute("SELECT content, line FROM seen WHERE id = ?", [name]).fetchone()
            if first is None:
                seen.execute("INSERT INTO seen VALUES (?, ?, ?)", [name, content, number])
                yield replace(file, id=f"{file.id}/{name}", line=Line(number, data))
            elif first[0] != content:
                problem = (
                    f"custom_id: line {first[1]} has {name!r} too. Give each line a different "
                    "custom_id."
                )
                yield replace(file, id=f"{file.id}/{name}", line=Line(number, problem=problem))


def _numbered_lines(file: CaseFile) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line of the file that is not blank.

    A `.gz` file is unpacked. Raise `InputError` if the file is unreadable or empty, or if a line is
    too long.
    """
    is_empty = True
    opened: Any = gzip.open if file.path.suffix.lower() == ".gz" else open
    try:
        with opened(file.path, "rb") as raw:
            start = raw.read(8)
        refuse_packed(file.path, start)
        encoding = json.detect_encoding(start)
        with opened(file.path, "rt", encoding=encoding, errors="surrogateescape") as source:
            for number, line in enumerate(iter(lambda: source.readline(limits.LINE_BYTES), ""), 1):
                if len(line) == limits.LINE_BYTES:
                    raise InputError(
                        f"{file.path}: line {number}: over the limit of {limits.LINE_BYTES} bytes. "
                        "Give its media as paths."
                    )
                # Files that were joined with `cat` have a byte-order mark in their midst.
                if text := line.strip().strip("\ufeff\x1a"):
                    is_empty = False
                    yield number, text
    except UnicodeError:
        raise InputError(f"{file.path}: not Unicode text. Save it as UTF-8.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(
            f"{file.path}: this is not a complete gzip file. Copy it again, or name it .jsonl if "
            "it is not compressed."
        ) from None
    except OSError as error:
        raise InputError(f"{file.path}: {error.strerror}. Make the file readable.") from None
    if is_empty:
        raise InputError(f"{file.path}: it holds no request. Write one on each line.")


def _parsed(text: str) -> tuple[dict[str, Any], str, str]:
    """Parse a JSONL line into its object, its name within the file, and a hash of its content.

    The name is the line's `custom_id`, or else the start of the hash. If a `custom_id` holds a
    URL's credentials, they are masked, and the start of the hash goes in front. A broken line
    raises ValueError with a message for the user.
    """
    try:
        data = _DECODER.decode(text)
        if depth_of(data) > limits.LINE_DEPTH:
            raise RecursionError
        content = hashlib.sha256(json.dumps(data, ensure_ascii=False).encode()).hexdigest()
    except json.JSONDecodeError as error:
        raise ValueError(
            f"column {error.colno}: {error.msg}. Write one whole JSON object on each line."
        ) from None
    except UnicodeEncodeError:
        raise ValueError("not Unicode text. Save it as UTF-8, with whole \\u escapes.") from None
    except RecursionError:
        raise ValueError(f"it is nested deeper than {limits.LINE_DEPTH}. Flatten it.") from None
    if not isinstance(data, dict):
        raise ValueError(
            "the line is not a JSON object. Write one request on each line, with no list around "
            "them."
        )
    name = data.get("custom_id")
    if name is None:
        return data, content[:_ID_DIGITS], content
    if not isinstance(name, str | int) or not 0 < len(str(name)) <= _LONGEST_ID:
        raise ValueError(f"custom_id: give a text of 1 to {_LONGEST_ID} characters.")
    name = unicodedata.normalize("NFC", str(name))
    # A recording would mask a URL's credentials, and then not find the case by its id.
    if (masked := without_url_credentials(name)) != name:
        name = f"{content[:_ID_DIGITS]} {masked}"
    return data, name, content


def _refuse_non_finite(text: str) -> NoReturn:
    raise ValueError(f"{text} is not a finite number. Use an ordinary one.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object from its key-value pairs, and raise ValueError if a key is repeated."""
    if len(data := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        twice = next(name for name in data if names.count(name) > 1)
        raise ValueError(f"{twice!r:.60} is given twice. Remove one of the two.")
    return data


_DECODER = json.JSONDecoder(parse_constant=_refuse_non_finite, object_pairs_hook=_without_repeats)
