"""Judges engines on SmolLM2 in each stored format: `python -m benchmarks.formats`.

Each checkpoint is the reference for three targets: transformers on the weights as the format's own
library reads them, the same with those weights at 7/8, and where one runs here, a real
engine on the checkpoint itself. The first two round their activations if those have 4 bits.
"""

import json
import os
import shutil
import statistics
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from benchmarks.verdict.workers import Workers
from benchmarks.vllm_on_cpu import VLLM_ENV, VLLM_OPTIONS, VLLM_PYTHON
from mm_conformance.reports.progress import Progress
from mm_conformance.run import commands
from mm_conformance.run.session import open_session
from mm_conformance.settings.config import Config
from mm_conformance.settings.policy import Policy
from mm_conformance.settings.target import Target
from testbed import miniatures
from testbed.components import ROOT, SMOLLM2, downloaded, interpreter, llama_cpp
from testbed.quantised import checkpoints
from testbed.quantised.engine import ENGINE

_NAMES = (
    *("ct-fp8", "ct-fp8-static-kv", "ct-int8", "ct-int4", "ct-nvfp4-weights", "ct-nvfp4"),
    *("ct-mxfp4-weights", "ct-mxfp4", "block-fp8", "mxfp8", "deepseek-v4", "awq", "gptq"),
    *("bnb-nf4", "bnb-int8", "mxfp4", "modelopt-fp8-kv", "modelopt-fp8-blocks", "modelopt-mxfp8"),
    *("modelopt-nvfp4-weights", "modelopt-nvfp4", "auto-round-int4", "auto-round-mxfp4"),
    *("quark-fp8-rows", "quark-uint4", "quark-mxfp4", "mlx-4bit", "mlx-mxfp4", "gguf-q4_k_m"),
)
# The formats for which vLLM's CPU build has a kernel.
_ON_VLLM = ("ct-fp8", "ct-int8", "ct-int4", "awq", "gptq", "auto-round-int4")
# How the emulating engine rounds the activations of the formats that have 4 bits for them.
_ROUNDINGS = {
    **dict.fromkeys(("ct-nvfp4", "modelopt-nvfp4"), "nvfp4"),
    **dict.fromkeys(("ct-mxfp4", "auto-round-mxfp4", "quark-mxfp4"), "mxfp4-nearest"),
}
_TOKENS = 16


def own_engine(name: str, stored: Path) -> Target | None:
    """A real engine that loads the checkpoint itself, or None if this CPU has none."""
    if name in _ON_VLLM:
        return Target("vLLM", "vllm", python=str(VLLM_PYTHON), options=VLLM_OPTIONS, env=VLLM_ENV)
    if name.startswith("mlx"):
        return Target("MLX", "mlx", python=interpreter("mlx"))
    if name.startswith("gguf"):
        server = [str(llama_cpp() / "bin/llama-server"), "--host", "127.0.0.1", "--port", "{port}"]
        command = [*server, "--model", str(stored / "model.gguf"), "--ctx-size", "2048"]
        return Target("llama.cpp", "openai", options={"command": command})
    if name in _ROUNDINGS and not name.startswith("modelopt"):
        return Target("library", python=interpreter("quantisers"))
    return None


def judge(name: str, source: Path, workers: Workers) -> None:
    stored = Path(name, "stored")
    targets = [
        Target(label, model=str(checkpoints.dequantised(source, stored, Path(name, label), scale)))
        for label, scale in (("healthy", 1), ("faulty", 7 / 8))
    ]
    if name in _ROUNDINGS:
        targets = [
            replace(t, engine=ENGINE, options={"rounding": _ROUNDINGS[name]}) for t in targets
        ]
    runs = [("emulated", "cases", targets)]
    if own := own_engine(name, stored):
        # One batch, since vLLM's FP8 is emulated on most CPUs and takes seconds a step.
        runs.append(("real", "cases/0.json" if own.label == "library" else "batch.json", [own]))
    for folder, cases, each in runs:
        policy = Policy(accept=("no-prompt-ids",) if name.startswith("gguf") else ())
        config = Config(
            (cases,), model=str(stored), targets=tuple(each), policy=policy, diagnosis_seconds=0
        )
        (out := Path(name, folder)).mkdir(exist_ok=True)
        session = open_session(replace(config, cache_dir="cache"), out, Progress(None))
        commands.run(replace(session, start_worker=workers.start))
    for target in targets:
        shutil.rmtree(str(target.model))
    Path(name, "done").touch()


def cell(results: dict[str, Any], target: str) -> str:
    cases = [case for case in results["cases"] if case["target"] == target]
    ratios = [case["error"] / case["floor"] for case in cases if case["floor"]]
    if not ratios:
        return "does not run"
    verdict = next(each["verdict"] for each in results["targets"] if each["name"] == target)
    failed = sum(case["status"] == "fail" for case in cases)
    return f"{verdict}: {failed}/{len(cases)} fail, {statistics.median(ratios):.2g}"


@click.command(help=__doc__)
@click.argument("names", nargs=-1)
@click.option("--work", type=Path, default=ROOT / "benchmarks/work/formats", help="For all files.")
def main(names: tuple[str, ...], work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    os.chdir(work)
    checkpoints.write_cases(Path("cases"), _TOKENS)
    requests = [{"prompt": question} for question in checkpoints.QUESTIONS]
    Path("batch.json").write_text(json.dumps({"requests": requests, "max_tokens": _TOKENS}))
    # Only gpt-oss has MXFP4's own layout.
    sources = dict.fromkeys(names or _NAMES, downloaded(SMOLLM2))
    if "mxfp4" in sources:
        sources["mxfp4"] = miniatures.gpt_oss("gpt-oss").absolute()
    for source in set(sources.values()):
        checkpoints.write(source, Path(), [name for name in sources if sources[name] == source])
    click.echo("| Format | Floor | Healthy | Scales at 7/8 | Real engine |\n" + "| --- " * 5 + "|")
    with closing(Workers(Path("logs"))) as workers:
        for name, source in sources.items():
            if not Path(name, "done").exists():
                judge(name, source, workers)
            ours, *real = (
                json.loads(f.read_text()) for f in sorted(Path(name).glob("*/results.json"))
            )
            floor = statistics.median(case["floor"] for case in ours["cases"] if case["floor"])
            labels = [(each, each["targets"][0]["name"]) for each in real]
            own = "".join(f"{label}, {cell(each, label)}" for each, label in labels)
            cells = cell(ours, "healthy"), cell(ours, "faulty"), own
            click.echo(f"| `{name}` | {floor:.2f} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
