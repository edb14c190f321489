"""Carries out one run of the serving benchmark, and sums it up as a row for the ledger."""

import shutil
import subprocess
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from benchmarks import openvino_exports
from benchmarks.serving.targets import Run
from mm_conformance import Config, Target, run_cases
from testbed import miniatures, onnx_export
from testbed.components import downloaded

# So that the outcome does not depend on the speed of the machine.
_DIAGNOSIS_SECONDS, _RARE_DIAGNOSIS_SECONDS = 1200, 180


def perform(run: Run, work: Path, *, is_fault: bool) -> dict[str, Any]:
    """Run `stress`, and return what it has found and how long that took."""
    model = _model(run, work)
    seconds = _DIAGNOSIS_SECONDS if run.needs or not is_fault else _RARE_DIAGNOSIS_SECONDS
    config = Config(
        model=model,
        targets=(_target(run.target, model, work),),
        stress=True,
        diagnosis_seconds=seconds,
        cache_dir=str(work / "cache"),
        **run.settings,
    )
    began = time.monotonic()
    results = run_cases(config, work / "out" / run.name)
    (serving,) = results.serving
    shares = (c.figure.ratio / c.figure.limit for c in results.cases if c.figure)
    return {
        "name": run.name,
        "commit": _commit(),
        "verdict": results.verdict,
        "requests": serving.requests,
        "went_wrong": serving.wrong + serving.unanswered,
        "nearest_to_limit": round(max(shares, default=0), 2),
        "stages": sorted({str(finding.stage) for finding in results.findings}),
        "condition": serving.condition,
        "shrunk_to": sum(len(burst.arrivals) for burst in serving.schedule),
        "conditions": asdict(serving.conditions),
        "seconds": {"all": round(time.monotonic() - began)}
        | {phase: round(spent) for phase, spent in results.seconds.items()},
    }


def _commit() -> str:
    words = ["git", "rev-parse", "--short", "HEAD"]
    return subprocess.check_output(words, cwd=Path(__file__).parent, text=True).strip()


def _model(run: Run, work: Path) -> str:
    """Return the run's model: a real one, a copy with fewer layers, or a miniature by its name."""
    if "/" in run.model and not run.layers:
        return run.model
    folder = work / "models" / f"{Path(run.model).name}-{run.layers}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            draft = folder.with_name(f"{folder.name}.new")
            shutil.rmtree(draft, ignore_errors=True)
            if run.layers:
                miniatures.with_fewer_layers(downloaded(run.model), draft, run.layers)
            else:
                getattr(miniatures, run.model)(draft)
            draft.rename(folder)
    return str(folder)


def _target(target: Target, model: str, work: Path) -> Target:
    """Return the target with the model put into its command, or exported to its format."""
    if command := target.options.get("command"):
        return replace(target, options={"command": [w.replace("{model}", model) for w in command]})
    if target.engine not in ("onnxruntime", "openvino"):
        return target
    if not (folder := work / "models" / f"{Path(model).name}-{target.engine}").exists():
        draft = folder.with_name(f"{folder.name}.new")
        if target.engine == "openvino":
            openvino_exports.export(str(target.python), model, draft)
        else:
            onnx_export.in_parts(Path(model), draft)
        draft.rename(folder)
    return replace(target, model=str(folder))
