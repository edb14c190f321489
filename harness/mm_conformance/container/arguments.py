"""Reads from a harness command's arguments what the host must know to start the container."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from mm_conformance.errors import InputError
from mm_conformance.settings.config import CONFIG_FILE, Config
from mm_conformance.settings.loading import load_config

REPORTING_COMMANDS = ("run", "stress", "record", "score", "judge", "merge")
TARGET_COMMANDS = ("run", "stress", "record", "calibrate")


def flags_and_values(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each value in a command's arguments as (flag, value), with the `--flag` before it.

    Both `--flag value` and `--flag=value` are read. The flag is empty if none precedes the value.
    Switches are not known here, so a word after a switch such as `--verbose` is paired with it.
    """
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
    """Return every value that the arguments give to the flag `name`, such as `--target`."""
    return [value for flag, value in flags_and_values(arguments) if flag == name]


def value_of(arguments: Sequence[str], name: str) -> str | None:
    """Return the last value that the arguments give to the flag `name`, or None if it has none."""
    return next(reversed(values_of(arguments, name)), None)


def target_settings(arguments: Sequence[str], field: str) -> list[str | None]:
    """Return the setting `field`, such as `engine`, of each target that a harness command runs.

    The flag `--<field>` in `arguments` wins over the config file, and gives a single entry. An
    entry is None where neither gives the setting, so the list is never empty.
    """
    if given := value_of(arguments, f"--{field}"):
        return [given]
    chosen = values_of(arguments, "--target")
    targets = [t for c in _configs(arguments) for t in c.targets if not chosen or t.label in chosen]
    return [getattr(target, field) for target in targets] or [None]


def engine_python(arguments: Sequence[str]) -> str | None:
    """Return the targets' interpreter from `--engine-python` or the config file, or else None.

    Raise `InputError` if the targets have different interpreters, since `setup` prepares only one.
    """
    flag = value_of(arguments, "--engine-python")
    first, *others = {flag} if flag else set(target_settings(arguments, "python"))
    if others:
        raise InputError("setup: the targets have several interpreters; choose one with --target")
    return first


def reference_python(arguments: Sequence[str]) -> str | None:
    """Return the reference's interpreter from the flag or the config file, or else None."""
    own = (config.reference_python for config in _configs(arguments))
    return value_of(arguments, "--reference-python") or next(filter(None, own), None)


def paths_of_the_config(arguments: Sequence[str]) -> list[Path]:
    """Return the existing local paths that the config file names.

    These are its models, LoRA adapters, cases and `allow_paths`. A model that a command-line flag
    overrides is left out.
    """
    names: list[str] = []
    for config in _configs(arguments):
        names += [*config.cases, *config.allow_paths, *filter(None, [config.lora])]
        names += [] if value_of(arguments, "--model") else [config.model]
        if not value_of(arguments, "--target-model"):
            names += [target.model for target in config.targets if target.model]
    return list(map(Path, filter(os.path.exists, names)))


def _configs(arguments: Sequence[str]) -> list[Config]:
    """Return a config for each model of the config file that `--only-model` selects.

    If the file has no such `models`, the list holds its top-level config. If there is no file, the
    list is empty.
    """
    named = value_of(arguments, "--config")
    if not named and not Path(CONFIG_FILE).exists():
        return []
    config, chosen = load_config(named or CONFIG_FILE), values_of(arguments, "--only-model")
    return [each for each in config.models if not chosen or each.name in chosen] or [config]
