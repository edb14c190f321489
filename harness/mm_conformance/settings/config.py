"""Everything that says how to run, from the config file or from flags."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mm_conformance.errors import InputError
from mm_conformance.inputs import limits
from mm_conformance.settings.policy import KnownFailure, Policy

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_ENGINE = "transformers"
CONFIG_FILE = "mm-conformance.json"
DEFAULT_OUT = "mm-conformance-out"
SELF_REFERENCE = "self"
JSONL_SUFFIXES = (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz")


def default_cache_dir() -> str:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return os.environ.get("MM_CONFORMANCE_CACHE_DIR") or str(Path(base) / "mm-conformance")


@dataclass(frozen=True)
class Target:
    """An engine under test. None stands for the default of the matching flag."""

    name: str | None = None
    engine: str | None = None
    device: str | None = None
    dtype: str = "bfloat16"
    model: str | None = None
    python: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    declare: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()

    @property
    def engine_name(self) -> str:
        return self.engine or DEFAULT_ENGINE

    @property
    def label(self) -> str:
        return self.name or self.engine_name


@dataclass(frozen=True)
class Config:
    """The fields are named as the flags of `mm-conformance run` are."""

    cases: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    shard: str | None = None
    model: str = DEFAULT_MODEL
    revision: str | None = None
    trust_remote_code: bool = False
    layers: int | None = None
    targets: tuple[Target, ...] = (Target(),)
    reference: str = "transformers"
    reference_python: str | None = None
    reference_answer: bool = False
    policy: Policy = field(default_factory=Policy)
    repeat: int = 1
    allow_paths: tuple[str, ...] = ()
    allow_hosts: tuple[str, ...] = ()
    load_timeout: float = 1800.0
    case_timeout: float = 600.0
    diagnosis_seconds: float = 180.0
    embed_media: bool = True
    overlap: bool | None = None
    cache_dir: str | None = None
    cache_megabytes: int = 2048
    file: str | None = None
    """The config file that this was read from."""
    exclude: tuple[str, ...] = ()
    reference_gigabytes: float | None = None
    reference_options: dict[str, Any] = field(default_factory=dict)
    reference_device: str = "cpu"
    prompts: tuple[str, ...] = ()
    sample: int | None = None
    lora: str | None = None
    models: tuple["Config", ...] = ()
    """If there are any, these are run in place of this one."""
    name: str | None = None
    """Of one of those."""
    reproducer: bool = False
    show_requests: bool = False
    beside_private_requests: bool = False
    """Set by a run of several models if one has a JSONL file, since they may share a server."""

    def __post_init__(self) -> None:
        names = [str(model.name).lower() for model in self.models if model.name]
        if len({name for name in names if re.fullmatch(r"[a-z0-9][a-z0-9._-]*", name)}) < len(
            self.models
        ):
            raise ValueError("each of models needs a name of its own, of letters and digits")
        if self.sample is not None and self.sample < 1:
            raise ValueError("sample must be 1 or more")
        if not 1 <= self.repeat <= limits.REPEATS:
            raise ValueError(f"repeat must be from 1 to {limits.REPEATS}")

    @property
    def has_private_requests(self) -> bool:
        """Whether the run has requests from a JSONL file."""
        has_own = any(Path(name).name.lower().endswith(JSONL_SUFFIXES) for name in self.cases)
        return has_own or self.beside_private_requests

    @property
    def is_private(self) -> bool:
        """Whether the reports must quote neither such requests nor the engines."""
        return self.has_private_requests and not self.show_requests

    @property
    def cache_path(self) -> Path:
        return Path(self.cache_dir or default_cache_dir())


def load_config(path: str | os.PathLike[str]) -> Config:
    """Read a config file. Paths in it are relative to the file."""
    # Imported here because the command line shows this module's defaults in --help.
    from mm_conformance.inputs.jsonfile import read_checked

    data = read_checked(Path(path), "config")
    entries, models = data.pop("models", []), []
    for entry in entries:
        name = re.sub(r"[^A-Za-z0-9._-]+", "-", Path(entry["model"]).name).strip(".-") or "model"
        policy = data.get("policy", {}) | entry.get("policy", {})
        models.append(_located(path, {"name": name} | data | entry | {"policy": policy}))
    names = [str(model.name).lower() for model in models]
    for name in (name for name in names if names.count(name) > 1):
        raise InputError(f"{path}: models: two are called {name!r}. Give each its own `name`.")
    return replace(_located(path, data), models=tuple(models))


def check_ranges(config: Config) -> None:
    """Hold a config that was made in Python to the ranges and names that a config file has."""
    from mm_conformance.inputs.jsonfile import checked, load_schema
    from mm_conformance.protocol.codec import json_leaf, to_data

    def given(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if value is not None}

    # A number that is not finite becomes a word, which the schema refuses.
    data = to_data(replace(config, models=()), json_leaf)
    policy = given(data["policy"] | {"file": None})
    data["known_failures"] = list(map(given, policy.pop("known_failures")))
    data |= {"policy": policy, "targets": list(map(given, data["targets"])) or None, "models": None}
    known = load_schema("config")["properties"]
    checked(
        {name: value for name, value in given(data).items() if name in known}, "config", "Config"
    )
    for model in config.models:
        check_ranges(model)


def _located(path: str | os.PathLike[str], data: dict[str, Any]) -> Config:
    from mm_conformance.protocol.codec import from_data

    known = [KnownFailure(**entry) for entry in data.pop("known_failures", [])]
    for number, entry in enumerate(known):
        if entry.status == "error" and entry.diagnosis:
            raise InputError(
                f"{path}: known_failures[{number}]: an error has no stage and no cause. "
                "Remove those, or `status`."
            )
    config = from_data(Config, {k: v for k, v in data.items() if k not in ("$schema", "format")})

    def beside(name: str) -> str:
        return os.path.normpath(Path(path).parent / name)

    def local(name: str) -> str:
        return beside(name) if os.path.exists(beside(name)) else name  # noqa: PTH110 (never raises)

    def program(name: str | None) -> str | None:
        """A bare name is looked up on PATH, as in a shell."""
        if not name or "/" not in name or name.startswith("~"):
            return name
        return beside(name) if "/" in beside(name) else f"./{beside(name)}"

    def adapter(name: str) -> str:
        file, _, kind = name.rpartition(":")
        return f"{beside(file)}:{kind}" if file.endswith(".py") else name

    def located(target: Target) -> Target:
        model, engine = target.model and local(target.model), target.engine
        return replace(
            target, model=model, python=program(target.python), engine=engine and adapter(engine)
        )

    def narrowed(entry: KnownFailure) -> KnownFailure:
        engine, model = entry.engine and adapter(entry.engine), entry.model and local(entry.model)
        return replace(entry, engine=engine, model=model)

    return replace(
        config,
        file=str(path),
        cases=tuple(name if name.startswith("@") else beside(name) for name in config.cases),
        model=local(config.model),
        lora=config.lora and local(config.lora),
        targets=tuple(map(located, config.targets)),
        reference=adapter(config.reference),
        reference_python=program(config.reference_python),
        allow_paths=tuple(map(beside, config.allow_paths)),
        policy=replace(config.policy, known_failures=tuple(map(narrowed, known))),
    )
