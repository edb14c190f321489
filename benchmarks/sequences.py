"""Holds random sequences of commands and edits to fresh runs: `python -m benchmarks.sequences`.

To try another release, put its `harness` folder in PYTHONPATH.
"""

import sys
import tempfile
from collections import Counter

import click

from tests.manifest.sequences import Machine


@click.command(help=__doc__)
@click.option("--steps", default=600, help="Commands and edits.")
@click.option("--seed", default=1)
def main(steps: int, seed: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(folder, seed).walk(steps)
    for wrong, count in Counter(machine.wrong).most_common():
        after = f" after an edit to: {', '.join(wrong.changed)}" * bool(wrong.changed)
        click.echo(f"{count} times, {wrong.kind}: {wrong.command}{after}")
    codes = ", ".join(f"{n} with {code}" for code, n in sorted(Counter(machine.codes).items()))
    click.echo(f"{machine.steps} steps, {len(machine.wrong)} wrong. Commands that exited: {codes}.")
    sys.exit(bool(machine.wrong))


if __name__ == "__main__":
    main()
