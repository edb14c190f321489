"""What every report says about the run: who ran what, and how to repeat a case."""

import glob
import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mm_conformance.judge.verdicts import CaseResult, Results
from mm_conformance.protocol.engine import EngineInfo
from mm_conformance.recording.entries import ReferenceLoaded, TargetLoaded
from mm_conformance.recording.file import Recording
from mm_conformance.reports.tested import Tested, tested_in
from mm_conformance.settings.config import DEFAULT_OUT, Config
from mm_conformance.settings.policy import Policy
from mm_conformance.settings.target import Target
from mm_conformance.storage.redaction import MASK

_OF_A_RUN = ("reference", "reference_device", "repeat", "case_timeout", "load_timeout")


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
    tested: Tested = field(default_factory=Tested)
    parts: dict[str, "Context"] = field(default_factory=dict)
    """By model, in a run of several."""

    @property
    def facts(self) -> list[tuple[str, str]]:
        """Each with its title."""
        own = [(f"{n}, {title.lower()}", s) for n, p in self.parts.items() for title, s in p._sides]
        return [*self.tested.facts, *((title, s.description) for title, s in own or self._sides)]

    def cautions(self, results: Results) -> tuple[str, ...]:
        """List what a reader must know before relying on the verdict."""
        return *results.loosened, *self.tested.cautions

    @property
    def _sides(self) -> list[tuple[str, Side]]:
        several = len(self.targets) > 1
        sides = [(f"Target {side.name}" if several else "Target", side) for side in self.targets]
        return sides + ([("Reference", self.reference)] if self.reference else [])

    def repeat_command(self, case: CaseResult) -> str | None:
        """A case that passes stands for a common bias, which only all cases together show."""
        if case.status == "pass":
            return self.run_command(case.target, case.model)
        command = self.parts.get(case.model or "", self).commands.get(case.target)
        return command and f"{command} {_flag('only', glob.escape(case.own_id))}"

    def run_command(self, target: str | None, model: str | None = None) -> str | None:
        """For the run's own choice of cases on that target, or on the first."""
        part = self.parts.get(model or "", self)
        command = part.commands.get(target or next(iter(part.commands), ""))
        if not command or not part.config:
            return None
        only = (_flag("only", pattern) for pattern in part.config.only)
        return " ".join((command, *only, *(_flag("tag", tag) for tag in part.config.tags)))

    def further_command(self, case: CaseResult) -> str | None:
        """The one that takes its diagnosis further."""
        part, command = self.parts.get(case.model or "", self), self.repeat_command(case)
        if not command or not part.config or not case.inquiry.tried:
            return None
        target = next(t for t in part.config.targets if t.label == case.target)
        if case.inquiry.is_out_of_time:
            return (
                f"{command} --diagnosis-seconds {max(4 * part.config.diagnosis_seconds, 900):.0f}"
            )
        if case.module or (case.stage == "media" and case.inquiry.modules):
            return f"{command} --reproducer"
        is_blurred = target.dtype != "float32" and not target.declare and not case.stage
        return f"{command} --dtype float32" if is_blurred else f"{command} --repeat 3"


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
    out = _flag("out", _another_folder(recording.path))
    commands = {
        target.label: " ".join(
            (*_command(config, recording.header.configured, target, policy), out)
        )
        for target in config.targets
    }
    revision = recording.header.model_identity or (reference.revision if reference else None)
    return Context(config, revision, tuple(targets), reference, commands, tested_in(recording))


def _another_folder(recording: Path) -> str:
    """One for a repeat, which must leave this run's reports as they are."""
    names = ("repeat", *(f"repeat-{n}" for n in range(2, len(recording.absolute().parts) + 2)))
    return f"{DEFAULT_OUT}/{next(n for n in names if n not in recording.absolute().parts)}"


def _side(
    names: tuple[str, str, str], identity: str | None, info: EngineInfo, declare: tuple[str, ...]
) -> Side:
    return Side(*names, identity, info.device, info.dtype, declare, info.versions)


