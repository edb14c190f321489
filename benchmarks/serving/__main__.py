"""Runs the serving benchmark: `python -m benchmarks.serving [PATTERN]...`.

Each finished run is a line of the ledger, and is not run again. Delete a line to run it again.
"""

import functools
from pathlib import Path

import click

from benchmarks.resumable import RESULTS, perform_missing
from benchmarks.serving import block_faults, faults, healthy, held_out, more_faults
from benchmarks.serving.running import perform
from benchmarks.serving.tables import tables

GROUPS = {
    "vllm": healthy.VLLM,
    "cost": healthy.COST,
    "foreign": healthy.FOREIGN,
    "tuning": (*faults.FAULTS, *more_faults.FAULTS, *block_faults.FAULTS),
    "held-out": held_out.FAULTS,
}


@click.command(help=__doc__)
@click.argument("patterns", nargs=-1)
@click.option("--work", type=Path, default=Path("benchmarks/work/serving"), help="For all files.")
@click.option("--ledger", type=Path, default=RESULTS / "serving.jsonl")
def main(patterns: tuple[str, ...], work: Path, ledger: Path) -> None:
    work = work.absolute()
    runs = {
        f"{group}/{run.name}": functools.partial(perform, run, work, is_cold=group == "cost")
        for group, own in GROUPS.items()
        for run in own
    }
    rows = perform_missing(runs, patterns, work, ledger)
    ledger.with_suffix(".md").write_text(tables(GROUPS, rows))


if __name__ == "__main__":
    main()
