"""Several models' results as one run's. Each case's id begins with its model's name."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from mm_conformance.judge.verdicts import CaseResult, Results
from mm_conformance.reports.context import Context
from mm_conformance.reports.tested import Tested


def joined(parts: Mapping[str, tuple[Results, Context]]) -> tuple[Results, Context]:
    runs = {name: results for name, (results, _) in parts.items()}
    contexts = {name: context for name, (_, context) in parts.items()}
    return _results(runs), _context(contexts)


def _results(runs: Mapping[str, Results]) -> Results:
    seconds = dict.fromkeys((phase for run in runs.values() for phase in run.seconds), 0.0)
    for run in runs.values():
        seconds |= {phase: seconds[phase] + more for phase, more in run.seconds.items()}
    each = runs.items()
    return Results(
        tuple(_named(name, case) for name, run in each for case in run.cases),
        tuple(
            replace(p, text=f"{name}: {p.text}", model=name)
            for name, run in each
            for p in run.problems
        ),
        tuple(dict.fromkeys(target for run in runs.values() for target in run.targets)),
        tuple(
            replace(
                f,
                text=f"{name}: {f.text}",
                cases=tuple(f"{name}/{c}" for c in f.cases),
                example=_named(name, f.example),
            )
            for name, run in each
            for f in run.findings
        ),
        _told_once({name: run.notes for name, run in each}),
        all(run.complete for run in runs.values()),
        seconds,
        tuple(f"{name}/{case}" for name, run in each for case in run.excluded),
        next((run.shard for run in runs.values() if run.shard), None),
        {name: run.verdict for name, run in each},
        _told_once({name: run.loosened for name, run in each}),
    )


def _told_once(by_model: Mapping[str, tuple[str, ...]]) -> tuple[str, ...]:
    """Put the model's name before each sentence, unless all models have that sentence."""
    counts = Counter(text for texts in by_model.values() for text in {*texts})
    named = (
        text if counts[text] == len(by_model) else f"{name}: {text}"
        for name, texts in by_model.items()
        for text in texts
    )
    return tuple(dict.fromkeys(named))


def _named(model: str, case: CaseResult) -> CaseResult:
    return replace(case, id=f"{model}/{case.id}", model=model)


def _context(parts: Mapping[str, Context]) -> Context:
    tested = [part.tested for part in parts.values()]
    return Context(
        targets=tuple(side for part in parts.values() for side in part.targets),
        tested=Tested(
            tuple(dict.fromkeys(commit for each in tested for commit in each.commits)),
            tuple(dict.fromkeys(package for each in tested for package in each.packages)),
            tuple(dict.fromkeys(caution for each in tested for caution in each.cautions)),
            any(each.is_set_up for each in tested),
        ),
        parts=dict(parts),
    )
