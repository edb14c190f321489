"""Holds random sequences of commands and edits to two oracles: `python -m benchmarks.sequences`.

One oracle is a cold, uninterrupted run. The other is the engine's own count of its answers. To try
another release, put its `harness` folder in PYTHONPATH.
"""

import sys
import tempfile
from collections import Counter

import click

from testbed.sequences.machine import Machine
from testbed.sequences.world import State

_STEPS_SHOWN = 4


@click.command(help=__doc__)
@click.option("--steps", default=2000, help="Commands and edits.")
@click.option("--seed", default=1)
def main(steps: int, seed: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(folder, seed).walk(steps)
    for wrong in machine.wrong:
        click.echo(f"Command {wrong.step}, {wrong.kind}. The last commands were:")
        for words, code, state in machine.history[: wrong.step + 1][-_STEPS_SHOWN:]:
            edits = {n: value for n, value in vars(state).items() if value != getattr(State, n)}
            click.echo(f"  {words}: exit {code}, with {edits}")
    codes = ", ".join(f"{n} with {code}" for code, n in sorted(Counter(machine.codes).items()))
    click.echo(f"{machine.steps} steps, {len(machine.wrong)} wrong. Commands that exited: {codes}.")
    sys.exit(bool(machine.wrong))


if __name__ == "__main__":
    main()
