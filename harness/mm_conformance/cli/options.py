"""Gives the commands their flags: a flag for each setting, and a few that are not settings."""

import functools
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from mm_conformance.cli.container import PRESET_NAMES
from mm_conformance.cli.sections import SectionOption
from mm_conformance.settings.config import CONFIG_FILE, DEFAULT_OUT, SELF_REFERENCE, Config
from mm_conformance.settings.declaration import Section, Setting, settings_of
from mm_conformance.settings.policy import Policy
from mm_conformance.settings.target import Target

if TYPE_CHECKING:
    from mm_conformance.worker.registry import Role

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def settings(command: str) -> Decorator:
    """Return a decorator that adds the flag of every setting that is declared for this command."""
    declared = (each for holder in (Config, Target, Policy) for each in settings_of(holder))
    taken = [each for each in declared if each.flag and command in each.flag.commands]

    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for each in reversed(taken):
            function = _option_for(each)(function)
        return function

    return apply


def of_a_run(command: str) -> Decorator:
    """Return a decorator that adds the cases and all flags of `run`, `stress` or `record`."""
    parts = cases, settings(command), only_model, only_target, config_file, resume, verbose, out
    return lambda function: functools.reduce(lambda f, add: add(f), reversed(parts), function)


def flag(section: Section, name: str, metavar: str | None, text: str, **more: Any) -> Decorator:
    """Return a decorator that adds a flag, which `--help` lists under `section` with `text`.

    The keywords in `more` are passed on to `click.option`.
    """
    if names := _COMPLETIONS.get(name):
        more["shell_complete"] = lambda _context, _flag, typed: sorted(
            each for each in names() if each.startswith(typed)
        )
    return click.option(
        name, metavar=metavar, help=text, cls=SectionOption, section=section, **more
    )


def _option_for(setting: Setting) -> Decorator:
    """Return the click decorator that adds a setting's flag to a command.

    The flag has no default, since a default would override the config file.
    """
    assert setting.flag is not None
    metavar, more = setting.flag.metavar, dict[str, Any]()
    if setting.kind is bool:
        more = {"is_flag": True, "default": None}
    elif setting.kind is dict:
        metavar, more = "KEY=VALUE", {"multiple": True}
    else:
        more = {"type": _type_of(setting), "multiple": setting.kind is tuple}
    text = setting.flag.help or setting.description
    return flag(setting.flag.section, setting.flag_name, metavar, text, **more)


def _type_of(setting: Setting) -> click.ParamType[Any]:
    choices = typing.get_args(setting.annotation) if setting.kind is Literal else setting.choices
    if choices:
        return click.Choice(choices)
    if setting.kind in (int, float):
        numbers: Any = click.IntRange if setting.kind is int else click.FloatRange
        is_open = setting.above is not None
        least = setting.above if is_open else setting.least
        return typing.cast(click.ParamType[Any], numbers(least, setting.most, min_open=is_open))
    return click.STRING if setting.path in (None, "adapter") else click.Path()


def _adapters(role: "Role") -> Iterable[str]:
    from mm_conformance.worker.registry import installed

    return installed(role)


_COMPLETIONS: dict[str, Callable[[], Iterable[str]]] = {
    "--engine": lambda: _adapters("engine"),
    "--reference": lambda: [*_adapters("reference"), SELF_REFERENCE],
    "--device": lambda: set(PRESET_NAMES) - {"none"},
}

cases = click.argument("cases", nargs=-1, type=click.Path())
config_file = flag(
    "Running",
    "--config",
    "FILE",
    f"The config file to read. Flags override its settings. Default: {CONFIG_FILE}, if the current "
    "folder has it.",
    type=click.Path(),
)
only_model = flag(
    "Model",
    "--only-model",
    "NAME",
    "Run only the model of this name, among the config file's `models`.",
    multiple=True,
)
only_target = flag(
    "Target",
    "--target",
    "NAME",
    "Run only the target of this name, among the config file's `targets`.",
    multiple=True,
)
resume = flag(
    "Running",
    "--resume",
    None,
    "Continue the interrupted run whose recording is in --out.",
    is_flag=True,
)
verbose = flag(
    "Output",
    "--verbose",
    None,
    "Show the engines' own output as they run. It is always saved in logs/.",
    is_flag=True,
)
out = flag(
    "Output",
    "--out",
    "DIR",
    f"The folder for the reports. Default: {DEFAULT_OUT}.",
    type=click.Path(path_type=Path, readable=False),
    default=DEFAULT_OUT,
)
