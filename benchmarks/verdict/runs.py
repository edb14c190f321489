"""Each entry of the catalogue as one run of the product."""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from benchmarks.resumable import last_commit
from benchmarks.verdict import experts, foreign, modules
from benchmarks.verdict.catalogue import FAULTS, HEALTHY, MODELS, SWEEPS, Fault, Healthy
from benchmarks.verdict.healthy_cases import requests_of
from benchmarks.verdict.ledger import Finished
from benchmarks.verdict.media import ASSETS, TUNING, Half
from benchmarks.verdict.outcomes import NotJudgedError, outcome_of
from benchmarks.verdict.triggers import CaseData, cases_for
from benchmarks.vllm_on_cpu import VLLM_ENV, VLLM_OPTIONS
from mm_conformance.recording.file import FILE_NAME, Recording
from mm_conformance.reports.progress import Progress
from mm_conformance.results.run import Results
from mm_conformance.run import commands
from mm_conformance.run.session import open_session
from mm_conformance.settings.config import Config
from mm_conformance.settings.policy import Policy
from mm_conformance.settings.target import Target

_ENGINE = "benchmarks.verdict.engine:PlantedEngine"
_VLLM = "benchmarks.verdict.planted_vllm:PlantedVllm"
# So that the outcome does not depend on the speed of the machine.
_AMPLE_SECONDS = 3600


@dataclass(frozen=True)
class Run:
    group: str
    """`faults`, `healthy`, `sweeps`, `experts`, `foreign` or `modules`."""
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
    def as_black_box(self) -> Path:
        """For a mixture of experts: the same answers, scored without their routing."""
        return self.out / "black-box"


def all_runs() -> Iterator[Run]:
    for half in FAULTS:
        yield from (Run("faults", half.name, fault, half) for fault in FAULTS[half])
        yield from (Run("healthy", half.name, variant, half) for variant in HEALTHY.get(half, ()))
    for planting, faults in SWEEPS.items():
        yield from (Run("sweeps", planting, fault, TUNING) for fault in faults)
    for half in experts.FAULTS:
        entries = *experts.FAULTS[half], *experts.HEALTHY[half]
        yield from (Run("experts", half.name, entry, half) for entry in entries)
    for half, variants in foreign.HEALTHY.items():
        yield from (Run("foreign", half.name, variant, half) for variant in variants)
    for half, faults in modules.FAULTS.items():
        yield from (Run("modules", half.name, fault, half) for fault in faults)


def perform(
    run: Run, start_worker: Callable[..., Any], vllm_python: str
) -> tuple[str, Finished | None]:
    """What the product said, and the outcome unless the run must be resumed."""
    folder = Path("cases", run.name.replace("/", "-"))
    folder.mkdir(parents=True, exist_ok=True)
    for name, case in _cases(run).items():
        (folder / f"{name}.json").write_text(json.dumps(case), "utf-8")
    is_fault = isinstance(run.entry, Fault)
    config = Config(
        cases=(str(folder),),
        model=_model(run.entry),
        targets=(_target(run.entry, vllm_python),),
        allow_paths=(str(ASSETS),),
        case_timeout=_AMPLE_SECONDS,
        diagnosis_seconds=None if run.group != "sweeps" and is_fault else 0,
        embed_media=False,
        # llama.cpp tells no prompt ids, and is asked only for text.
        policy=Policy(
            accept=("no-prompt-ids", "no-media") if "llama.cpp" in run.name else (),
            tolerance=getattr(run.entry, "tolerance", 1.0),
        ),
        cache_dir="cache",
        cache_megabytes=8192,
    )
    run.out.mkdir(parents=True, exist_ok=True)
    session = replace(open_session(config, run.out, Progress(None)), start_worker=start_worker)
    results = commands.run(session, resume=True)
    texts = [results.headline, *(each.text for each in (*results.findings, *results.problems))]
    if run.group == "experts" and results.complete:
        results = _score_as_black_box(run, replace(config, diagnosis_seconds=0), start_worker)
        texts.append(f"As a black box: {results.headline}")
    try:
        return ". ".join(texts), _finished(run) if results.complete else None
    except NotJudgedError as error:
        return ". ".join([*texts, str(error)]), None


def _finished(run: Run) -> Finished:
    untold = outcome_of(run.as_black_box) if run.group == "experts" else None
    cpu = torch.backends.cpu.get_cpu_capability()
    return Finished(run.name, last_commit(), cpu, outcome_of(run.out), untold)


def _score_as_black_box(run: Run, config: Config, start_worker: Callable[..., Any]) -> Results:
    run.as_black_box.mkdir(exist_ok=True)
    lines = map(json.loads, (run.out / FILE_NAME).read_text("utf-8").splitlines())
    kept = [line for line in lines if line["entry"] in ("header", "case", "target", "answers")]
    for answer in (answer for line in kept for answer in line.get("answers", ())):
        del answer["routing"]
    (source := run.out / "untold.jsonl").write_text("".join(f"{json.dumps(k)}\n" for k in kept))
    session = open_session(config, run.as_black_box, Progress(None))
    session = replace(session, start_worker=start_worker)
    return commands.score(session, Recording.open(source))


def _model(entry: Fault | Healthy) -> str:
    if entry.model not in experts.MINIATURES:
        return entry.model or MODELS[entry.kind]
    with FileLock(f"locks/{entry.model}"):
        if not (folder := Path("models", entry.model).absolute()).exists():
            experts.MINIATURES[entry.model](folder.with_suffix(".new")).rename(folder)
    return str(folder)


def _cases(run: Run) -> dict[str, CaseData]:
    entry = run.entry
    if isinstance(entry, Fault):
        return dict(itertools.islice(cases_for(entry.trigger, run.half).items(), entry.cases))
    variants = {"experts": experts.HEALTHY, "foreign": foreign.HEALTHY}.get(run.group, HEALTHY)[
        run.half
    ]
    earlier = variants[: variants.index(entry)]
    start = sum(v.requests for v in earlier if (v.kind, v.model) == (entry.kind, entry.model))
    stream = requests_of(entry.kind, run.half)
    requests = [r | entry.fields for r in itertools.islice(stream, start, start + entry.requests)]
    return {
        f"{first:03}": {"requests": requests[first : first + entry.batch]}
        for first in range(0, len(requests), entry.batch)
    }


def _target(entry: Fault | Healthy, vllm_python: str) -> Target:
    target = Target("target", _ENGINE, "cpu", entry.dtype, declare=entry.declare)
    options = {"plant": entry.plant, "remember": True}
    if isinstance(entry, Fault) and entry.engine == "vllm":
        options = {"plant": entry.plant, **VLLM_OPTIONS, **entry.options}
        return replace(target, engine=_VLLM, python=vllm_python, options=options, env=VLLM_ENV)
    if isinstance(entry, Fault):
        return replace(target, options={**options, **entry.options}, env=entry.env)
    if entry.engine in foreign.ENGINES:
        return foreign.target_for(entry)
    if entry.engine == "vllm":
        options = {**VLLM_OPTIONS, **entry.options}
        return replace(target, engine="vllm", python=vllm_python, options=options, env=VLLM_ENV)
    env = {"OMP_NUM_THREADS": str(entry.threads)} if entry.threads else {}
    return replace(target, options={**options, **entry.options}, env=env)
