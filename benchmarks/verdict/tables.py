"""The benchmark's results as markdown."""

import math
from collections.abc import Iterable, Mapping, Sequence

from benchmarks.verdict.catalogue import Fault
from benchmarks.verdict.ledger import Finished
from benchmarks.verdict.outcomes import CHECKS, Outcome
from benchmarks.verdict.runs import Run

Pairs = Sequence[tuple[Run, Outcome]]


_OPENING = """\
# Each run of the fault benchmark

`python -m benchmarks.verdict` writes this page. [The manual](../../docs/fault-benchmark.md) has the
totals and the method. A ratio is a request's error divided by its noise floor. Bold type marks a
diagnosis that is missing or wrong."""
_LEGENDS = {
    "faults": "## Faults\n\nThe ratio is the median of all requests, and is `nan` if some logprobs "
    "were not numbers. For each\ncheck, the table counts the cases that fail, among those that the "
    "fault touches.",
    "healthy": "## Healthy variants\n\nThe table has the median ratio and the largest. For each "
    "check, it counts the requests that fail.",
    "sweeps": "## Weakened faults\n\nThe true RoPE base is 100,000 and the true filter is Lanczos. "
    "The other strengths are factors. A run\nthat fails with no failing case has a common bias.",
    "modules": "## Faults in one module, or behind one setting\n\nThe seconds are those of the "
    "whole diagnosis, on one core.",
    "foreign": "## Healthy engines with other kernels than PyTorch's\n\nThe columns are those of "
    "the healthy variants above.",
    "experts": "## Mixtures of experts\n\nEach answer is judged twice: with its routing replayed, "
    "and as a black box. vLLM's CPU build reports\nno routing, so it is a black box in both "
    "columns. For a fault, a cell has the cases that fail and the\nverdict. For a healthy variant, "
    "it has the median ratio, the largest, the requests that fail, and\nthe verdict.\n\n"
    "The variants named `granite` run Granite 3.1 1B-A400M, with its real weights. So do the first "
    "three\nfaults of the tuning half, and the first four of the held-out half. The other models "
    "are miniatures:\nQwen3-MoE with 1 or 2 of 16 experts, a LLaVA with 2 of 16 (`pictures`), and "
    "GLM-4-MoE with groups, a\nbias and a shared expert (`grouped`).",
}


def page(runs: Sequence[Run], finished: Mapping[str, Finished]) -> str:
    """Return a markdown page with a row for each finished run, which names the other runs too."""
    tables = {"faults": _faults, "healthy": _healthy, "sweeps": _sweeps, "modules": _modules}
    tables |= {"foreign": _healthy, "experts": lambda pairs: _experts(pairs, finished)}
    parts = [_OPENING]
    for group, legend in _LEGENDS.items():
        parts += legend, tables[group](_pairs(runs, finished, group))
        if missing := [r.name for r in runs if r.group == group and r.name not in finished]:
            parts.append(f"Not run: {', '.join(missing)}.")
    return "\n\n".join(parts) + "\n"


def totals(runs: Sequence[Run], finished: Mapping[str, Finished]) -> str:
    """Return the tables that sum up the faults, the healthy variants and the faults in modules."""
    faults, healthy, modules = (_pairs(runs, finished, g) for g in ("faults", "healthy", "modules"))
    planted = [pair for pair in modules if _fault(pair[0]).plant]
    return "\n\n".join([_verdicts(faults, healthy), _diagnoses(faults), _diagnoses(planted)])


def _pairs(runs: Sequence[Run], finished: Mapping[str, Finished], group: str) -> Pairs:
    own = (run for run in runs if run.group == group and run.name in finished)
    return [(run, finished[run.name].outcome) for run in own]


def interval(hits: int, count: int) -> tuple[float, float]:
    """Clopper and Pearson's, at 95%."""

    def rate_at_which(at_most: int, probability: float) -> float:
        low, high = 0.0, 1.0
        for _ in range(40):
            p = (low + high) / 2
            logs = (
                math.log(math.comb(count, n)) + n * math.log(p) + (count - n) * math.log1p(-p)
                for n in range(at_most + 1)
            )
            low, high = (p, high) if sum(map(math.exp, logs)) > probability else (low, p)
        return low

    return rate_at_which(hits - 1, 0.975), rate_at_which(hits, 0.025)


def _verdicts(faults: Pairs, healthy: Pairs) -> str:
    rows = []
    for half in dict.fromkeys(run.part for run, _ in (*faults, *healthy)):
        broken = [outcome for run, outcome in faults if run.part == half]
        correct = [outcome for run, outcome in healthy if run.part == half]
        for check in CHECKS:
            cases = [case in o.failing(check) for o in broken for case in o.touched]
            caught = [_is_red(outcome, check) for outcome in broken]
            runs = [_is_red(outcome, check) for outcome in correct]
            alarms = _false_alarms(correct, check)
            rows.append([half, check, *map(_share, (caught, cases, alarms)), _count(runs)])
    every = _false_alarms([outcome for _, outcome in healthy], CHECKS[0])
    rows.append(["both", CHECKS[0], "", "", _share(every), ""])
    head = "Half", "Check", "Faults caught", "Touched cases that fail", "Healthy requests that fail"
    return _table((*head, "Healthy runs that fail"), rows)


