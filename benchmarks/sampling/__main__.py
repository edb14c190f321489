"""Runs the sampling benchmark: `python -m benchmarks.sampling [PATTERN]...`.

Each finished run is a line of the ledger, and is not run again. Delete a line to run it again.
"""

import functools
from pathlib import Path

import click

from benchmarks.resumable import RESULTS, perform_missing
from benchmarks.sampling import faults, healthy, held_out, more_faults, parameter_faults, simulation
from benchmarks.sampling.runs import perform
from benchmarks.sampling.tables import tables

GROUPS = {
    "healthy": healthy.HEALTHY,
    "tuning": (*faults.FAULTS, *more_faults.FAULTS, *parameter_faults.FAULTS),
    "held-out": held_out.FAULTS,
}


@click.command(help=__doc__)
@click.argument("patterns", nargs=-1)
@click.option("--work", type=Path, default=Path("benchmarks/work/sampling"), help="For all files.")
@click.option("--ledger", type=Path, default=RESULTS / "sampling.jsonl")
def main(patterns: tuple[str, ...], work: Path, ledger: Path) -> None:
    work = work.absolute()
    runs = {
        f"{group}/{run.name}": functools.partial(perform, run, work)
        for group, own in GROUPS.items()
        for run in own
    }
    simulations = {
        "simulation/false-alarms": simulation.false_alarms,
        "simulation/tokens-needed": simulation.tokens_needed,
    }
    rows = perform_missing(runs | simulations, patterns, work, ledger)
    ledger.with_suffix(".md").write_text(tables(GROUPS, rows))


if __name__ == "__main__":
    main()
