"""Applies the values of the command line's flags to a `Config`, a `Target` or a `Policy`."""

import json
import math
import typing
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from mm_conformance.errors import InputError
from mm_conformance.settings.config import Config
from mm_conformance.settings.declaration import Setting, settings_of
from mm_conformance.settings.policy import Policy
from mm_conformance.settings.target import Target

T = TypeVar("T", Config, Target, Policy)

Flags = Mapping[str, Any]
"""A command's parameters by name, as click passes them. A flag not given is None or empty."""


def with_flags(holder: T, flags: Flags) -> T:
    """Return a copy of `holder` in which each flag that was given has changed its setting.

    A flag's value replaces the setting, with two exceptions. `KEY=VALUE` pairs are merged into the
    setting's dict, and a flag that is declared with `adds` extends the setting's list.
    """
    changes = {
        each.name: _new_value(each, getattr(holder, each.name), flags[each.flag_key])
        for each in settings_of(type(holder))
        if each.flag and flags.get(each.flag_key) not in (None, ())
    }
    return replace(holder, **changes)


def _new_value(setting: Setting, old: Any, given: Any) -> Any:
    assert setting.flag is not None
    if setting.kind is bool and setting.default is True:
        return not given  # The flag switches the setting off, as --no-media does.
    if setting.kind is dict:
        return {**old, **dict(_pair(setting, text) for text in given)}
    if separator := setting.flag.separator:
        given = tuple(word.strip() for text in given for word in text.split(separator))
    if setting.flag.adds:
        return tuple(dict.fromkeys((*old, *given)))
    if isinstance(given, float) and not math.isfinite(given):
        raise InputError(f"{setting.flag_name}: {given} is not a number. Give a number.")
    return given


def _pair(setting: Setting, text: str) -> tuple[str, Any]:
    """Split `KEY=VALUE` into its key and its value, or raise `InputError` if it lacks that form.

    The value is read as JSON if it is valid JSON, unless the setting holds only strings.
    """
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise InputError(f"{setting.flag_name}: a value has no `=`. Write KEY=VALUE.")
    return key, value if typing.get_args(setting.annotation)[1] is str else _as_json(value)


def _as_json(text: str) -> Any:
    # Python's spellings are accepted too, since the string "False" would count as true.
    spelt = {"True": "true", "False": "false", "None": "null"}.get(text, text)
    try:
        return json.loads(spelt, parse_constant=str)
    except (ValueError, RecursionError):
        return text
