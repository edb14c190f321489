"""Works out a command's settings from its flags, the config file and any recording."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from mm_conformance.cases.suite import all_ids, patterns_that_match, with_own_patterns
from mm_conformance.cli.flags import Flags, with_flags
from mm_conformance.cli.known_failures import for_named_cases
from mm_conformance.errors import InputError
from mm_conformance.inputs.schemas import suggest
from mm_conformance.recording.file import Recording
from mm_conformance.run.models import for_its_model
from mm_conformance.settings.config import CONFIG_FILE, SELF_REFERENCE, Config
from mm_conformance.settings.declaration import settings_of
from mm_conformance.settings.loading import load_config
from mm_conformance.settings.policy import Policy
from mm_conformance.settings.target import DEFAULT_ENGINE, Target
from mm_conformance.worker.registry import installed


def config_from(flags: Flags) -> Config:
    """Return the config file's settings, overridden by the flags.

    The file is the one that `--config` names, or else the current folder's. With no file, the flags
    override the defaults. If the file has several `models`, the flags apply to each of them, and
    `--only-model` and `--target` drop the models that they do not select.
    """
    config, names = _config_file(flags), flags.get("only_model", ())
    if not config.file and not flags.get("engine"):
        _warn_of_config_above()
    known = [str(model.name) for model in config.models]
    for name in names:
        if name not in known:
            remedy = suggest(name, known) if known else "Use --model."
            raise InputError(f"--only-model: the config has no {name!r}. {remedy}")
    everyone = (
        config.models if flags.get("cases") or not names else with_own_patterns(config.models)
    )
    if not (models := [model for model in everyone if not names or model.name in names]):
        return _overridden(config, flags)
    for flag in ("model", "revision", "lora", "target_model"):
        if flags.get(flag) and len(models) > 1:
            raise InputError(
                f"--{flag.replace('_', '-')}: {config.file} has several models. Choose one with "
                "--only-model."
            )
    wanted = flags.get("target", ())
    _refuse_unknown_targets(wanted, [target for model in models for target in model.targets])
    chosen = []
    for model in models:
        own = tuple(target.label for target in model.targets if target.label in wanted)
        if own or not wanted:
            chosen.append(_overridden(model, {**flags, "target": own}))
    return replace(config, models=tuple(chosen))


def judging_config(recording: Recording, flags: Flags) -> Config:
    """Return the recording's config, changed as the flags and any `--config` file ask.

    Only the policy, which is the rule for the verdict, and `show_requests` can be changed.
    """
    file = load_config(flags["config"]) if flags.get("config") else None
    shows = bool(flags.get("show_requests") or (file and file.show_requests))
    policy = _judging_policy(recording, file, flags)
    return replace(recording.header.config, policy=policy, show_requests=shows)


def scoring_config(recording: Recording, flags: Flags) -> Config:
    """Return the settings with which `score` adds the reference's scores to a recording.

    The targets, the model, the cases and the policy come from the recording, unless a flag changes
    them. Settings that grant trust, such as `trust_remote_code`, the allowed paths and the
    reference's interpreter, come only from this machine's flags and config file, since a recording
    can come from anyone. The recording's reference is used only if it is installed here.
    """
    recorded = recording.header.config
    local = _overridden(_for_model(_config_file(flags), recorded), flags)
    as_recorded = {
        each.name: getattr(recorded, each.name)
        for each in settings_of(Config)
        if "target" in each.affects and not each.runs_code and not flags.get(each.flag_key)
    }
    is_installed = recorded.reference in (*installed("reference"), SELF_REFERENCE)
    reference = recorded.reference if is_installed else local.reference
    return replace(
        replace(local, **as_recorded),
        cases=tuple(flags.get("cases") or recorded.cases),
        prompts=recorded.prompts,
        as_sent=recorded.as_sent,
        schedule=recorded.schedule,
        name=recorded.name,
        targets=recorded.targets,
        reference=flags.get("reference") or reference,
        policy=judging_config(recording, flags).policy,
        beside_private_requests=recorded.has_private_requests,
        embed_media=local.embed_media and recorded.embed_media,
    )


def _overridden(file: Config, flags: Flags) -> Config:
    """Return one model's config, with the flags applied to it, to its targets and to its policy.

    `file` is that config as the config file gives it. If `--target` is given, only the targets that
    it names are kept. If the command line names cases, they replace the file's cases, and the
    file's `exclude` patterns and known failures are fitted to them.
    """
    config = replace(with_flags(file, flags), cases=flags.get("cases") or file.cases)
    if flags.get("cases") and file.exclude:  # The file's patterns are for the file's cases.
        kept = patterns_that_match(file.exclude, all_ids(config))
        config = replace(config, exclude=(*kept, *flags.get("exclude", ())))
    chosen = _chosen_targets(config, flags.get("target", ()))
    targets = tuple(with_flags(target, flags) for target in chosen)
    config = replace(config, targets=targets, policy=_policy_from(config.policy, flags))
    known = for_named_cases(config, file.cases)
    return replace(config, policy=replace(config.policy, known_failures=known))


def _policy_from(policy: Policy, flags: Flags) -> Policy:
    policy = with_flags(policy, flags)
    if file := flags.get("known_failures"):
        return replace(policy, known_failures=load_config(file).policy.known_failures)
    return policy


def _judging_policy(recording: Recording, file: Config | None, flags: Flags) -> Policy:
    """Return the policy by which to judge a recording again, with the flags applied.

    The policy comes from `file`, the config file that `--config` names, or from the recording if
    `file` is None. Known failures that differ from the recording's are fitted to the recording's
    model and case ids.
    """
    header, recorded = recording.header, recording.header.config
    config = _for_model(file, recorded) if file else recorded
    policy = _policy_from(config.policy, flags)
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


def _for_model(file: Config, recorded: Config) -> Config:
    """Return the config file's entry for the recorded model, or else its top-level settings."""
    own = (model for model in file.models if model.name == recorded.name)
    return next(own, replace(file, models=()))


def _config_file(flags: Flags) -> Config:
    if flags.get("config"):
        return load_config(flags["config"])
    return load_config(CONFIG_FILE) if Path(CONFIG_FILE).exists() else Config()


def _warn_of_config_above() -> None:
    """If a folder above the current one has a config file, warn on stderr that it is not read.

    The user probably meant to test that file's engine.
    """
    above = (Path(*[".."] * (depth + 1), CONFIG_FILE) for depth in range(len(Path.cwd().parents)))
    if file := next(filter(os.path.isfile, above), None):
        click.echo(
            f"Warning: {file} is not read from this folder, so the engine is {DEFAULT_ENGINE}. "
            f"To test yours, pass --config {file}",
            err=True,
        )


def _chosen_targets(config: Config, names: Sequence[str]) -> Sequence[Target]:
    _refuse_unknown_targets(names, config.targets)
    if not names:
        return config.targets
    # Each target's label becomes its name, so that the command to repeat a case picks that target.
    return [replace(each, name=each.label) for each in config.targets if each.label in names]


def _refuse_unknown_targets(names: Sequence[str], targets: Sequence[Target]) -> None:
    labels = {target.label for target in targets}
    for name in names:
        if name not in labels:
            raise InputError(f"--target: the config has no {name!r}. {suggest(name, labels)}")
