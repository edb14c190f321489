"""Makes checked settings from a config file, or from objects that were built in Python."""

import dataclasses
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from mm_conformance.errors import InputError
from mm_conformance.inputs.jsonfile import read_json
from mm_conformance.inputs.schemas import checked
from mm_conformance.protocol.codec import MalformedError, from_data, json_leaf, to_data
from mm_conformance.settings.config import Config
from mm_conformance.settings.declaration import PathKind, settings_of
from mm_conformance.settings.policy import Policy
from mm_conformance.settings.schema import class_schema, file_schema

T = TypeVar("T", Config, Policy)


def load_config(path: str | os.PathLike[str]) -> Config:
    """Read a config file. Paths in it are relative to the file. Raise `InputError` if it is bad.

    Each entry of `models` becomes a `Config` of its own, which takes from the top level every
    setting that the entry does not give. The entry's `policy` and the top level's are merged field
    by field.
    """
    data = checked(read_json(Path(path)), file_schema(), str(Path(path)))
    entries, models = data.pop("models", []), []
    for entry in entries:
        name = re.sub(r"[^A-Za-z0-9._-]+", "-", Path(entry["model"]).name).strip(".-") or "model"
        policy = data.get("policy", {}) | entry.get("policy", {})
        models.append(_config_of(path, {"name": name} | data | entry | {"policy": policy}))
    _refuse_namesakes(models, str(path))
    return replace(_config_of(path, data), models=tuple(models))


def checked_settings(holder: type[T], given: T) -> T:
    """Return a checked copy of a `Config` or a `Policy` that was built in Python.

    Raise `InputError` if a value has the wrong type or is out of range. The copy has tuples and
    strings where the caller gave lists and paths.
    """

    def plain(item: Any) -> Any:
        return os.fspath(item) if isinstance(item, os.PathLike) else item

    try:
        settings = from_data(holder, to_data(given, plain))
    except MalformedError as error:
        raise InputError(f"{holder.__name__}: {error}. Correct that field.") from None
    _check_ranges(settings, class_schema(holder))
    return settings


def _check_ranges(settings: Config | Policy, schema: dict[str, Any]) -> None:
    # A number that is not finite becomes a word, which the schema refuses.
    data = _without_unset(to_data(settings, json_leaf))
    checked(data, schema, type(settings).__name__)
    if isinstance(settings, Config):
        _refuse_namesakes(list(settings.models), "Config")
        for model in settings.models:
            _check_ranges(model, schema)


def _without_unset(data: Any) -> Any:
    if isinstance(data, dict):
        return {name: _without_unset(value) for name, value in data.items() if value is not None}
    return list(map(_without_unset, data)) if isinstance(data, list) else data


def _refuse_namesakes(models: list[Config], place: str) -> None:
    """Raise `InputError` if a model has no name, or two share a name in any letter case.

    A model's name also names its output folder. The message begins with `place`.
    """
    for name, count in Counter((model.name or "").lower() for model in models).items():
        if not name:
            raise InputError(f"{place}: models: one has no name. Give each its own `name`.")
        if count > 1:
            raise InputError(f"{place}: models: two are called {name!r}. Give each its own `name`.")


def _config_of(path: str | os.PathLike[str], data: dict[str, Any]) -> Config:
    """Build a `Config` from the validated fields of a config file, or of one entry of `models`.

    `path` is the config file, and relative paths in `data` are taken to start from its folder.
    """
    known = data.get("known_failures", [])
    for number, entry in enumerate(known):
        if entry.get("status") == "error" and {"stage", "cause"} & entry.keys():
            raise InputError(
                f"{path}: known_failures[{number}]: an error has no stage and no cause. "
                "Remove those, or `status`."
            )
    fields = {k: v for k, v in data.items() if k not in ("$schema", "format", "known_failures")}
    fields["policy"] = data.get("policy", {}) | {"known_failures": known}
    config: Config = _located(from_data(Config, fields), None, Path(path).parent)
    return replace(config, file=str(path))


def _located(value: Any, kind: PathKind | None, folder: Path) -> Any:
    """Return a setting's value with each relative path in it joined to the config file's `folder`.

    `kind` is the kind of path that the setting is declared to hold, or None if it holds none.
    Tuples are searched item by item, and nested settings by their own declarations.
    """
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        own = {
            each.name: _located(getattr(value, each.name), each.path, folder)
            for each in settings_of(type(value))
        }
        return replace(value, **own)
    if isinstance(value, tuple):
        return tuple(_located(item, kind, folder) for item in value)
    return _path_from(folder, value, kind) if kind and value is not None else value


def _path_from(folder: Path, name: str, kind: PathKind) -> str:
    """Resolve `name` against the config file's folder, or return it unchanged if it is no path.

    A bundled suite such as `@smoke` is no path. Neither is a model that does not exist in the
    folder, a program's bare name, or an adapter that is no `.py` file.
    """
    path = os.path.normpath(folder / name)
    match kind:
        case "cases" if name.startswith("@"):
            return name
        case "model" if not name or not os.path.exists(path):  # noqa: PTH110 (never raises)
            return name
        case "program" if "/" not in name or name.startswith("~"):
            return name  # A bare name is looked up on PATH, as in a shell.
        case "program" if "/" not in path:
            return f"./{path}"
        case "adapter":
            file, _, attribute = name.rpartition(":")
            return (
                f"{os.path.normpath(folder / file)}:{attribute}" if file.endswith(".py") else name
            )
    return path
