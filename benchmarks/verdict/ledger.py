"""The outcomes of finished runs, a line each.

The tables need nothing else, so another machine can go on from this file alone.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from benchmarks.verdict.outcomes import Outcome
from mm_conformance.protocol.codec import from_data, json_leaf, to_data


@dataclass(frozen=True)
class Finished:
    name: str
    commit: str
    cpu: str
    """The vector instructions of the CPU that ran it, such as `AVX2`."""
    outcome: Outcome
    as_black_box: Outcome | None = None
    """For a mixture of experts: the same answers, scored without their routing."""


def read(path: Path) -> dict[str, Finished]:
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    runs = (from_data(Finished, json.loads(line)) for line in lines)
    return {run.name: run for run in runs}


def append(path: Path, run: Finished) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(to_data(run, json_leaf), separators=(",", ":")) + "\n")
