"""Reads the `model` of chat requests, which on a server chooses the base model or an adapter."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from mm_conformance.cases.model import Case
from mm_conformance.errors import InputError
from mm_conformance.settings.config import Config


def with_named_models(cases: Sequence[Case], config: Config) -> list[Case]:
    """Return the cases, each marked as to whether its chat request's `model` is the base model.

    A case that names the base model runs without the run's LoRA adapter. A name that is neither the
    model's nor the adapter's is ignored, and the word `model` is added to the case's `left_out`,
    its list of ignored fields.
    """

    def resolved(case: Case) -> Case:
        if case.model is None:
            return case
        if (takes_adapter := _takes_adapter(case.model, config)) is None:
            return replace(case, left_out=tuple(sorted({*case.left_out, "model"})))
        return replace(case, on_base_model=bool(config.lora) and not takes_adapter)

    return list(map(resolved, cases))


def refuse_several_models(cases: Sequence[Case], config: Config) -> None:
    """Raise `InputError` if the cases' chat requests name several models, and one is unknown.

    A name is known if it means the config's model, a target's model or the LoRA adapter. If the
    requests use just one name and it is unknown, that name is taken for a server's alias of the
    model.
    """
    named = {case.model: case for case in reversed(cases) if case.model is not None}
    for name, case in named.items():
        if len(named) > 1 and _takes_adapter(name, config) is None:
            other = next(each for each in named if each != name)
            raise InputError(
                f"{case.file}: line {case.line}: model: {name!r:.100} is neither --model nor "
                f"--lora, and other requests name {other!r:.100}. Give an adapter of that name as "
                "--lora, or put each model's requests in a run of their own."
            )


def _takes_adapter(name: str, config: Config) -> bool | None:
    """Return True if `name` means the LoRA adapter, and False if it means the base model.

    `name` is the `model` of a chat request. It may be just the last part of a path, and its letter
    case is ignored. Return None if the name fits neither, or fits both equally well.
    """
    served = (each for t in config.targets for each in (t.model, t.options.get("served_model")))
    known = [(str(each), False) for each in (config.model, *served) if each]
    known += [(config.lora, True)] if config.lora else []
    # A server often gives a model the last part of its path as its name.
    short = [(PurePath(path).name, takes) for path, takes in known]
    # And a local copy often has the last part of the name on the hub, which is `owner/model`.
    local = [(PurePath(p).name, t) for p, t in known if p.count("/") != 1 or Path(p).is_dir()]
    for wanted, among in ((name, known), (name, short), (PurePath(name).name, local)):
        found = {takes for each, takes in among if each.casefold() == wanted.casefold()}
        if len(found) == 1:
            return found.pop()
    return None
