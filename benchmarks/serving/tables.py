"""Writes the rows of the serving benchmark's ledger as markdown tables."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.resumable import Row, section
from benchmarks.serving.targets import Run
from mm_conformance.judge.serving.notes import ranges

_TITLES = {
    "vllm": "Healthy vLLM",
    "cost": "The cost of a longer schedule, with an empty cache",
    "foreign": "Healthy engines on foreign kernels",
    "tuning": "Tuning faults, with which `stress` was built",
    "held-out": "Held-out faults, which a model planted without reading how `stress` works",
}
_HEALTHY = (
    *("Run", "Model", "Settings", "Requests", "Verdict", "Nearest to its limit", "Batch sizes"),
    *("Cancelled in prefill, in decode", "The engine counts"),
)
_FAULTS = (
    *("Fault", "What it does", "Verdict", "Requests that went wrong", "Shrunk to", "Should be"),
    *("Condition found", "Diagnosis, s"),
)
_COST = (
    *("Run", "Verdict", "Nearest to its limit", "Distinct answers", "Reference, s"),
    *("The harness's CPU time, ms a request", "All time but idle gaps, ms a request"),
    "The harness's peak memory, MB",
)


def tables(groups: Mapping[str, Sequence[Run]], rows: Mapping[str, Row]) -> str:
    lines = ["# The serving benchmark", "", "`python -m benchmarks.serving` writes this page."]
    for group, runs in groups.items():
        has_faults = group in ("tuning", "held-out")
        head, cells = (_FAULTS, _fault) if has_faults else (_HEALTHY, _healthy)
        if group == "cost":
            head, cells = _COST, _cost
        table = (cells(run, rows[run.name]) for run in runs if run.name in rows)
        lines += section(_TITLES[group], head, table, [r.name for r in runs if r.name not in rows])
    return "\n".join(lines) + "\n"


def _healthy(run: Run, row: Row) -> Iterator[str]:
    met = row["conditions"]
    model = Path(run.model).name if "/" in run.model else f"a miniature {run.model}"
    yield from (run.name, f"{model}, {run.layers} layers" if run.layers else model, run.what)
    yield from (f"{row['requests']:,}", row["verdict"], f"{row['nearest_to_limit']:.0%}")
    yield ranges(met["batch_sizes"])
    yield f"{met['cancelled_in_prefill']}, {met['cancelled_in_decode']}"
    counts = met["engine_counts"].items()
    yield ", ".join(
        f"{n:,.0f} {name.replace('_', ' ')}" for name, n in counts if n and name != "steps"
    )


def _cost(run: Run, row: Row) -> Iterator[str]:
    seconds, scale = row["seconds"], 1000 / row["requests"]
    yield from (run.name, row["verdict"], f"{row['nearest_to_limit']:.0%}")
    yield from (str(row["distinct_answers"]), f"{seconds['reference']:.1f}")
    yield f"{seconds['harness'] * scale:.1f}"
    yield from (f"{(seconds['all'] - seconds['idle']) * scale:.1f}", str(row["megabytes"]))


def _fault(run: Run, row: Row) -> Iterator[str]:
    yield from (run.name, run.what, row["verdict"], f"{row['went_wrong']} of {row['requests']:,}")
    yield from (str(row["shrunk_to"] or ""), str(run.needs or "rare"), row["condition"])
    yield f"{row['seconds']['diagnosis']:.0f}"
