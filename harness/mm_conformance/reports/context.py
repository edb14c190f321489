"""What every report says about the run: who ran what, and how to repeat a case."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from mm_conformance.config import DEFAULT_ENGINE, DEFAULT_MODEL, Config, Target
from mm_conformance.judge.verdicts import CaseResult
from mm_conformance.policy import Policy
from mm_conformance.protocol.engine import EngineInfo
from mm_conformance.recording.entries import ReferenceLoaded, TargetLoaded
from mm_conformance.recording.file import Recording
from mm_conformance.redaction import MASK


@dataclass(frozen=True)
class Side:
    """A target or the reference. What an engine never told is None."""

    name: str
    engine: str
    model: str
    revision: str | None = None
    device: str | None = None
    dtype: str | None = None
    declare: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def description(self) -> str:
        model = f"{self.model}@{self.revision[:19]}" if self.revision else self.model
        if self.device is None:
            return f"{self.engine} (never started), {model}"
        precision = " ".join((str(self.dtype), *self.declare))
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return f"{self.engine} on {self.device} in {precision}, {model} ({versions})"


@dataclass(frozen=True)
class Context:
    config: Config | None = None
    revision: str | None = None
    targets: tuple[Side, ...] = ()
    reference: Side | None = None
    commands: dict[str, str] = field(default_factory=dict)

    @property
    def sides(self) -> list[tuple[str, Side]]:
        several = len(self.targets) > 1
        sides = [(f"Target {side.name}" if several else "Target", side) for side in self.targets]
        return [*sides, ("Reference", self.reference)] if self.reference else sides

    def repeat_command(self, case: CaseResult) -> str | None:
        command = self.commands.get(case.target)
        return command and f"{command} {_flag('only', _as_pattern(case.id))}"


def describe(recording: Recording | None, policy: Policy) -> Context:
    if recording is None:
        return Context()
    config = recording.header.config
    loaded = {each.target: each for each in recording.of_type(TargetLoaded)}
    targets = []
    for target in config.targets:
        names = target.label, target.engine_name, target.model or config.model
        found = loaded.get(target.label)
        targets.append(
            _side(names, found.identity, found.info, target.declare) if found else Side(*names)
        )
    reference = next(
        (
            _side(("reference", each.engine, config.model), each.identity, each.info, ())
            for each in recording.of_type(ReferenceLoaded)
        ),
        None,
    )
    commands = {t.label: " ".join(_command(config, t, policy)) for t in config.targets}
    revision = recording.header.model_identity or (reference.revision if reference else None)
    return Context(config, revision, tuple(targets), reference, commands)


def _side(
    names: tuple[str, str, str], identity: str | None, info: EngineInfo, declare: tuple[str, ...]
) -> Side:
    return Side(*names, identity, info.device, info.dtype, declare, info.versions)


def _command(config: Config, target: Target, policy: Policy) -> Iterator[str]:
    yield "mm-conformance run"
    yield from (shlex.quote(f"./{s}" if s.startswith("-") else s) for s in config.cases)
    plain, default = Policy(), Config()
    flags = {
        "config": [config.file],
        "target": [target.label] if config.file and len(config.targets) > 1 else [target.name],
        "model": [config.model] * (config.model != DEFAULT_MODEL),
        "revision": [config.revision],
        "target-model": [target.model],
        "engine": [target.engine_name] * (target.engine_name != DEFAULT_ENGINE),
        "device": [target.device],
        "dtype": [target.dtype],
        "declare": target.declare,
        "engine-python": [target.python],
        "engine-option": _options(target.options),
        "engine-env": _settings(target.env),
        "layers": [config.layers],
        "reference": [config.reference] * (config.reference != default.reference),
        "reference-python": [config.reference_python],
        "reference-option": _options(config.reference_options),
        "reference-device": [config.reference_device] * (config.reference_device != "cpu"),
        "allow-path": config.allow_paths,
        "allow-host": config.allow_hosts,
        "repeat": [config.repeat] * (config.repeat > 1),
        "case-timeout": [config.case_timeout] * (config.case_timeout != default.case_timeout),
        "accept": policy.accept,
        **{
            name.replace("_", "-"): [getattr(policy, name)]
            for name in vars(plain)
            if name not in ("accept", "known_failures")
            and getattr(policy, name) != getattr(plain, name)
        },
    }
    if not config.file:
        del flags["target"]
    for name, values in flags.items():
        yield from (_flag(name, str(value)) for value in values if value is not None)
    if config.trust_remote_code:
        yield "--trust-remote-code"


def _options(options: Mapping[str, object]) -> list[str]:
    return _settings({name: _as_typed(value) for name, value in options.items()})


def _as_typed(value: object) -> str:
    is_word = isinstance(value, str) and re.fullmatch(r"[a-z][\w./-]*", value)
    return str(value) if is_word and value not in ("true", "false", "null") else json.dumps(value)


def _settings(settings: Mapping[str, str]) -> list[str]:
    """A masked secret would take the place of the real one, in the config file or the shell."""
    return [f"{name}={value}" for name, value in settings.items() if MASK not in value]


def _flag(name: str, value: str) -> str:
    return f"--{name}{'=' if value.startswith('-') else ' '}{shlex.quote(value)}"


def _as_pattern(case_id: str) -> str:
    return "".join(f"[{letter}]" if letter in "*?[" else letter for letter in case_id)