def _diagnoses(faults: Pairs) -> str:
    rows = []
    for half in dict.fromkeys(run.part for run, _ in faults):
        own = [(_fault(run), outcome) for run, outcome in faults if run.part == half]
        stages = [outcome.stage == fault.stage for fault, outcome in own]
        causes = [fault.cause in outcome.causes for fault, outcome in own if fault.cause]
        wrong = [bool(set(outcome.causes) - {fault.cause}) for fault, outcome in own]
        layers = [_is_right(fault, o) for fault, o in own if fault.module]
        astray = [bool(o.modules) and not _is_right(fault, o) for fault, o in own]
        settings = [bool({*o.settings} - {*fault.settings}) for fault, o in own]
        in_time = [not outcome.is_out_of_time for _, outcome in own]
        shares = stages, causes, wrong, layers, astray, settings, in_time
        rows.append([half, *map(_share, shares)])
    head = "Half", "Right stage", "Right cause", "Wrong cause", "Right layer", "Wrong module"
    return _table((*head, "Wrong setting", "Within the default time"), rows)


def _is_right(fault: Fault, outcome: Outcome) -> bool:
    return bool(outcome.modules) and all(
        f"{name}.".startswith(f"{fault.module}.") for name in outcome.modules
    )


def _module(fault: Fault, outcome: Outcome) -> str:
    names = ", ".join(name.removeprefix("model.") for name in outcome.modules)
    if not names:
        return "**missed**" if fault.module else ""
    return names if _is_right(fault, outcome) else f"**{names}**"


def _modules(pairs: Pairs) -> str:
    rows = [
        [
            *(run.part, run.entry.name, run.entry.engine, outcome.stage or ""),
            _module(_fault(run), outcome),
            ", ".join(outcome.settings) or ("**missed**" if _fault(run).settings else ""),
            f"{outcome.diagnosis_seconds:.0f}",
        ]
        for run, outcome in pairs
    ]
    head = "Half", "Fault", "Engine", "Stage", "Module", "Setting", "Seconds"
    return _table(head, rows)


def _faults(faults: Pairs) -> str:
    rows = []
    for run, outcome in faults:
        fault = _fault(run)
        named = outcome.stage or "missed"
        stage = fault.stage + ("" if named == fault.stage else f" (**{named}**)")
        cause = ", ".join(outcome.causes) or ("**missed**" if fault.cause else "")
        name = [run.part, fault.name, f"{outcome.median_ratio:.3g}"]
        found = stage, cause, _module(fault, outcome), ", ".join(outcome.settings)
        rows.append([*name, *(_cases(outcome, check) for check in CHECKS), *found])
    head = "Half", "Fault", "Ratio", *CHECKS
    return _table((*head, "Stage (found)", "Cause", "Module", "Setting"), rows)


def _healthy(healthy: Pairs) -> str:
    rows = []
    for run, outcome in healthy:
        alarms = [sum(_false_alarms([outcome], check)) for check in CHECKS]
        ratios = f"{outcome.median_ratio:.2f}", f"{outcome.largest_ratio:.2f}"
        verdict = outcome.verdict
        rows.append([run.part, run.entry.name, len(outcome.requests), *ratios, verdict, *alarms])
    return _table(("Half", "Variant", "Requests", "Ratio", "Largest", "Verdict", *CHECKS), rows)


def _sweeps(sweeps: Pairs) -> str:
    rows = [
        [
            *(run.part, run.entry.name, f"{outcome.median_ratio:.3g}"),
            *(_cases(outcome, CHECKS[0]), outcome.verdict),
        ]
        for run, outcome in sweeps
    ]
    return _table(("Planting", "Strength", "Ratio", "Cases that fail", "Verdict"), rows)


def _experts(pairs: Pairs, finished: Mapping[str, Finished]) -> str:
    faults, healthy = [], []
    for run, told in pairs:
        untold = finished[run.name].as_black_box
        assert untold
        name, ways = [run.part, run.entry.name], (told, untold)
        verdicts = [outcome.verdict for outcome in ways]
        if isinstance(run.entry, Fault):
            cases = (f"{_cases(o, CHECKS[0])}, {v}" for o, v in zip(ways, verdicts, strict=True))
            faults.append([*name, f"{told.median_ratio:.3g}", *cases, told.stage])
            continue
        cells = (
            f"{o.median_ratio:.2f}, {o.largest_ratio:.2f}, "
            f"{sum(_false_alarms([o], CHECKS[0]))}, {verdict}"
            for o, verdict in zip(ways, verdicts, strict=True)
        )
        healthy.append([*name, len(told.requests), *cells])
    ways = "Replayed", "Black box"
    return "\n\n".join(
        [
            _table(("Half", "Fault", "Ratio", *ways, "Stage"), faults),
            _table(("Half", "Variant", "Requests", *ways), healthy),
        ]
    )


def _fault(run: Run) -> Fault:
    assert isinstance(run.entry, Fault)
    return run.entry


def _is_red(outcome: Outcome, check: str) -> bool:
    return outcome.verdict == "fail" if check == CHECKS[0] else bool(outcome.failing(check))


def _false_alarms(outcomes: Iterable[Outcome], check: str) -> list[bool]:
    alarms: dict[str, bool] = {}
    for request in (request for outcome in outcomes for request in outcome.requests):
        alarms[request.key] = alarms.get(request.key, False) or check in request.failed_checks
    return list(alarms.values())


def _cases(outcome: Outcome, check: str) -> str:
    return _count([case in outcome.failing(check) for case in outcome.touched])


def _count(flags: Sequence[bool]) -> str:
    return f"{sum(flags)}/{len(flags)}"


def _share(flags: Sequence[bool]) -> str:
    low, high = interval(sum(flags), len(flags))
    digits = 1 if high < 0.1 else 0
    return f"{_count(flags)} ({low:.{digits}%} to {high:.{digits}%})"


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
