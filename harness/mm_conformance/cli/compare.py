"""The `compare` command."""

import sys
from pathlib import Path

import click

_RUN = click.Path(path_type=Path)


@click.command()
@click.argument("old", type=_RUN)
@click.argument("new", type=_RUN)
@click.option("--exact", is_flag=True, help="Exit 1 if any token, logprob or case differs at all.")
def compare(old: Path, new: Path, exact: bool) -> None:
    """Say what has got worse, better or slower between two runs. Needs no model.

    OLD and NEW are recordings, or their folders. Exits 0 if NEW is no worse, 1 if it is worse, and
    2 if they cannot be compared.

    \b
    Example:
      mm-conformance compare yesterday mm-conformance-out
    """
    from mm_conformance.comparison.verdict import compare_runs
    from mm_conformance.reports.escape import one_line
    from mm_conformance.reports.progress import Progress

    comparison, progress = compare_runs(old, new, exact=exact), Progress(sys.stdout)
    for line in comparison.lines:
        progress.say("  " * line.startswith(" ") + one_line(line.lstrip()))
    progress.say(comparison.headline, label="fail" if comparison.is_worse else "pass")
    sys.exit(int(comparison.is_worse))
