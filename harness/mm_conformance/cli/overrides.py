"""Lays the flags over the config file."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from mm_conformance.cases.discovery import discover
from mm_conformance.cases.suite import matches
from mm_conformance.config import CONFIG_FILE, SELF_REFERENCE, Config, Target, load_config
from mm_conformance.errors import InputError
from mm_conformance.jsonfile import suggest
from mm_conformance.policy import Policy
from mm_conformance.worker.registry import installed

T = TypeVar("T", Config, Target, Policy)
Flags = Mapping[str, Any]

_FIELD_OF_FLAG = {"tag": "tags", "allow_path": "allow_paths", "allow_host": "allow_hosts"}


def config_from(flags: Flags) -> Config:
    config = _with(_config_file(flags), flags, skip=("exclude",))
    if flags.get("cases") and config.exclude:  # The file's patterns are for the file's cases.
        ids = [file.id for file in discover(config.cases, config.allow_paths)[0]]
        fitting = (p for p in config.exclude if any(matches(case_id, p) for case_id in ids))
        config = replace(config, exclude=tuple(fitting))
    config = replace(config, exclude=(*config.exclude, *flags.get("exclude", ())))
    options = {**config.reference_options, **_options(flags, "reference_option")}
    config = replace(config, reference_options=options)
    if flags.get("no_media"):
        config = replace(config, embed_media=False)
    targets = tuple(_target(target, flags) for target in _chosen(config, flags.get("target", ())))
    return replace(config, targets=targets, policy=policy_from(config.policy, flags))


def policy_from(recorded: Policy, flags: Flags) -> Policy:
    policy = _with(recorded, flags, skip=("known_failures", "accept"))
    policy = replace(
        policy, accept=tuple(dict.fromkeys((*policy.accept, *flags.get("accept", ()))))
    )
    if file := flags.get("known_failures"):
        policy = replace(policy, known_failures=load_config(file).policy.known_failures)
    return policy


def judging_policy(recorded: Policy, flags: Flags) -> Policy:
    """The recording's own, unless a config file is named."""
    return policy_from(
        load_config(flags["config"]).policy if flags.get("config") else recorded, flags
    )


def scoring_config(recorded: Config, flags: Flags) -> Config:
    """A recording says what was run. What may be opened or executed is this machine's word."""
    local = config_from(flags)
    named = recorded.reference in (*installed("reference"), SELF_REFERENCE)
    return replace(
        local,
        cases=tuple(flags.get("cases") or recorded.cases),
        model=flags.get("model") or recorded.model,
        revision=flags.get("revision") or recorded.revision,
        shard=flags.get("shard"),
        layers=recorded.layers,
        targets=recorded.targets,
        repeat=recorded.repeat,
        reference=flags.get("reference") or (recorded.reference if named else local.reference),
        policy=judging_policy(recorded.policy, flags),
    )


def _config_file(flags: Flags) -> Config:
    if flags.get("config"):
        return load_config(flags["config"])
    return load_config(CONFIG_FILE) if Path(CONFIG_FILE).exists() else Config()


def _with(holder: T, flags: Flags, skip: Sequence[str] = ()) -> T:
    names = {field.name for field in fields(holder)} - set(skip)
    given = {_FIELD_OF_FLAG.get(flag, flag): v for flag, v in flags.items() if v not in (None, ())}
    for name, value in given.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise InputError(f"--{name.replace('_', '-')}: {value} is no number. Give one.")
    return replace(holder, **{name: value for name, value in given.items() if name in names})


def _chosen(config: Config, names: Sequence[str]) -> list[Target]:
    labels = [target.label for target in config.targets]
    for name in names:
        if name not in labels:
            raise InputError(f"--target: the config has no {name!r}. {suggest(name, labels)}")
    chosen = [target for target in config.targets if not names or target.label in names]
    # Named, so that the command to repeat a case picks the same one.
    return [replace(target, name=target.label) if names else target for target in chosen]


def _target(target: Target, flags: Flags) -> Target:
    own = {**flags, "model": flags.get("target_model"), "python": flags.get("engine_python")}
    declare = tuple(word.strip() for text in flags.get("declare", ()) for word in text.split(","))
    return replace(
        _with(target, {**own, "declare": declare}),
        options={**target.options, **_options(flags, "engine_option")},
        env={**target.env, **_pairs(flags, "engine_env")},
    )


def _options(flags: Flags, name: str) -> dict[str, Any]:
    return {key: _as_json(text) for key, text in _pairs(flags, name).items()}


def _pairs(flags: Flags, name: str) -> dict[str, str]:
    pairs = {}
    for text in flags.get(name, ()):
        key, equals, pairs[key] = text.partition("=")
        if not key or not equals:
            raise InputError(f"--{name.replace('_', '-')}: a value has no `=`. Write KEY=VALUE.")
    return pairs


def _as_json(text: str) -> Any:
    # As a string, "False" would be true.
    spelt = {"True": "true", "False": "false", "None": "null"}.get(text, text)
    try:
        return json.loads(spelt, parse_constant=str)
    except (ValueError, RecursionError):
        return text
