"""Writes the commands that repeat a result, and that take its diagnosis further."""

import glob
import json
import re
import shlex
import typing
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from mm_conformance.recording.file import Recording
from mm_conformance.results.case import CaseResult
from mm_conformance.settings.config import DEFAULT_OUT, Config
from mm_conformance.settings.declaration import Setting, settings_of
from mm_conformance.settings.policy import Policy
from mm_conformance.settings.target import Target
from mm_conformance.storage.redaction import MASK


def target_commands(recording: Recording, policy: Policy) -> dict[str, str]:
    """Return for each target's label the command that runs it again, with no choice of cases."""
    header, parts = recording.header, recording.path.absolute().parts
    # A repeat must leave this run's reports as they are, even if this run is a repeat itself.
    names = ("repeat", *(f"repeat-{n}" for n in range(2, len(parts) + 2)))
    out = _flag("--out", f"{DEFAULT_OUT}/{next(name for name in names if name not in parts)}")
    return {
        target.label: " ".join((*_words(header.config, header.configured, target, policy), out))
        for target in header.config.targets
    }


def for_the_run(command: str, config: Config) -> str:
    """Narrow a target's command to the cases that the run had chosen."""
    only = (_flag("--only", pattern) for pattern in config.only)
    return " ".join((command, *only, *(_flag("--tag", tag) for tag in config.tags)))


def for_the_case(command: str, case: CaseResult, config: Config) -> str:
    """Narrow a target's command to one case, unless that case passes.

    A passing case may stand for a common bias, which only all cases together show.
    """
    if case.status == "pass":
        return for_the_run(command, config)
    return f"{command} {_flag('--only', glob.escape(case.id))}"


def further(repeat: str, case: CaseResult, config: Config) -> str | None:
    """Extend the command that repeats a case, so that its diagnosis can tell more."""
    if not case.inquiry.tried:
        return None
    if case.inquiry.is_out_of_time:
        return f"{repeat} --diagnosis-seconds {max(4 * config.diagnosis_seconds, 900):.0f}"
    if case.module or (case.stage == "media" and case.inquiry.modules):
        return f"{repeat} --reproducer"
    target = next(each for each in config.targets if each.label == case.target)
    is_blurred = target.dtype != "float32" and not target.declare and not case.stage
    return f"{repeat} --dtype float32" if is_blurred else f"{repeat} --repeat 3"


def _words(
    config: Config, configured: Config | None, target: Target, policy: Policy
) -> Iterator[str]:
    """Yield the words of one target's command. `configured` is what the config file alone said."""
    yield "mm-conformance run"
    yield from (shlex.quote(f"./{s}" if s.startswith("-") else s) for s in config.cases)
    name = target.label if len(config.targets) > 1 else target.name
    choices = {
        "--config": config.file,
        "--only-model": config.name,
        "--target": config.file and name,
    }
    yield from (_flag(flag, value) for flag, value in choices.items() if value)

    file = configured or Config()
    # Under --engine, a target with no name has another label than it has in the file.
    in_file = next((each for each in file.targets if each.label == target.label), file.targets[0])
    # If the recording does not say what the file held, the command gives the whole policy, so that
    # the file cannot change it. It gives no variable, since that may be the file's secret.
    is_file_unknown = bool(config.file and not configured)
    yield from _flags(config, file)
    yield from _flags(target, replace(Target(), env=target.env) if is_file_unknown else in_file)
    yield from _flags(policy, None if is_file_unknown else file.policy)
    awaits_diagnosis = any(entry.diagnosis for entry in policy.known_failures)
    if awaits_diagnosis and config.diagnosis_seconds != file.diagnosis_seconds:
        yield _flag("--diagnosis-seconds", str(config.diagnosis_seconds))


def _flags(holder: Config | Target | Policy, in_file: object) -> Iterator[str]:
    """Yield the flags for these settings. `in_file` holds the file's, or is None if unknown."""
    for setting in settings_of(type(holder)):
        if setting.flag and setting.repeated != "never":
            value = getattr(holder, setting.name)
            of_file = getattr(in_file, setting.name, None)
            if setting.repeated == "always" or not value == setting.default == of_file:
                yield from _flags_for(setting, value, of_file)


def _flags_for(setting: Setting, value: Any, of_file: Any) -> list[str]:
    if setting.kind is bool:
        return [setting.flag_name] if value != setting.default else []
    if setting.kind is dict:
        values = _pairs(setting, value, of_file or {})
    else:
        values = [
            each for each in (value if setting.kind is tuple else [value]) if each is not None
        ]
    return [_flag(setting.flag_name, str(each)) for each in values]


def _pairs(setting: Setting, given: Mapping[str, Any], in_file: Mapping[str, Any]) -> list[str]:
    """Spell `KEY=VALUE` for each entry that the file lacks, so as not to publish what it holds."""
    is_text = typing.get_args(setting.annotation)[1] is str
    texts = {
        name: value if is_text else _as_typed(value)
        for name, value in given.items()
        if name not in in_file or in_file[name] != value
    }
    # A masked secret would take the place of the real one, in the config file or the shell.
    return [f"{name}={text}" for name, text in texts.items() if MASK not in text]


def _as_typed(value: object) -> str:
    is_word = isinstance(value, str) and re.fullmatch(r"[a-z][\w./-]*", value)
    return str(value) if is_word and value not in ("true", "false", "null") else json.dumps(value)


def _flag(name: str, value: str) -> str:
    return f"{name}{'=' if value.startswith('-') else ' '}{shlex.quote(value)}"
