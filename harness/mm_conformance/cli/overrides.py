"""Lays the flags over the config file."""

import contextlib
import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

import click

from mm_conformance.cases.suite import all_ids, fitting, with_own_patterns
from mm_conformance.cli.known_failures import for_named_cases
from mm_conformance.errors import InputError
from mm_conformance.inputs.jsonfile import suggest
from mm_conformance.recording.file import Recording
from mm_conformance.run.models import for_its_model
from mm_conformance.settings.config import (
    CONFIG_FILE,
    DEFAULT_ENGINE,
    SELF_REFERENCE,
    Config,
    Target,
    load_config,
)
from mm_conformance.settings.policy import Policy
from mm_conformance.worker.registry import installed

T = TypeVar("T", Config, Target, Policy)
Flags = Mapping[str, Any]

_FIELD_OF_FLAG = {
    "tag": "tags",
    "prompt": "prompts",
    "allow_path": "allow_paths",
    "allow_host": "allow_hosts",
}


def config_from(flags: Flags) -> Config:
    """The flags go for each of its `models` that they leave."""
    config, names = _config_file(flags), flags.get("only_model", ())
    if not config.file and not flags.get("engine"):
        _warn_of_config_above()
    known = [str(model.name) for model in config.models]
    for name in (name for name in names if name not in known):
        remedy = suggest(name, known) if known else "Use --model."
        raise InputError(f"--only-model: the config has no {name!r}. {remedy}")
    everyone = (
        config.models if flags.get("cases") or not names else with_own_patterns(config.models)
    )
    if not (models := [model for model in everyone if not names or model.name in names]):
        return _under(flags, config)
    for flag in ("model", "revision", "lora", "target_model"):
        if flags.get(flag) and len(models) > 1:
            raise InputError(
                f"--{flag.replace('_', '-')}: {config.file} has several models. Choose one with "
                "--only-model."
            )
    labels = list(dict.fromkeys(target.label for model in models for target in model.targets))
    for name in (name for name in flags.get("target", ()) if name not in labels):
        raise InputError(f"--target: the config has no {name!r}. {suggest(name, labels)}")
    chosen = []
    for model in models:
        own = tuple(t.label for t in model.targets if t.label in flags.get("target", ()))
        if own or not flags.get("target"):
            chosen.append(_under({**flags, "target": own}, model))
    return replace(config, models=tuple(chosen))


def _under(flags: Flags, config: Config) -> Config:
    own_cases, config = config.cases, _with(config, flags, skip=("exclude",))
    if flags.get("cases") and config.exclude:  # The file's patterns are for the file's cases.
        config = replace(config, exclude=fitting(config.exclude, all_ids(config)))
    config = replace(config, exclude=(*config.exclude, *flags.get("exclude", ())))
    options = {**config.reference_options, **_options(flags, "reference_option")}
    config = replace(config, reference_options=options)
    if flags.get("no_media"):
        config = replace(config, embed_media=False)
    targets = tuple(_target(target, flags) for target in _chosen(config, flags.get("target", ())))
    config = replace(config, targets=targets, policy=policy_from(config.policy, flags))
    known = for_named_cases(config, own_cases)
    return replace(config, policy=replace(config.policy, known_failures=known))


def policy_from(recorded: Policy, flags: Flags) -> Policy:
    policy = _with(recorded, flags, skip=("known_failures", "accept"))
    policy = replace(
        policy, accept=tuple(dict.fromkeys((*policy.accept, *flags.get("accept", ()))))
    )
    if file := flags.get("known_failures"):
        policy = replace(policy, known_failures=load_config(file).policy.known_failures, file=file)
    return policy


def judging_config(recording: Recording, flags: Flags) -> Config:
    """Return the recording's config, with the policy and the privacy that are now asked for."""
    file = load_config(flags["config"]) if flags.get("config") else None
    shows = bool(flags.get("show_requests") or (file and file.show_requests))
    policy = _judging_policy(recording, file, flags)
    return replace(recording.header.config, policy=policy, show_requests=shows)


def _judging_policy(recording: Recording, file: Config | None, flags: Flags) -> Policy:
    """Lay the flags over the recording's own policy, or over that of a named config file."""
    header, recorded = recording.header, recording.header.config
    config = _for_model(file, recorded) if file else recorded
    policy = policy_from(config.policy, flags)
    if file and not file.models and not policy.file and file.file != recorded.file:
        policy = replace(policy, file=file.file)  # The command to repeat a case needs it.
    if policy.known_failures == recorded.policy.known_failures:
        return policy
    own_cases = (config if file else header.configured or recorded).cases
    if file and file.models and own_cases == recorded.cases and not policy.file:
        with contextlib.suppress(InputError):  # Judging needs no case files, so they may be absent.
            fitted = _for_model(replace(file, models=(*with_own_patterns(file.models),)), recorded)
            return replace(policy, known_failures=fitted.policy.known_failures)
    known = for_named_cases(replace(recorded, policy=policy), own_cases)
    return for_its_model(replace(policy, known_failures=known), recording)


def scoring_config(recording: Recording, flags: Flags) -> Config:
    """A recording says what was run. What may be opened or executed is this machine's word."""
    recorded = recording.header.config
    local = _under(flags, _for_model(_config_file(flags), recorded))
    named = recorded.reference in (*installed("reference"), SELF_REFERENCE)
    return replace(
        local,
        cases=tuple(flags.get("cases") or recorded.cases),
        model=flags.get("model") or recorded.model,
        revision=flags.get("revision") or recorded.revision,
        lora=flags.get("lora") or recorded.lora,
        prompts=recorded.prompts,
        name=recorded.name,
        shard=flags.get("shard"),
        layers=recorded.layers,
        targets=recorded.targets,
        repeat=recorded.repeat,
        reference=flags.get("reference") or (recorded.reference if named else local.reference),
        policy=judging_config(recording, flags).policy,
        beside_private_requests=recorded.has_private_requests,
        embed_media=local.embed_media and recorded.embed_media,
    )


def _for_model(config: Config, recorded: Config) -> Config:
    own = (model for model in config.models if model.name == recorded.name)
    return next(own, replace(config, models=()))


def _config_file(flags: Flags) -> Config:
    if flags.get("config"):
        return load_config(flags["config"])
    return load_config(CONFIG_FILE) if Path(CONFIG_FILE).exists() else Config()


def _warn_of_config_above() -> None:
    """In a subfolder, the default engine would pass in place of the project's."""
    above = (Path(*[".."] * (depth + 1), CONFIG_FILE) for depth in range(len(Path.cwd().parents)))
    if file := next(filter(os.path.isfile, above), None):
        click.echo(
            f"Warning: {file} is not read from this folder, so the engine is {DEFAULT_ENGINE}. "
            f"To test yours, pass --config {file}",
            err=True,
        )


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