def _command(
    config: Config, configured: Config | None, target: Target, policy: Policy
) -> Iterator[str]:
    """Yield the words of the command that runs one target again. `configured` is its file's."""
    yield "mm-conformance run"
    yield from (shlex.quote(f"./{s}" if s.startswith("-") else s) for s in config.cases)
    default, file = Config(), configured or Config()
    # Under --engine, a target with no name has another label than it has in the file.
    alike = [each for each in file.targets if each.label == target.label] or file.targets
    # A recording of 1.0.0 does not say what the file held. Its command then gives the whole policy,
    # and no variable.
    is_file_unknown = bool(config.file and not configured)
    own = replace(Target(), env=target.env) if is_file_unknown else alike[0]

    def unless_usual(name: str, *holders: object) -> list[object]:
        """A flag can be left out only if the default and the file both have its value."""
        value, *usual = (getattr(holder, name) for holder in holders)
        return [] if all(value == each for each in usual) else [value]

    awaits_diagnosis = any(entry.diagnosis for entry in policy.known_failures)
    flags: dict[str, Sequence[object]] = {
        "config": [config.file],
        "only-model": [config.name],
        "target": [target.label] if config.file and len(config.targets) > 1 else [target.name],
        "model": unless_usual("model", config, default, file),
        "revision": [config.revision],
        "lora": [config.lora],
        "prompt": config.prompts,
        "sample": [config.sample],
        "exclude": config.exclude,
        "target-model": [target.model],
        "engine": unless_usual("engine_name", target, Target(), own),
        "device": [target.device],
        "dtype": [target.dtype],
        "declare": target.declare,
        "lacks": target.lacks,
        "engine-python": [target.python],
        "engine-option": _options(target.options, own.options),
        "engine-env": _settings({n: v for n, v in target.env.items() if own.env.get(n) != v}),
        "layers": [config.layers],
        "reference-python": [config.reference_python],
        "reference-option": _options(config.reference_options, file.reference_options),
        "allow-path": config.allow_paths,
        "allow-host": config.allow_hosts,
        **{name.replace("_", "-"): unless_usual(name, config, default, file) for name in _OF_A_RUN},
        "diagnosis-seconds": unless_usual("diagnosis_seconds", config, file) * awaits_diagnosis,
        "reference-gigabytes": [config.reference_gigabytes],
        "accept": policy.accept,
        "known-failures": [policy.file],
        **{
            name.replace("_", "-"): unless_usual(name, policy, default.policy, file.policy)
            or [getattr(policy, name)] * is_file_unknown
            for name in vars(policy)
            if name not in ("accept", "known_failures", "file")
        },
    }
    if not config.file:
        del flags["target"]
    for name, values in flags.items():
        yield from (_flag(name, str(value)) for value in values if value is not None)
    if config.trust_remote_code:
        yield "--trust-remote-code"
    if not config.embed_media:
        yield "--no-media"


def _options(options: Mapping[str, object], in_the_file: Mapping[str, object]) -> list[str]:
    """The command names the config file, and so need not publish what that holds."""
    given = {n: v for n, v in options.items() if n not in in_the_file or in_the_file[n] != v}
    return _settings({name: _as_typed(value) for name, value in given.items()})


def _as_typed(value: object) -> str:
    is_word = isinstance(value, str) and re.fullmatch(r"[a-z][\w./-]*", value)
    return str(value) if is_word and value not in ("true", "false", "null") else json.dumps(value)


def _settings(settings: Mapping[str, str]) -> list[str]:
    """A masked secret would take the place of the real one, in the config file or the shell."""
    return [f"{name}={value}" for name, value in settings.items() if MASK not in value]


def _flag(name: str, value: str) -> str:
    return f"--{name}{'=' if value.startswith('-') else ' '}{shlex.quote(value)}"
