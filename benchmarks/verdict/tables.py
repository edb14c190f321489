"""The benchmark's results as markdown."""

import math
from collections.abc import Iterable, Mapping, Sequence

from benchmarks.verdict.catalogue import Fault
from benchmarks.verdict.ledger import Finished
from benchmarks.verdict.outcomes import CHECKS, Outcome
from benchmarks.verdict.runs import Run

Pairs = Sequence[tuple[Run, Outcome]]


def markdown(runs: Sequence[Run], finished: Mapping[str, Finished]) -> str:
    pairs = [(run, finished[run.name].outcome) for run in runs if run.name in finished]
    faults, healthy, sweeps, experts, foreign, modules = (
        [pair for pair in pairs if pair[0].group == group]
        for group in ("faults", "healthy", "sweeps", "experts", "foreign", "modules")
    )
    tables = _totals(faults, healthy), _faults(faults), _healthy(healthy), _sweeps(sweeps)
    others = _experts(experts, finished), _healthy(foreign), _modules(modules)
    return "\n\n".join([*tables, *others])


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


def _totals(faults: Pairs, healthy: Pairs) -> str:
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
    return _table((*head, "Healthy runs that fail"), rows) + "\n\n" + _diagnoses(faults)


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
    return _diagnoses([p for p in pairs if _fault(p[0]).plant]) + "\n\n" + _table(head, rows)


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
