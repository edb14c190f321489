"""Carries out one run of the serving benchmark, and sums it up as a row for the ledger."""

import json
import multiprocessing
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from benchmarks import openvino_exports
from benchmarks.serving.measuring import measured
from benchmarks.serving.targets import Run
from mm_conformance import Config, Target
from testbed import miniatures, onnx_export
from testbed.components import downloaded


def perform(run: Run, work: Path, *, is_cold: bool) -> dict[str, Any]:
    """Run `stress` in a new process, and return what it has found and what that has cost.

    With `is_cold`, the reference's cache starts empty.
    """
    model, cache = _model(run, work), work / (f"cache-{run.name}" if is_cold else "cache")
    if is_cold:
        shutil.rmtree(cache, ignore_errors=True)
    config = Config(
        model=model,
        targets=(_target(run, model, work),),
        stress=True,
        cache_dir=str(cache),
        **run.settings,
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measured, config, work / "out" / run.name).result()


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
            elif run.model == "toy":
                draft.mkdir()
                (draft / "toy.json").write_text("{}")
            else:
                getattr(miniatures, run.model)(draft)
            draft.rename(folder)
    return str(folder)


def _target(run: Run, model: str, work: Path) -> Target:
    """Return the run's target with the model put into its command, or exported to its format."""
    target = run.target
    if command := target.options.get("command"):
        return replace(target, options={"command": [w.replace("{model}", model) for w in command]})
    if target.engine not in ("onnxruntime", "openvino"):
        return target
    if not (folder := work / "models" / f"{Path(model).name}-{target.engine}").exists():
        draft = folder.with_name(f"{folder.name}.new")
        if target.engine == "openvino":
            with tempfile.TemporaryDirectory() as source:
                _as_published(run, model, Path(source))
                openvino_exports.export(str(target.python), source, draft)
        else:
            onnx_export.in_parts(Path(model), draft)
        draft.rename(folder)
    return replace(target, model=str(folder))


def _as_published(run: Run, model: str, folder: Path) -> None:
    """Write the shortened model's weights into `folder`, with the published config and tokenizer.

    OpenVINO's exporter has an older transformers. That cannot read a newly saved tokenizer, and it
    silently loses the RoPE base of a newly saved config.
    """
    published = Path(downloaded(run.model))
    for file in (*published.glob("tokenizer*.json"), Path(model) / "model.safetensors"):
        shutil.copy(file, folder)
    config = json.loads((published / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": run.layers}))
