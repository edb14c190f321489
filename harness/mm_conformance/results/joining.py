"""Joins the results of several models into those of one run."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from mm_conformance.results.case import CaseResult, Finding
from mm_conformance.results.run import Results
from mm_conformance.results.tested import Provenance


def joined(runs: Mapping[str, Results]) -> Results:
    """Join the results of several models, given by name, and prefix each case's id with that name.

    Problems and findings get the model's name too, and so do the notes and cautions that not all
    models share. The times are added up.
    """
    seconds = dict.fromkeys((phase for run in runs.values() for phase in run.seconds), 0.0)
    for run in runs.values():
        seconds |= {phase: seconds[phase] + more for phase, more in run.seconds.items()}
    each = runs.items()
    return Results(
        cases=tuple(_named(name, case) for name, run in each for case in run.cases),
        problems=tuple(
            replace(problem, text=f"{name}: {problem.text}", model=name)
            for name, run in each
            for problem in run.problems
        ),
        targets=tuple(dict.fromkeys(target for run in runs.values() for target in run.targets)),
        findings=tuple(
            Finding(
                f"{name}: {finding.text}",
                tuple(f"{name}/{case_id}" for case_id in finding.cases),
                _named(name, finding.example),
            )
            for name, run in each
            for finding in run.findings
        ),
        notes=_told_once({name: run.notes for name, run in each}),
        cautions=_told_once({name: run.cautions for name, run in each}),
        complete=all(run.complete for run in runs.values()),
        seconds=seconds,
        excluded=tuple(f"{name}/{case_id}" for name, run in each for case_id in run.excluded),
        shard=next((run.shard for run in runs.values() if run.shard), None),
        models={name: run.verdict for name, run in each},
        checks={f"{name}/{t}": own for name, run in each for t, own in run.checks.items()},
        serving=tuple(replace(s, model=name) for name, run in each for s in run.serving),
        samplers=tuple(replace(s, model=name) for name, run in each for s in run.samplers),
        tested=_tested({name: run.tested for name, run in each}),
    )


def _told_once(by_model: Mapping[str, tuple[str, ...]]) -> tuple[str, ...]:
    """Merge the models' sentences into one list without duplicates.

    A sentence that not all models have is listed for each model that has it, after the model's
    name.
    """
    counts = Counter(text for texts in by_model.values() for text in {*texts})
    named = (
        text if counts[text] == len(by_model) else f"{name}: {text}"
        for name, texts in by_model.items()
        for text in texts
    )
    return tuple(dict.fromkeys(named))


def _named(model: str, case: CaseResult) -> CaseResult:
    return replace(case, id=f"{model}/{case.id}", model=model)


def _tested(parts: Mapping[str, Provenance]) -> Provenance:
    each, everything = parts.items(), parts.values()
    return Provenance(
        targets=tuple(replace(s, model_name=name) for name, p in each for s in p.targets),
        references=tuple(replace(s, model_name=name) for name, p in each for s in p.references),
        models={name: model for name, part in each for model in part.models.values()},
        settings={f"{name}: {key}": text for name, p in each for key, text in p.settings.items()},
        commits=tuple(dict.fromkeys(commit for part in everything for commit in part.commits)),
        packages=tuple(dict.fromkeys(package for part in everything for package in part.packages)),
        is_set_up=any(part.is_set_up for part in everything),
    )
