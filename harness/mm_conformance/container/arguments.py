"""What the host must know about a harness command before the container reads it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from mm_conformance.errors import InputError
from mm_conformance.settings.config import CONFIG_FILE, Config
from mm_conformance.settings.loading import load_config

REPORTING_COMMANDS = ("run", "record", "score", "judge", "merge")
TARGET_COMMANDS = ("run", "record", "calibrate")


def flags_and_values(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each word that is not a flag, after the flag that stands before it, if one does."""
    flag = ""
    for word in arguments:
        if not word.startswith("--"):
            yield flag, word
            flag = ""
        elif "=" in word:
            name, _, value = word.partition("=")
            yield name, value
            flag = ""
        else:
            flag = word


def values_of(arguments: Sequence[str], name: str) -> list[str]:
    return [value for flag, value in flags_and_values(arguments) if flag == name]


def value_of(arguments: Sequence[str], name: str) -> str | None:
    return next(reversed(values_of(arguments, name)), None)


def target_settings(arguments: Sequence[str], field: str) -> list[str | None]:
    """The engine or the device of each target; None where nothing names it."""
    if given := value_of(arguments, f"--{field}"):
        return [given]
    chosen = values_of(arguments, "--target")
    targets = [t for c in _configs(arguments) for t in c.targets if not chosen or t.label in chosen]
    return [getattr(target, field) for target in targets] or [None]


def engine_python(arguments: Sequence[str]) -> str | None:
    """The one interpreter that `setup` prepares."""
    flag = value_of(arguments, "--engine-python")
    first, *others = {flag} if flag else set(target_settings(arguments, "python"))
    if others:
        raise InputError("setup: the targets have several interpreters; choose one with --target")
    return first


def reference_python(arguments: Sequence[str]) -> str | None:
    own = (config.reference_python for config in _configs(arguments))
    return value_of(arguments, "--reference-python") or next(filter(None, own), None)


def paths_of_the_config(arguments: Sequence[str]) -> list[Path]:
    """The models and cases on this machine that only the config file names."""
    names: list[str] = []
    for config in _configs(arguments):
        names += [*config.cases, *config.allow_paths, *filter(None, [config.lora])]
        names += [] if value_of(arguments, "--model") else [config.model]
        if not value_of(arguments, "--target-model"):
            names += [target.model for target in config.targets if target.model]
    return list(map(Path, filter(os.path.exists, names)))


def _configs(arguments: Sequence[str]) -> list[Config]:
    """One for each model that the config file names."""
    named = value_of(arguments, "--config")
    if not named and not Path(CONFIG_FILE).exists():
        return []
    config, chosen = load_config(named or CONFIG_FILE), values_of(arguments, "--only-model")
    return [each for each in config.models if not chosen or each.name in chosen] or [config]
