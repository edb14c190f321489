"""Reads the `model` of chat requests, which on a server chooses the base model or an adapter."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

from mm_conformance.cases.model import Case
from mm_conformance.config import Config
from mm_conformance.errors import InputError


def with_named_models(cases: Sequence[Case], config: Config) -> list[Case]:
    """Give each request the adapter only if it names that. Any other name is left out."""

    def resolved(case: Case) -> Case:
        if case.model is None:
            return case
        if (takes_adapter := _takes_adapter(case.model, config)) is None:
            return replace(case, left_out=tuple(sorted({*case.left_out, "model"})))
        if config.lora and not takes_adapter:
            return replace(case, requests=tuple(replace(r, lora=False) for r in case.requests))
        return case

    return list(map(resolved, cases))


def refuse_several_models(cases: Sequence[Case], config: Config) -> None:
    """One unknown name is taken for the server's own name of the model. A second cannot be."""
    named = {case.model: case for case in reversed(cases) if case.model is not None}
    for name, case in named.items():
        if len(named) > 1 and _takes_adapter(name, config) is None:
            other = next(each for each in named if each != name)
            raise InputError(
                f"{case.file}: line {case.line}: model: {name!r:.100} is neither --model nor "
                f"--lora, and other requests name {other!r:.100}. Give an adapter of that name as "
                "--lora, or put each model's requests in a file of their own."
            )


def _takes_adapter(name: str, config: Config) -> bool | None:
    """Return None for a name that is neither the adapter's nor the model's."""

    def is_among(*known: object) -> bool:
        return _short(name) in (_short(str(each)) for each in known if each)

    if is_among(config.lora):
        return True
    served = (each for t in config.targets for each in (t.model, t.options.get("served_model")))
    return False if is_among(config.model, *served) else None


def _short(name: str) -> str:
    return PurePath(name).name.casefold()
