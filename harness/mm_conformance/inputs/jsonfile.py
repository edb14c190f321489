"""Reads JSON that may have comments and trailing commas, and says where and why a file is bad."""

import codecs
import json
import math
import re
from pathlib import Path
from typing import Any

from mm_conformance.errors import InputError
from mm_conformance.inputs import limits

# An unclosed string matches too: a search that started again at each quote would take hours.
_STRING = r'"[^"\\]*(?:\\[\s\S]?[^"\\]*)*"?'
_STRING_OR_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*[\s\S]*?(?:\*/|\Z)")
_STRING_OR_TRAILING_COMMA = re.compile(rf"({_STRING})|(?<=[^\s,\[{{])\s*,(?=\s*[\]}}])")
_STRUCTURE = re.compile(rf"({_STRING})(\s*:)?|[\[\]{{}}]|NaN|Infinity|```")
_ESCAPE = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})|(\\)')
_LIKE_A_WORD = re.compile(r"\\[bfnrt][A-Za-z]{1,20}")
_LIKE_LATEX = re.compile(
    r"\\(frac|forall|beta|begin|binom|boxed|bmod|bf|theta|times|nabla|rightarrow)(?![A-Za-z])"
    r"|\\(bar|text|textbf)\{"
)
_PATH_FIELDS = ('"asset"', '"each_asset"', '"path"')
_PACKED = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ": "xz",
    b"BZh": "bzip2",
    b"PK\x03\x04": "zip",
    b"PAR1": "Parquet",
}
_LINES_REMEDY = "If it has a request on each line, name it .jsonl."


def read_json(path: Path) -> Any:
    """Read a JSON file in UTF-8, UTF-16 or UTF-32, which may have comments and trailing commas.

    A backslash that starts no JSON escape is taken literally. Raise `InputError` if the file is
    missing, malformed, too large or too deeply nested, or if an object repeats a key.
    """
    return _parse(path, _read_text(path))


def depth_of(data: Any) -> int:
    """Count how deeply lists and objects are nested.

    A plain value has depth 0, and a flat list has depth 1. This does not recurse, so any depth is
    safe.
    """
    depth, level = 0, [data]
    while holders := [each for each in level if isinstance(each, dict | list)]:
        level = [x for each in holders for x in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return depth


def refuse_packed(path: Path, start: bytes) -> None:
    """Raise `InputError` if a file's first bytes, `start`, show a compressed or a Parquet file.

    The compressed formats that it knows are gzip, zstd, xz, bzip2 and zip.
    """
    if name := next((name for sign, name in _PACKED.items() if start.startswith(sign)), None):
        raise InputError(
            f"{path}: this is a {name} file. Unpack it. Requests that are packed with gzip are "
            "read as they are, from a file that is named .jsonl.gz."
        )


def _read_text(path: Path) -> str:
    try:
        if not path.is_file():
            raise InputError(f"{path}: there is no such file. Check the path.")
        with path.open("rb") as file:
            raw = file.read(limits.JSON_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Make the file readable.") from None
    refuse_packed(path, raw)
    if len(raw) > limits.JSON_BYTES:
        raise InputError(
            f"{path}: larger than the limit of {limits.JSON_BYTES} bytes. Split it. {_LINES_REMEDY}"
        )
    try:
        text = raw.decode(json.detect_encoding(raw)).lstrip(codecs.BOM_UTF8.decode())
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line}: not Unicode text. Save it as UTF-8.") from None
    # DOS tools end a text file with Ctrl-Z.
    return re.sub(r"\r\n?", "\n", text).rstrip("\x1a")


def _parse(path: Path, text: str) -> Any:
    text = _STRING_OR_COMMENT.sub(_blank_unless_string, text)
    text = _STRING_OR_TRAILING_COMMA.sub(_blank_unless_string, text)
    if not text.strip():
        raise InputError(f"{path}: the file holds no JSON. Fill it in, or remove it.")
    _refuse_ambiguous_escapes(path, text)
    # A backslash that starts no escape is meant literally, as in a Windows path.
    text = _ESCAPE.sub(lambda match: "\\\\" if match[1] else match[0], text)
    try:
        _check_structure(text)
        data = json.loads(text, parse_float=_finite, strict=False)
        json.dumps(data, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        if error.msg == "Extra data" and text[error.pos] == "{":
            raise InputError(
                f"{path}: {place}: a second object begins, as in JSON lines, and a .json file "
                f"holds one. {_LINES_REMEDY} Otherwise give each case its own file."
            ) from None
        raise InputError(f"{path}: {place}: {error.msg}. Correct the JSON there.") from None
    except UnicodeEncodeError:
        raise InputError(f"{path}: a \\u escape is half a character. Remove it.") from None
    except ValueError as error:
        raise InputError(f"{path}: {error!s:.80}. Use an ordinary number.") from None
    return data


def _refuse_ambiguous_escapes(path: Path, text: str) -> None:
    r"""Raise `InputError` if a JSON escape in the text may be meant as a literal backslash.

    JSON reads `\times` as a tab and `imes`. Such a word is refused if the file shows that its
    author does not double backslashes: it has an invalid escape such as `\alpha`, or a well-known
    LaTeX command such as `\frac`. An asset's path is never ambiguous, since no file's name holds a
    control character.
    """
    field, has_literal, doubtful = "", False, list[tuple[int, str]]()
    for token in _STRUCTURE.finditer(text):
        field = token[1] if token[2] else "" if token[0] == "}" else field
        for escape in () if field in _PATH_FIELDS else _ESCAPE.finditer(text, *token.span()):
            has_literal = has_literal or bool(escape[1] or _LIKE_LATEX.match(text, escape.start()))
            if word := _LIKE_A_WORD.match(text, escape.start()):
                doubtful.append((word.start(), word[0]))
    if has_literal and doubtful:
        position, word_text = doubtful[0]
        line = text.count("\n", 0, position) + 1
        raise InputError(
            f"{path}: line {line}: {word_text} is ambiguous. JSON reads {word_text[:2]} as a "
            "control character, but this file seems to use its backslashes literally. Double each "
            f"literal backslash, as in \\{word_text}."
        )


def _blank_unless_string(match: re.Match[str]) -> str:
    """Return a matched JSON string as it is, and a matched comment or trailing comma as spaces.

    Line breaks stay, so that later text keeps its line and column.
    """
    return match[1] or re.sub(r"[^\n]", " ", match[0])


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _check_structure(text: str) -> None:
    open_keys: list[set[str]] = []
    for match in _STRUCTURE.finditer(text):
        if match[0] in ("[", "{"):
            open_keys.append(set())
            if len(open_keys) > limits.JSON_DEPTH:
                message = f"nested deeper than the limit of {limits.JSON_DEPTH}"
                raise json.JSONDecodeError(message, text, match.start())
        elif match[0] in ("]", "}"):
            del open_keys[-1:]
        elif not match[1]:
            problem = "a Markdown fence" if match[0] == "```" else "not a finite number"
            raise json.JSONDecodeError(f"{match[0]} is {problem}", text, match.start())
        elif match[2] and open_keys:
            key = json.loads(match[1], strict=False)
            if key in open_keys[-1]:
                message = f"{key!r} is given twice"
                raise json.JSONDecodeError(message, text, match.start())
            open_keys[-1].add(key)
