"""Reads from a recording what its run has tested: the engines, the model and the checkout."""

from collections.abc import Iterator
from dataclasses import replace

from mm_conformance.checkout.origin import Commit
from mm_conformance.protocol.engine import EngineInfo
from mm_conformance.recording.entries import ReferenceLoaded, TargetLoaded
from mm_conformance.recording.file import Recording
from mm_conformance.reports.settings import listed_settings
from mm_conformance.results.tested import ModelIdentity, Provenance, Side


def tested_in(recording: Recording) -> Provenance:
    """Return what a recording's run has tested: its engines, model, commits and settings."""
    config, loads = recording.header.config, recording.of_type(TargetLoaded)
    last_loads, targets = {load.target: load for load in loads}, []
    for target in config.targets:
        side = Side(target.label, target.engine_name, target.model or config.model)
        if load := last_loads.get(target.label):
            side = replace(_as_loaded(side, load.identity, load.info), declare=target.declare)
        targets.append(side)
    references = [
        _as_loaded(Side("reference", each.engine, config.model), each.identity, each.info)
        for each in recording.of_type(ReferenceLoaded)[:1]
    ]
    revision = recording.header.model_identity or next((r.revision for r in references), None)
    tested = Provenance(
        tuple(targets),
        tuple(references),
        models={"": ModelIdentity(config.model, revision)},
        commits=_commits(recording),
        packages=tuple(dict.fromkeys(package for load in loads for package in load.packages)),
        is_set_up=any(load.is_set_up for load in loads),
    )
    return replace(tested, settings=listed_settings(config, tested))


def cautions_about(recording: Recording) -> list[str]:
    """Return a sentence for each sign that a run may not have tested the checkout's code.

    The signs are that the engine imported a package of the checkout from elsewhere or with other
    code, that it imported none after `setup`, and that the cases ran on several commits.
    """
    cautions = [caution for load in recording.of_type(TargetLoaded) for caution in _cautions(load)]
    if len({commit.sha for commit in _commits(recording)}) > 1:
        cautions.append("The cases did not all run on one commit.")
    return list(dict.fromkeys(cautions))


def _as_loaded(side: Side, identity: str | None, info: EngineInfo) -> Side:
    return replace(
        side, revision=identity, device=info.device, dtype=info.dtype, versions=info.versions
    )


def _commits(recording: Recording) -> tuple[Commit, ...]:
    commits = [load.commit for load in recording.of_type(TargetLoaded)] or [recording.header.commit]
    return tuple(dict.fromkeys(filter(None, commits)))


def _cautions(load: TargetLoaded) -> Iterator[str]:
    strays = [each for each in load.packages if each.relation in ("alike", "unlike")]
    for package in strays:
        stray = f"The checkout holds {package.name}, but the engine imports it from {package.path}"
        if package.relation == "alike":
            yield f"{stray}. Its Python files are the same; compiled code was not compared."
        else:
            yield f"{stray}, whose code differs. To test the checkout's, install that with `setup`."
    if load.is_set_up and load.has_python and all(p.relation == "none" for p in load.packages):
        yield "`setup` has run, but the engine imports no package of the checkout."
