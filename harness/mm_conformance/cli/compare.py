"""The `compare` command."""

import sys
from pathlib import Path

import click

from mm_conformance.cli import options

_RUN = click.Path(path_type=Path)


@click.command()
@click.argument("old", type=_RUN)
@click.argument("new", type=_RUN)
@click.option("--exact", is_flag=True, help="Exit 1 if any token, logprob or case differs at all.")
@click.option(
    "--only", metavar="PATTERN", multiple=True, help="Compare only cases whose id matches."
)
@click.option(
    "--exclude",
    metavar="PATTERN",
    multiple=True,
    help="Leave the cases whose id matches out of both runs.",
)
@click.option("--tag", metavar="TAG", multiple=True, help="Compare only cases with this tag.")
@click.option("--only-model", metavar="NAME", multiple=True, help="Compare only this model.")
@click.option("--target", metavar="NAME", multiple=True, help="Compare only this target.")
@options.settings("compare")
def compare(
    old: Path, new: Path, exact: bool, show_requests: bool | None, **narrowing: tuple[str, ...]
) -> None:
    """Say what has got worse, better or slower between two runs.

    OLD and NEW are recordings, or the folders that hold them. No model is needed. The command exits
    0 if NEW is no worse than OLD, and 1 if it is worse. It exits 2 if the runs cannot be compared,
    as when NEW lacks cases that OLD has.

    \b
    Example:
      mm-conformance compare yesterday mm-conformance-out
    """
    from mm_conformance.comparison.narrowing import Narrowing
    from mm_conformance.comparison.verdict import compare_runs
    from mm_conformance.reports.escape import one_line
    from mm_conformance.reports.progress import Progress
    from mm_conformance.storage.redaction import find_secrets, redact

    flags, progress = Narrowing(**narrowing), Progress(sys.stdout)
    comparison = compare_runs(old, new, flags, exact=exact, show_requests=bool(show_requests))
    secrets = find_secrets()
    for line in comparison.lines:
        indent = "  " if line.startswith(" ") else ""
        progress.say(indent + one_line(redact(line.lstrip(), secrets)))
    progress.say(comparison.headline, label="fail" if comparison.is_worse else "pass")
    sys.exit(int(comparison.is_worse))
