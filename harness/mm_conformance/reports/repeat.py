"""Writes the shell commands that reproduce a result, and those that diagnose it in more depth."""

import glob
import json
import re
import shlex
import typing
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from mm_conformance.diagnose.budget import budget_seconds
from mm_conformance.recording.entries import Scheduled
from mm_conformance.recording.file import Recording
from mm_conformance.results.case import GROSS, CaseResult
from mm_conformance.results.serving import Serving
from mm_conformance.settings.config import DEFAULT_OUT, Config
from mm_conformance.settings.declaration import Setting, settings_of
from mm_conformance.settings.policy import SERVING, Policy
from mm_conformance.settings.target import Target
from mm_conformance.storage.redaction import MASK


def target_commands(recording: Recording, policy: Policy, command: str) -> dict[str, str]:
    """Return, by each target's label, the shell command that runs that target again under `policy`.

    `command` is `run` or `stress`. The commands have no `--only` and no `--tag`, which the caller
    adds. They write to another folder than this run did, so that its reports stay as they are. An
    engine that the caller had already loaded has no command.
    """
    header, parts = recording.header, recording.path.absolute().parts
    # A repeat must leave this run's reports as they are, even if this run is a repeat itself.
    names = ("repeat", *(f"repeat-{n}" for n in range(2, len(parts) + 2)))
    out = _flag("--out", f"{DEFAULT_OUT}/{next(name for name in names if name not in parts)}")
    return {
        each.label: " ".join(
            (*_words(command, header.config, header.configured, each, policy), out)
        )
        for each in header.config.targets
        if not each.is_loaded
    }


def for_the_run(command: str, config: Config) -> str:
    """Add to a shell `command` the `--only` and `--tag` flags that the run's `config` holds."""
    only = (_flag("--only", pattern) for pattern in config.only)
    return " ".join((command, *only, *(_flag("--tag", tag) for tag in config.tags)))


def for_the_case(command: str, case: CaseResult, config: Config) -> str:
    """Add to a target's command the `--only` flag that selects this case.

    A passing case gets the whole run's selection instead. It may be the example of a common bias, a
    small error in every answer, which shows only when all cases are run together.
    """
    if case.status == "pass":
        return for_the_run(command, config)
    return f"{command} {_flag('--only', glob.escape(case.id))}"


def needs_no_load(case: CaseResult) -> bool:
    """Return whether a case that has failed under `stress` is better repeated by `run`."""
    is_too_slow = case.flaw is not None and case.flaw.kind == "budget"
    return case.status == "fail" and case.stage != SERVING and not is_too_slow


def under_load(
    command: str, recording: Recording, case_id: str | None, saved: Serving | None
) -> str:
    """Add to a target's `stress` command the flags that serve the same requests again.

    If `saved` has a smaller schedule that fails, from the same shard as the case `case_id`, the
    command replays that. Otherwise it draws the schedule that had the case again.
    """
    config = recording.header.config
    command = for_the_run(command, config)
    own = next((each for each in recording.of_type(Scheduled) if case_id in each.cases), None)
    if own and saved and saved.schedule_file and saved.schedule[0].arrivals[0].case in own.cases:
        return f"{command} {_flag('--schedule', saved.schedule_file)}"
    if config.schedule:
        return f"{command} {_flag('--schedule', config.schedule)}"
    shard = own.shard if own else config.shard
    return f"{command} {_flag('--shard', shard)}" if shard else command


def with_more_time(command: str, recording: Recording) -> str:
    """Add to a command the flag that gives its diagnosis far more time than the recorded run's."""
    seconds = budget_seconds(recording.header.config, recording)
    return f"{command} --diagnosis-seconds {max(4 * seconds, 900):.0f}"


def further(repeat: str, case: CaseResult, recording: Recording) -> str | None:
    """Add to `repeat`, the command that reruns a case, a flag that lets its diagnosis tell more.

    The flag gives the diagnosis more time if it ran out, or saves a reproducer if a module is
    suspect. Otherwise the flag runs the target in float32 if rounding may hide the fault, or asks
    for three attempts if the fault may come and go. Return None if the case was not diagnosed, or
    if no flag would tell more.
    """
    if not case.inquiry.tried:
        return None
    if case.inquiry.is_out_of_time:
        return with_more_time(repeat, recording)
    if case.module or (case.stage == "media" and case.inquiry.modules):
        return f"{repeat} --reproducer"
    target = next(each for each in recording.header.config.targets if each.label == case.target)
    is_faint = not case.stage and not (case.figure and case.figure.ratio > GROSS)
    if is_faint and target.dtype != "float32" and not target.declare:
        return f"{repeat} --dtype float32"
    return None if case.cause or case.inquiry.is_steady else f"{repeat} --repeat 3"


def _words(
    command: str, config: Config, configured: Config | None, target: Target, policy: Policy
) -> Iterator[str]:
    """Yield the shell-quoted parts of the `run` or `stress` command that runs one target again.

    The parts leave out `--out`, `--only` and `--tag`. `config` holds the settings that the run
    used. `configured` holds those of the config file alone, without any flag, and is None if the
    recording does not have them.
    """
    yield f"mm-conformance {command}"
    cases = config.sources if command == "run" else config.cases
    yield from (shlex.quote(f"./{s}" if s.startswith("-") else s) for s in cases)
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
    # the file cannot change the policy. The command then gives no environment variable, since a
    # variable may be a secret from the file.
    is_file_unknown = bool(config.file and not configured)
    yield from _flags(command, config, file)
    yield from _flags(
        command, target, replace(Target(), env=target.env) if is_file_unknown else in_file
    )
    yield from _flags(command, policy, None if is_file_unknown else file.policy)
    awaits_diagnosis = any(entry.diagnosis for entry in policy.known_failures)
    if awaits_diagnosis and config.diagnosis_seconds not in (None, file.diagnosis_seconds):
        yield _flag("--diagnosis-seconds", str(config.diagnosis_seconds))


def _flags(command: str, holder: Config | Target | Policy, in_file: object) -> Iterator[str]:
    """Yield the flags that give the settings in `holder` to the command that reproduces a run.

    `in_file` holds the config file's values for the same settings, or is None if they are unknown.
    A setting gets no flag if it has its default value both in `holder` and in the file, unless it
    is declared as `repeated="always"`. One that is declared as `repeated="never"` gets none.
    """
    for setting in settings_of(type(holder)):
        if setting.flag and command in setting.flag.commands and setting.repeated != "never":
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
    """Return `KEY=VALUE` for each entry of `given` that the config file lacks or sets otherwise.

    `given` is the run's value for a dict setting, and `in_file` is the file's. The file's own
    entries are left out, so that a report does not publish them. So is an entry that holds a masked
    secret.
    """
    is_text = typing.get_args(setting.annotation)[1] is str
    texts = {
        name: value if is_text else _spelt_for_flag(value)
        for name, value in given.items()
        if name not in in_file or in_file[name] != value
    }
    # A masked secret would take the place of the real one, in the config file or the shell.
    return [f"{name}={text}" for name, text in texts.items() if MASK not in text]


def _spelt_for_flag(value: object) -> str:
    """Spell the value of a `KEY=VALUE` flag: a plain word as it is, and anything else as JSON."""
    is_word = isinstance(value, str) and re.fullmatch(r"[a-z][\w./-]*", value)
    return str(value) if is_word and value not in ("true", "false", "null") else json.dumps(value)


def _flag(name: str, value: str) -> str:
    return f"{name}{'=' if value.startswith('-') else ' '}{shlex.quote(value)}"
