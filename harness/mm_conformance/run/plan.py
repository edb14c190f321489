"""Works out what a run will do, and checks its settings before any model loads."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mm_conformance.cases.model import Case
from mm_conformance.cases.schedule_file import read_schedule, refuse_unknown_requests
from mm_conformance.cases.shards import cases_of_shard
from mm_conformance.cases.suite import load_selection
from mm_conformance.errors import InputError
from mm_conformance.protocol.codec import digest
from mm_conformance.protocol.precision import parse_precision
from mm_conformance.protocol.serving import Burst
from mm_conformance.recording import manifest
from mm_conformance.recording.entries import FORMAT, Header
from mm_conformance.run.dates import today
from mm_conformance.run.identity import file_hash
from mm_conformance.settings.config import SELF_REFERENCE, Config
from mm_conformance.settings.loading import load_config
from mm_conformance.settings.target import Target
from mm_conformance.storage.redaction import masked
from mm_conformance.version import VERSION
from mm_conformance.worker.client import find_python
from mm_conformance.worker.registry import adapter_of


@dataclass(frozen=True)
class Plan:
    """The cases that a run will put to its targets, and the header for the run's recording."""

    header: Header
    cases: list[Case]
    schedule: tuple[Burst, ...] = ()
    """The bursts of `--schedule`. It is empty if there is no such file."""


def make_plan(config: Config) -> Plan:
    """Select the cases and build the recording's header. Raise `InputError` for a bad setting."""
    check_targets(config)
    for target in config.targets:
        find_python(target.python, "engine")
    selection = load_selection(config)
    cases = [_unfit_without_lora(case, config) for case in cases_of_shard(selection.cases, config)]
    schedule = _given_schedule(config, cases)
    if config.reference == SELF_REFERENCE:
        for case in cases:
            if not case.sends_embeddings:
                raise InputError(
                    f"{case.file or case.id}: asset: --reference self compares embeddings with raw "
                    'media. Give the asset "send": "embeddings", or leave the case out with --only.'
                )
    selected = tuple(case.id for case in selection.cases)
    on_base_model = [case.id for case in selection.cases if case.on_base_model]
    cases_digest = digest([*(case.digest() for case in selection.cases), *on_base_model])
    adapters_digest = digest([_adapter_source(target) for target in config.targets])
    header = Header(
        FORMAT,
        VERSION,
        _without_secrets(config),
        planned=tuple(case.id for case in cases),
        selected=selected,
        suite=selection.found,
        cases_digest=cases_digest,
        adapters_digest=adapters_digest,
        manifest=manifest.of_release(VERSION)
        | manifest.of_settings(config)
        | manifest.of_selection(selected, cases_digest)
        | manifest.of_cases(cases)
        | manifest.of_schedule(schedule)
        | manifest.of_adapters(adapters_digest),
        date=today(),
        excluded=selection.excluded,
        notes=(*selection.notes, *selection.samples, *_stress_notes(config)),
        configured=_configured(config),
    )
    return Plan(header, cases, schedule)


def _given_schedule(config: Config, cases: Sequence[Case]) -> tuple[Burst, ...]:
    """Return the bursts of `--schedule`, if any. Raise `InputError` if `stress` cannot run so."""
    if config.stress and config.reference == SELF_REFERENCE:
        raise InputError("--reference: `stress` needs a reference other than `self`. Leave it out.")
    if not config.schedule:
        return ()
    if not config.stress:
        raise InputError("schedule: only a run with `stress` replays one. Set that too.")
    if config.shard:
        raise InputError("--shard: a given --schedule cannot be divided. Leave one of them out.")
    refuse_unknown_requests(config.schedule, bursts := read_schedule(config.schedule), cases)
    return bursts


def _stress_notes(config: Config) -> list[str]:
    if config.stress and config.overlap:
        return ["`stress` scores after the target has finished, so --overlap has no effect."]
    return []


def _unfit_without_lora(case: Case, config: Config) -> Case:
    """Return the case, marked as unfit if it needs a LoRA adapter and the config names none."""
    is_lacking = not config.lora and any(request.lora for request in case.requests)
    return replace(case, unfit="it needs an adapter, from --lora") if is_lacking else case


def _adapter_source(target: Target) -> list[str]:
    """Return the hashes of the Python files of the target's adapter, which identify its code.

    For a built-in adapter, or one whose files are unknown, return mm-conformance's version instead.
    """
    adapter = adapter_of(target)
    if adapter.location is None or adapter.module.startswith("mm_conformance."):
        return [VERSION]
    file = Path(adapter.location)
    files = file.parent.rglob("*.py") if file.name == "__init__.py" else [file]
    return sorted(file_hash(path) for path in files if path.is_file())


def _without_secrets(config: Config) -> Config:
    targets = (replace(t, options=masked(t.options), env=masked(t.env)) for t in config.targets)
    options = masked(config.reference_options)
    return replace(config, targets=tuple(targets), reference_options=options)


def _configured(config: Config) -> Config | None:
    """Return this model's settings from the config file alone, without the command line's flags.

    Return None if there is no config file, or if the file is not valid by itself.
    """
    with contextlib.suppress(InputError):
        if config.file:
            whole = load_config(config.file)
            own = (model for model in whole.models if model.name == config.name)
            return _without_secrets(next(own, replace(whole, models=())))
    return None


def check_targets(config: Config) -> None:
    """Raise `InputError` if there is no target, or two share a label, or one is misconfigured.

    Of a target's settings, only the engine's name and the precision are checked.
    """
    if not config.targets:
        raise InputError("targets: there is none. Give at least one.")
    for label, count in Counter(target.label for target in config.targets).items():
        if count > 1:
            raise InputError(f"targets: {count} are called {label!r}. Give each its own `name`.")
    for target in config.targets:
        adapter_of(target)
        parse_precision(target.dtype, target.declare)
