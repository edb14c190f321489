"""Tells the files that a run wrote from a user's files of the same name, by how they begin."""

import re
from pathlib import Path

from mm_conformance.errors import InputError

_HEAD_BYTES = 1024
_RECORDING_START = b'{"entry":"header"'
_SIGNATURES = {
    "results.json": rb'\s*\{\s*"format":\s*\d+,\s*"verdict":',
    "junit.xml": rb'<\?xml[^>]*>\s*<testsuites name="mm-conformance"',
    "summary.md": rb"## mm-conformance: ",
    "report.html": rb'(?s).*<meta name="generator" content="mm-conformance ',
    "recording.jsonl": rb'\{\s*"entry":\s*"header"',
}


def is_run_output(path: Path) -> bool:
    """Return whether a file is a report or a recording that mm-conformance wrote.

    The file is judged by its name, such as `results.json`, and by its first bytes. A file of such a
    name also counts if it is empty, holds only `{}`, or is a recording that a kill or a full disk
    cut off within its first bytes.
    """
    name = "recording.jsonl" if path.match("recording*.jsonl") else path.name
    if name not in _SIGNATURES or not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    is_empty = head.strip() == b"{}" or _RECORDING_START.startswith(head)
    return is_empty or re.match(_SIGNATURES[name], head) is not None


def refuse_to_overwrite(out: Path) -> None:
    """Raise `InputError` if a file in `out` is named as a report or recording, but no run wrote it.

    A run would overwrite that file.
    """
    for path in (out / name for name in _SIGNATURES):
        if path.exists() and not is_run_output(path):
            raise InputError(
                f"--out: {path} was not written by mm-conformance, and a run would overwrite it. "
                "Give another folder, or move that file."
            )
