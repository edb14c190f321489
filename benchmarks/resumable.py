"""Carries out a benchmark's runs, and keeps each finished one as a line of a ledger.

A run that is in the ledger is not run again. So a benchmark can be resumed, on another machine too,
and several processes can share it.
"""

import json
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import click
from filelock import FileLock, Timeout

Row = Mapping[str, Any]
RESULTS = Path(__file__).parent / "results"


def perform_missing(
    runs: Mapping[str, Callable[[], Row]], patterns: Sequence[str], work: Path, ledger: Path
) -> dict[str, Row]:
    """Perform the runs that match a pattern and are not in the ledger, and return all its rows.

    `runs` has a function for each run, by its group, a slash and its name. The rows are by name.
    """
    work.mkdir(parents=True, exist_ok=True)
    for path in (path for each in patterns or ("*",) for path in runs if fnmatchcase(path, each)):
        name = path.partition("/")[2]
        try:
            with FileLock(work / f"{name}.lock", timeout=0):
                if name not in _rows(ledger):
                    click.echo(f"== {path}")
                    row = {"name": name, "commit": last_commit(), **runs[path]()}
                    with ledger.open("a") as file:
                        file.write(json.dumps(row) + "\n")
        except Timeout:  # Another process has this run.
            continue
    return _rows(ledger)


def section(
    title: str, head: Sequence[str], rows: Iterable[Iterable[str]], missing: Sequence[str]
) -> Iterator[str]:
    """Yield the markdown lines of a titled table, and name the runs that are `missing` from it."""
    yield from ("", f"## {title}", "")
    yield from (f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))
    if missing:
        yield from ("", f"Not run: {', '.join(missing)}.")


def _rows(ledger: Path) -> dict[str, Row]:
    lines = ledger.read_text().splitlines() if ledger.exists() else []
    return {row["name"]: row for row in map(json.loads, lines)}


def last_commit() -> str:
    """Return the short hash of the commit that is checked out."""
    words = ["git", "rev-parse", "--short", "HEAD"]
    return subprocess.check_output(words, cwd=Path(__file__).parent, text=True).strip()
