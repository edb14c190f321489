"""The flags with which `compare` looks at only a part of both runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mm_conformance.cases.suite import names
from mm_conformance.comparison.results import Case, Results
from mm_conformance.errors import InputError


@dataclass(frozen=True)
class Narrowing:
    """The fields are named as the flags are, and choose as they do in `run`."""

    only: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    tag: tuple[str, ...] = ()
    only_model: tuple[str, ...] = ()
    target: tuple[str, ...] = ()


def narrowed(runs: Sequence[Results], flags: Narrowing) -> list[Results]:
    """Keep only the chosen cases of each run. Raise if a flag fits no case of either."""
    cases = [case for run in runs for case in run.cases]
    ids = {name for case in cases for name in (case.id, case.own_id)}

    def fits(flag: str, value: str, case: Case) -> bool:
        if flag in ("only", "exclude"):
            return names(value, case.id, ids) or names(value, case.own_id, ids)
        return (
            value in {"tag": case.tags, "only_model": [case.model], "target": [case.target]}[flag]
        )

    def is_chosen(case: Case) -> bool:
        return all(
            any(fits(flag, value, case) for value in values) != (flag == "exclude")
            for flag, values in vars(flags).items()
            if values
        )

    for flag, values in vars(flags).items():
        for value in (v for v in values if not any(fits(flag, v, case) for case in cases)):
            raise InputError(f"--{flag.replace('_', '-')}: {value!r} fits no case of either run.")
    return [
        replace(
            run,
            cases=tuple(filter(is_chosen, run.cases)),
            models={n: m for n, m in run.models.items() if n in (flags.only_model or run.models)},
        )
        for run in runs
    ]
