"""What a run will do, checked before any model loads."""

import json
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from mm_conformance.cases.model import Case
from mm_conformance.cases.suite import load_suite, select, shard
from mm_conformance.codec import digest, from_data, to_data
from mm_conformance.config import SELF_REFERENCE, Config, Target
from mm_conformance.engines.registry import find_adapter
from mm_conformance.engines.worker.client import find_python
from mm_conformance.errors import InputError
from mm_conformance.precision import parse_precision
from mm_conformance.recording.entries import FORMAT, Header, Planned
from mm_conformance.recording.file import FILE_NAME, Recording
from mm_conformance.recording.merging import essentials
from mm_conformance.redaction import masked, redact
from mm_conformance.run.identity import file_hash
from mm_conformance.run.out_folder import set_aside_last_run
from mm_conformance.run.recorder import sends_embeddings
from mm_conformance.run.session import Session
from mm_conformance.version import VERSION


@dataclass(frozen=True)
class Plan:
    header: Header
    cases: list[Case]


def make_plan(config: Config) -> Plan:
    check_targets(config)
    for target in config.targets:
        find_python(target.python, "engine")
    suite = load_suite(config)
    selected = select(suite, config.only, config.tags)
    cases = shard(selected, config.shard)
    if config.reference == SELF_REFERENCE:
        for case in cases:
            if not sends_embeddings(case):
                raise InputError(
                    f"{case.file or case.id}: asset: --reference self compares embeddings with raw "
                    'media. Give the asset "send": "embeddings", or leave the case out with --only.'
                )
    header = Header(
        FORMAT,
        VERSION,
        replace(config, targets=tuple(map(_without_secrets, config.targets))),
        planned=tuple(case.id for case in cases),
        selected=tuple(case.id for case in selected),
        suite=tuple(case.id for case in suite),
        cases_digest=digest([case.digest() for case in selected]),
        adapters_digest=digest([_adapter_source(target) for target in config.targets]),
    )
    return Plan(header, cases)


def _adapter_source(target: Target) -> list[str]:
    adapter = find_adapter(target.engine_name, "engine")
    if adapter.location is None or adapter.module.startswith("mm_conformance."):
        return [VERSION]
    file = Path(adapter.location)
    files = file.parent.rglob("*.py") if file.name == "__init__.py" else [file]
    return sorted(file_hash(path) for path in files if path.is_file())


def _without_secrets(target: Target) -> Target:
    return replace(target, options=masked(target.options), env=masked(target.env))


def check_targets(config: Config) -> None:
    if not config.targets:
        raise InputError("targets: there is none. Give at least one.")
    for label, count in Counter(target.label for target in config.targets).items():
        if count > 1:
            raise InputError(f"targets: {count} are called {label!r}. Give each its own `name`.")
    for target in config.targets:
        find_adapter(target.engine_name, "engine")
        parse_precision(target.dtype, target.declare)


def begin_recording(session: Session, plan: Plan, identity: str | None, resume: bool) -> Recording:
    header, path = replace(plan.header, model_identity=identity), session.out / FILE_NAME
    if resume and path.exists() and b"\n" in _first_line(session):
        recording = Recording.open(path, session.secrets)
        _check_unchanged(recording, _as_recorded(header, session.secrets))
    else:
        set_aside_last_run(session.out)
        recording = Recording.create(path, header, session.secrets)
    for case in plan.cases:
        if recording.case(case.id) is None:
            recording.append(Planned(case.id, case))
    return recording


def _first_line(session: Session) -> bytes:
    with (session.out / FILE_NAME).open("rb") as file:
        return file.readline()


def _as_recorded(header: Header, secrets: tuple[str, ...]) -> Header:
    data = to_data(
        header, lambda value: redact(value, secrets) if isinstance(value, str) else value
    )
    return from_data(Header, json.loads(json.dumps(data)))


def _check_unchanged(recording: Recording, now: Header) -> None:
    def traits(header: Header) -> dict[str, object]:
        places = [(target.python, target.env) for target in header.config.targets]
        return {
            **essentials(header),
            "--shard": header.planned,
            "--no-media": header.config.embed_media,
            "the target's environment": places,
            "the target's adapter": header.adapters_digest,
        }

    before = traits(recording.header)
    for name, value in traits(now).items():
        if before[name] != value:
            raise InputError(
                f"--resume: {recording.path} was begun with a difference in {name}. "
                "Undo that change, or run again without --resume."
            )
