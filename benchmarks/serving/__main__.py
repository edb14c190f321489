"""Runs the serving benchmark: `python -m benchmarks.serving [PATTERN]...`.

Each finished run is a line of the ledger, and is not run again. So the benchmark can be resumed, on
another machine too, and several processes can share it. Delete a line to run it again.
"""

import json
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import click
from filelock import FileLock, Timeout

from benchmarks.serving import faults, fresh_faults, healthy
from benchmarks.serving.running import perform
from benchmarks.serving.tables import tables

_RESULTS = Path(__file__).parents[1] / "results"
GROUPS = {
    "vllm": healthy.VLLM,
    "cost": healthy.COST,
    "foreign": healthy.FOREIGN,
    "faults": faults.FAULTS,
    "fresh-faults": fresh_faults.FAULTS,
}


def _rows(ledger: Path) -> dict[str, dict[str, Any]]:
    lines = ledger.read_text().splitlines() if ledger.exists() else []
    return {row["name"]: row for row in map(json.loads, lines)}


@click.command(help=__doc__)
@click.argument("patterns", nargs=-1)
@click.option("--work", type=Path, default=Path("benchmarks/work/serving"), help="For all files.")
@click.option("--ledger", type=Path, default=_RESULTS / "serving.jsonl")
def main(patterns: tuple[str, ...], work: Path, ledger: Path) -> None:
    work = work.absolute()
    work.mkdir(parents=True, exist_ok=True)
    everything = [(group, run) for group, runs in GROUPS.items() for run in runs]
    for pattern in patterns or ("*",):
        for group, run in (e for e in everything if fnmatchcase(f"{e[0]}/{e[1].name}", pattern)):
            try:
                with FileLock(work / f"{run.name}.lock", timeout=0):
                    if run.name not in _rows(ledger):
                        click.echo(f"== {group}/{run.name}")
                        row = perform(run, work, is_cold=group == "cost")
                        with ledger.open("a") as file:
                            file.write(json.dumps(row) + "\n")
            except Timeout:  # Another process has this run.
                continue
    ledger.with_suffix(".md").write_text(tables(GROUPS, _rows(ledger)))


if __name__ == "__main__":
    main()
