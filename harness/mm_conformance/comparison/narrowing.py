"""Applies the flags with which `compare` looks at only a part of both runs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from mm_conformance.cases.suite import selects
from mm_conformance.errors import InputError
from mm_conformance.results.case import CaseResult
from mm_conformance.results.run import Results


@dataclass(frozen=True)
class Narrowing:
    """The values of the flags, such as `--only`, that restrict `compare` to some of the cases.

    Each field is named after its flag, and selects cases as that flag does in `run`.
    """

    only: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    tag: tuple[str, ...] = ()
    only_model: tuple[str, ...] = ()
    target: tuple[str, ...] = ()


def narrowed(runs: Sequence[Results], flags: Narrowing) -> list[Results]:
    """Return the part of each run that the flags select.

    Raise `InputError` if the value of a flag fits no case of any of the runs.
    """
    cases = [case for run in runs for case in run.cases]
    ids = _ids_of(cases)
    for flag, values in vars(flags).items():
        for value in values:
            if not any(_fits(flag, value, case, ids) for case in cases):
                raise InputError(
                    f"--{flag.replace('_', '-')}: {value!r} fits no case of either run."
                )
    return [part_of(run, flags, ids) for run in runs]


def part_of(run: Results, flags: Narrowing, ids: Collection[str] = ()) -> Results:
    """Return the run with only the cases, problems and `tested.models` that the flags select.

    The findings, notes and verdicts by model stay those of the whole run. A pattern that is among
    the case ids in `ids` selects only that case, and is no wildcard. An incomplete run counts as
    complete if the selected part has no problem and no unfinished case.
    """
    if flags == Narrowing():
        return run
    chosen = tuple(
        case
        for case in run.cases
        if all(
            any(_fits(flag, value, case, ids) for value in values) != (flag == "exclude")
            for flag, values in vars(flags).items()
            if values
        )
    )
    problems = tuple(
        problem
        for problem in run.problems
        if problem.model in (None, *(flags.only_model or [problem.model]))
        and problem.target in (None, *(flags.target or [problem.target]))
    )
    models = {n: m for n, m in run.tested.models.items() if n in (flags.only_model or [n])}
    return replace(
        run,
        cases=chosen,
        problems=problems,
        complete=run.complete or (not problems and not any(case.awaits for case in chosen)),
        tested=replace(run.tested, models=models),
    )


def _ids_of(cases: Sequence[CaseResult]) -> set[str]:
    return {name for case in cases for name in (case.id, case.own_id)}


def _fits(flag: str, value: str, case: CaseResult, ids: Collection[str]) -> bool:
    if flag in ("only", "exclude"):
        return selects(value, case.id, ids) or selects(value, case.own_id, ids)
    return value in (
        case.tags if flag == "tag" else [case.model if flag == "only_model" else case.target]
    )
