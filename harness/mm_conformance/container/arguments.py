"""What the host must know about a harness command before the container reads it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from mm_conformance.config import CONFIG_FILE, Config, load_config

REPORTING_COMMANDS = ("run", "record", "score", "judge", "merge")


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
    config = _config(arguments)
    chosen = values_of(arguments, "--target")
    targets = [t for t in config.targets if not chosen or t.name in chosen] if config else []
    return [getattr(target, field) for target in targets] or [None]


def _config(arguments: Sequence[str]) -> Config | None:
    if named := value_of(arguments, "--config"):
        return load_config(named)
    return load_config(CONFIG_FILE) if Path(CONFIG_FILE).exists() else None
