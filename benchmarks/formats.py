"""Judges engines on SmolLM2 in each stored format: `python -m benchmarks.formats`.

Each checkpoint is the reference for three targets: transformers on the weights as the format's own
library reads them, the same with those weights at 7/8, and vLLM on the checkpoint itself.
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
from mm_conformance.settings.target import Target
from testbed import miniatures
from testbed.components import ROOT, SMOLLM2, downloaded
from testbed.quantised import checkpoints

_NAMES = (
    *("ct-fp8", "ct-fp8-static-kv", "ct-int8", "ct-int4", "ct-nvfp4-weights", "ct-nvfp4"),
    *("ct-mxfp4-weights", "block-fp8", "awq", "gptq", "bnb-nf4", "bnb-int8", "mxfp4"),
    *("modelopt-fp8-kv", "modelopt-nvfp4-weights", "modelopt-nvfp4"),
)
_TOKENS = 16


def judge(name: str, source: Path, workers: Workers) -> None:
    stored = Path(name, "stored")
    plain, faulty = (
        checkpoints.dequantised(source, stored, Path(name, folder), scale)
        for folder, scale in (("plain", 1), ("faulty", 7 / 8))
    )
    targets = Target("healthy", model=str(plain)), Target("faulty", model=str(faulty))
    vllm = Target("vllm", "vllm", python=str(VLLM_PYTHON), options=VLLM_OPTIONS, env=VLLM_ENV)
    # vLLM gets one batch, since its FP8 is emulated on most CPUs and takes seconds a step.
    for cases, own in (("cases", targets), ("batch.json", (vllm,))):
        config = Config((cases,), model=str(stored), targets=own, diagnosis_seconds=0)
        out = Path(name, own[0].label)
        out.mkdir(exist_ok=True)
        session = open_session(replace(config, cache_dir="cache"), out, Progress(None))
        commands.run(replace(session, start_worker=workers.start))
    shutil.rmtree(plain)
    shutil.rmtree(faulty)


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
        own = [name for name in sources if sources[name] == source]
        checkpoints.write(source, Path(), own)
    click.echo("| Format | Floor | Healthy | Scales at 7/8 | vLLM |\n" + "| --- " * 5 + "|")
    with closing(Workers(Path("logs"))) as workers:
        for name, source in sources.items():
            files = [Path(name, run, "results.json") for run in ("healthy", "vllm")]
            if not files[1].exists():
                judge(name, source, workers)
            ours, vllm = (json.loads(file.read_text()) for file in files)
            floor = statistics.median(case["floor"] for case in ours["cases"] if case["floor"])
            cells = cell(ours, "healthy"), cell(ours, "faulty"), cell(vllm, "vllm")
            click.echo(f"| {name} | {floor:.2f} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
