"""Each entry of the catalogue as one run of the product."""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.verdict.catalogue import FAULTS, HEALTHY, MODELS, SWEEPS, Fault, Healthy
from benchmarks.verdict.healthy_cases import requests_of
from benchmarks.verdict.media import ASSETS, TUNING, Half
from benchmarks.verdict.triggers import CaseData, cases_for
from benchmarks.vllm_on_cpu import VLLM_ENV, VLLM_OPTIONS
from mm_conformance.config import Config, Target
from mm_conformance.reports.progress import Progress
from mm_conformance.run import commands
from mm_conformance.run.session import open_session

_ENGINE = "benchmarks.verdict.engine:PlantedEngine"
# So that the outcome does not depend on the speed of the machine.
_AMPLE_SECONDS = 3600


@dataclass(frozen=True)
class Run:
    group: str
    """`faults`, `healthy` or `sweeps`."""
    part: str
    """The half, or the planting that is swept."""
    entry: Fault | Healthy
    half: Half

    @property
    def name(self) -> str:
        return f"{self.group}/{self.part}/{self.entry.name}"

    @property
    def out(self) -> Path:
        return Path("runs", self.name)

    @property
    def is_done(self) -> bool:
        return (self.out / "done").exists()


def all_runs() -> Iterator[Run]:
    for half in FAULTS:
        yield from (Run("faults", half.name, fault, half) for fault in FAULTS[half])
        yield from (Run("healthy", half.name, variant, half) for variant in HEALTHY[half])
    for planting, faults in SWEEPS.items():
        yield from (Run("sweeps", planting, fault, TUNING) for fault in faults)


def perform(run: Run, start_worker: Callable[..., Any], vllm_python: str) -> str:
    folder = Path("cases", run.name.replace("/", "-"))
    folder.mkdir(parents=True, exist_ok=True)
    for name, case in _cases(run).items():
        (folder / f"{name}.json").write_text(json.dumps(case), "utf-8")
    config = Config(
        cases=(str(folder),),
        model=MODELS[run.entry.kind],
        targets=(_target(run.entry, vllm_python),),
        allow_paths=(str(ASSETS),),
        case_timeout=_AMPLE_SECONDS,
        diagnosis_seconds=_AMPLE_SECONDS if run.group == "faults" else 0,
        embed_media=False,
        cache_dir="cache",
        cache_megabytes=8192,
    )
    run.out.mkdir(parents=True, exist_ok=True)
    session = replace(open_session(config, run.out, Progress(None)), start_worker=start_worker)
    results = commands.run(session, resume=True).results
    if results.complete:
        (run.out / "done").touch()
    texts = [each.text for each in (*results.findings, *results.problems)]
    return ". ".join([results.headline, *texts])


def _cases(run: Run) -> dict[str, CaseData]:
    entry = run.entry
    if isinstance(entry, Fault):
        return cases_for(entry.trigger, run.half)
    earlier = HEALTHY[run.half][: HEALTHY[run.half].index(entry)]
    start = sum(variant.requests for variant in earlier if variant.kind == entry.kind)
    stream = requests_of(entry.kind, run.half)
    requests = [r | entry.fields for r in itertools.islice(stream, start, start + entry.requests)]
    return {
        f"{first:03}": {"requests": requests[first : first + entry.batch]}
        for first in range(0, len(requests), entry.batch)
    }


def _target(entry: Fault | Healthy, vllm_python: str) -> Target:
    target = Target("target", _ENGINE, "cpu", entry.dtype, declare=entry.declare)
    options = {"plant": entry.plant, "remember": True}
    if isinstance(entry, Fault):
        return replace(target, options=options)
    if entry.engine == "vllm":
        options = {**VLLM_OPTIONS, **entry.options}
        return replace(target, engine="vllm", python=vllm_python, options=options, env=VLLM_ENV)
    env = {"OMP_NUM_THREADS": str(entry.threads)} if entry.threads else {}
    return replace(target, options={**options, **entry.options}, env=env)
