"""Runs whatever the ledger lacks, prints the totals, and writes a page with a row for each run."""

import os
import sys
import time
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path

import click
from filelock import FileLock, Timeout

from benchmarks.resumable import RESULTS
from benchmarks.verdict import ledger
from benchmarks.verdict.assets import lay_out
from benchmarks.verdict.runs import all_runs, perform
from benchmarks.verdict.tables import page, totals
from benchmarks.verdict.triggers import BUNDLED
from benchmarks.verdict.workers import Workers
from benchmarks.vllm_on_cpu import VLLM_PYTHON

_ROOT = BUNDLED.parent


@click.command()
@click.argument("patterns", nargs=-1)
@click.option("--work", type=Path, default=_ROOT / "benchmarks/work/verdict", help="For all files.")
@click.option("--ledger", "ledger_file", type=Path, default=RESULTS / "verdict.jsonl")
@click.option("--vllm-python", type=Path, default=VLLM_PYTHON)
def main(patterns: tuple[str, ...], work: Path, ledger_file: Path, vllm_python: Path) -> None:
    """PATTERNS choose runs, such as 'faults/tuning/*'. Several processes can share the work."""
    vllm_python = vllm_python.absolute()
    ledger_file = ledger_file.absolute()
    sys.path.insert(0, str(_ROOT))
    work.mkdir(parents=True, exist_ok=True)
    os.chdir(work)
    lay_out()
    runs = [run for p in patterns or ["*"] for run in all_runs() if fnmatchcase(run.name, p)]
    with closing(Workers(Path("logs"))) as workers:
        for run in runs:
            started = time.monotonic()
            try:
                with FileLock(f"locks/{run.name}", timeout=0):
                    if run.name in ledger.read(ledger_file):
                        continue
                    text, finished = perform(run, workers.start, str(vllm_python))
                    if finished:
                        ledger.append(ledger_file, finished)
            except Timeout:
                continue
            click.echo(f"{run.name} ({time.monotonic() - started:.0f} s): {text}", err=True)
    done = ledger.read(ledger_file)
    ledger_file.with_suffix(".md").write_text(page(list(all_runs()), done), "utf-8")
    click.echo(totals(runs, done))
    if missing := [run.name for run in runs if run.name not in done]:
        raise click.ClickException(f"the totals lack {', '.join(missing)}.")


main()
