"""How a setting is declared: once, as a field of `Config`, `Target`, `Policy` or `KnownFailure`.

The flag, the config file's schema, the checks of the Python API, the manifest, the Repeat line,
`help()` and docs/reference.md are all made from that one declaration. This module imports only the
standard library, so that `--help` stays quick.
"""

import dataclasses
import functools
import inspect
import textwrap
import types
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

T = TypeVar("T")

Section = Literal[
    "Cases", "Model", "Target", "Reference", "Verdict", "Diagnosis", "Load", "Running", "Output"
]
Affected = Literal["target", "reference", "share"]
Place = Literal["top", "model"]
PathKind = Literal["path", "cases", "model", "program", "adapter"]

# The commands that take a flag, by what they do.
RECORDING = ("run", "stress", "record")
SCORING = ("run", "stress", "score")
STRESSING = ("stress", "record")
SELECTING = (*RECORDING, "validate")
STARTING_TARGETS = (*RECORDING, "calibrate")
LOADING_MODELS = (*STARTING_TARGETS, "score")
JUDGING = (*RECORDING, "score", "judge", "merge")


@dataclass(frozen=True)
class Flag:
    """How a setting is given on the command line."""

    section: Section
    """The heading under which `--help` lists the flag."""
    commands: tuple[str, ...]
    """The commands that take the flag."""
    metavar: str | None = None
    """The word that stands for the flag's value in `--help`."""
    name: str | None = None
    """The flag's name, such as `--tag`, or None if it is the field's name with dashes."""
    help: str | None = None
    """The flag's own help, for a flag such as `--no-media` that switches its setting off.

    With None, the flag shows the setting's help.
    """
    adds: bool = False
    """Whether the flag adds to the config file's list, instead of replacing that list."""
    separator: str | None = None
    """The character at which one use of the flag is split into several values."""


@dataclass(frozen=True)
class Setting:
    """The declaration of one setting.

    It holds the setting's help, default, flag and allowed values, and says where the setting is
    stored. The function `setting` makes it, and `settings_of` reads it.
    """

    help: str
    """What the setting does, in words that suit the flag, the config file and Python alike."""
    flag: Flag | None = None
    """The setting's flag. It is None if the command line cannot give the setting."""
    least: float | None = None
    """The smallest number that is allowed, or the smallest length of a text or a list."""
    most: float | None = None
    """The largest number that is allowed, or the largest length of a text or a list."""
    above: float | None = None
    """A number that the value must exceed."""
    choices: Sequence[str] = ()
    """The only values that are allowed, for the setting itself or for each item of its list."""
    pattern: str | None = None
    """A regular expression that a text must match."""
    path: PathKind | None = None
    """What kind of path the value may be, or None if it is never a path.

    A path in a config file is relative to that file.
    """
    places: tuple[Place, ...] = ("top", "model")
    """Where a config file may hold the setting: at its top level, and in an entry of `models`."""
    affects: tuple[Affected, ...] = ("target", "reference")
    """The parts of the manifest that hold the setting, because it changes what is observed.

    Runs that differ in `target` or `reference` are never resumed or merged into one. `share` holds
    what the shards of one run may differ in, such as the shard's number and the engine's
    interpreter. The default is the safe choice for a new setting.
    """
    repeated: Literal["if-unusual", "always", "never"] = "if-unusual"
    """When the flag is part of the "Repeat" command that reports print to reproduce a result.

    With `if-unusual`, the flag is left out if its value is both the default and the config file's.
    """
    is_listed: bool = False
    """Whether results.json lists this field of `Config`, so that `compare` can name a change."""
    runs_code: bool = False
    """Whether the setting lets foreign code run, so `score` must not take it from a recording."""
    name: str = ""
    """The name of the dataclass's field. It is empty until `settings_of` fills it in."""
    annotation: Any = None
    """The field's type, without `| None`. `settings_of` fills it in."""
    default: Any = None
    """The value that the field has if nobody sets it. `settings_of` fills it in."""

    @property
    def flag_name(self) -> str:
        """The flag as users type it, such as `--case-timeout`."""
        return (self.flag and self.flag.name) or f"--{self.name.replace('_', '-')}"

    @property
    def flag_key(self) -> str:
        """The name under which click passes the flag's value, such as `case_timeout`."""
        return self.flag_name.partition("/")[0].removeprefix("--").replace("-", "_")

    @property
    def kind(self) -> Any:
        """The field's type without its arguments, such as `tuple` for `tuple[str, ...]`."""
        return typing.get_origin(self.annotation) or self.annotation

    @property
    def description(self) -> str:
        """The setting's help, followed by its default if that is a number or a string."""
        if isinstance(self.default, bool) or not isinstance(self.default, str | int | float):
            return self.help
        default = self.default if isinstance(self.default, str) else f"{self.default:g}"
        return f"{self.help} Default: {default}."


REQUIRED: Any = dataclasses.MISSING
"""The default of a setting that must always be given."""


def setting(default: Any, help: str, flag: Flag | None = None, **details: Any) -> Any:
    """Return a dataclass field that has this default, and a `Setting` in its metadata.

    `details` are further attributes of the `Setting`, such as `least` and `choices`.
    """
    metadata = {"setting": Setting(help, flag, **details)}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def settings_of(holder: type) -> tuple[Setting, ...]:
    """Return the declarations of all fields of `Config`, `Target`, `Policy` or `KnownFailure`."""
    return _settings_of(holder)


@functools.cache
def _settings_of(holder: Any) -> tuple[Setting, ...]:
    annotations = typing.get_type_hints(holder, localns={holder.__name__: holder})
    return tuple(
        dataclasses.replace(
            each.metadata["setting"],
            name=each.name,
            annotation=_without_none(annotations[each.name]),
            default=each.default_factory() if callable(each.default_factory) else each.default,
        )
        for each in dataclasses.fields(holder)
    )


def setting_named(holder: type, name: str) -> Setting:
    return next(each for each in settings_of(holder) if each.name == name)


def documented(holder: type[T]) -> type[T]:
    """Add the help of each setting to its class's docstring, so that `help()` shows it."""
    entries = (
        textwrap.fill(
            f"{each.name}: {each.description}",
            96,
            initial_indent=" " * 4,
            subsequent_indent=" " * 8,
        )
        for each in settings_of(holder)
    )
    holder.__doc__ = "\n".join(
        [inspect.cleandoc(holder.__doc__ or ""), "", "Attributes:", *entries]
    )
    return holder


def _without_none(annotation: Any) -> Any:
    if typing.get_origin(annotation) not in (typing.Union, types.UnionType):
        return annotation
    (present,) = set(typing.get_args(annotation)) - {type(None)}
    return present
