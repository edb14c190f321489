"""Writes the rows of the sampling benchmark's ledger as markdown tables."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.resumable import Row, section
from benchmarks.sampling.runs import Run, is_explained

_TITLES = {
    "healthy": "Healthy engines",
    "tuning": "Tuning faults, with which `@sampling` was built",
    "held-out": "Held-out faults, which a model planted without reading how `@sampling` works",
}
_HEALTHY = (
    *(
        "Run",
        "Model",
        "Settings",
        "Verdict",
        "Skipped",
        "Random tokens",
        "Shows a temperature off by",
    ),
    *("The model's nearest to its limit", "Drafts accepted", "Target, s", "Reference, s"),
)
_FAULTS = "Fault", "What it does", "Verdict", "Stage", "First finding", "Right explanation"


def tables(groups: Mapping[str, Sequence[Run]], rows: Mapping[str, Row]) -> str:
    lines = ["# The sampling benchmark", "", "`python -m benchmarks.sampling` writes this page."]
    for group, runs in groups.items():
        head, cells = (_HEALTHY, _healthy) if group == "healthy" else (_FAULTS, _fault)
        table = (cells(run, rows[run.name]) for run in runs if run.name in rows)
        lines += section(_TITLES[group], head, table, [r.name for r in runs if r.name not in rows])
    if row := rows.get("false-alarms"):
        head = "Runs", "Tokens a run", "Distributions", "Alarms", "Probability on forbidden tokens"
        head += ("Highest winnings in a case, and in a run", "Their limits")
        numbers = (f"{row[name]:,}" for name in ("runs", "tokens", "distributions", "alarms"))
        pairs = (", ".join(map(str, row[name])) for name in ("highest_winnings", "limits"))
        lines += section(
            "Simulated healthy runs", head, [[*numbers, f"{row['forbidden_mass']:g}", *pairs]], ()
        )
    if row := rows.get("tokens-needed"):
        needed = ((name, f"{n:,}" if n else "over 20,000") for name, n in row["needed"].items())
        lines += section("Tokens to catch a fault 95 times in 100", ("Fault", "Tokens"), needed, ())
    return "\n".join(lines) + "\n"


def _healthy(run: Run, row: Row) -> Iterator[str]:
    yield from (run.name, Path(run.model).name, run.what, row["verdict"])
    yield ", ".join(name.removeprefix("sampling/") for name in row["skipped"])
    yield from (f"{row['tokens']:,}", f"{row['visible']}%", f"{row['nearest_to_limit']:.0%}")
    yield f"{row['accepted']:,} of {row['drafted']:,}" if row["drafted"] else ""
    yield from (f"{row['seconds'][phase]:.0f}" for phase in ("target", "reference"))


def _fault(run: Run, row: Row) -> Iterator[str]:
    yield from (run.name, run.what, row["verdict"], row["stage"] or "")
    yield " ".join("".join(row["findings"][:1]).replace("|", " ").split())
    yield "yes" if is_explained(run, row) else "no"
