"""Measures the reference and the harness beside hand-written scripts. Needs an idle machine."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import click
import psutil
from PIL import Image, ImageOps

from benchmarks.vllm_on_cpu import VLLM_ENV, VLLM_OPTIONS, VLLM_PYTHON
from mm_conformance.config import DEFAULT_MODEL
from mm_conformance.recording.entries import TargetLoaded
from mm_conformance.recording.file import Recording

_HERE = Path(__file__).resolve().parent
_ROOT = _HERE.parents[1]
_PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "camera", "coins", "horse", "hubble")
_PROMPTS = ("Describe this picture in detail.", "Write a story about this picture.")
_HARNESS = (sys.executable, "-m", "mm_conformance")


@dataclass(frozen=True)
class Measured:
    seconds: float
    megabytes: float
    """The peak resident memory of its largest process."""
    last_line: str


def measure(name: str, *command: Any, env: dict[str, str] | None = None) -> Measured:
    kept = Path(f"{name}.measured.json")
    if kept.exists():
        return Measured(**json.loads(kept.read_text("utf-8")))
    click.echo(f"Measuring {name}", err=True)
    started, peak = time.monotonic(), 0
    with Path(f"{name}.out").open("w") as out, Path(f"{name}.log").open("w") as log:
        process = subprocess.Popen(
            list(map(str, command)), stdout=out, stderr=log, env={**os.environ, **(env or {})}
        )
        while process.returncode is None:
            peak = max(peak, _largest_peak(process.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.25)
    seconds = time.monotonic() - started
    if process.returncode:
        raise click.ClickException(f"{name} failed. See {Path(name).absolute()}.out and .log")
    lines = [line for line in Path(f"{name}.out").read_text().splitlines() if line[:1] in "[{"]
    measured = Measured(seconds, peak / 1e3, lines[-1] if lines else "")
    kept.write_text(json.dumps(asdict(measured)), "utf-8")
    return measured


def _largest_peak(pid: int) -> int:
    """In kilobytes, from the kernel's own high-water marks."""
    peaks = [0]
    with contextlib.suppress(psutil.Error, OSError):
        for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peaks += map(int, re.findall(r"VmHWM:\s*(\d+)", status))
    return max(peaks)


def write_cases() -> None:
    Path("cases").mkdir(exist_ok=True)
    pictures = [f"{number:02}.png" for number in range(16)]
    for number, name in enumerate(pictures):
        photograph = Image.open(_ROOT / f"cases/assets/{_PHOTOGRAPHS[number % 8]}.jpg")
        (ImageOps.mirror(photograph) if number >= 8 else photograph).save(f"cases/{name}")
        requests = [{"prompt": prompt} for prompt in _PROMPTS]
        case = {"asset": name, "requests": requests, "max_tokens": 128, "ignore_eos": True}
        Path("cases", name).with_suffix(".json").write_text(json.dumps(case), "utf-8")
    plan = {"model": DEFAULT_MODEL, "pictures": pictures, "prompts": _PROMPTS, "tokens": 128}
    Path("plan.json").write_text(json.dumps({**plan, "vllm_options": VLLM_OPTIONS}), "utf-8")


def first_cases(source: Path, count: int, path: Path) -> None:
    recording = Recording.open(source)
    ids = recording.header.planned[:count]
    made = Recording.create(path, replace(recording.header, planned=ids, selected=ids))
    made.append(*recording.of_type(TargetLoaded))
    for case_id in ids:
        made.append(*recording.entries_of(case_id))


def scored(requests: int, state: str) -> tuple[Measured, dict[str, float]]:
    name, cache = f"{state}-{requests}", Path(f"cache-{requests}")
    if state == "cold" and not Path(f"{name}.measured.json").exists():
        shutil.rmtree(cache, ignore_errors=True)
    command = "score", f"{requests}.jsonl", "--cache-dir", cache, "--out", name
    measured = measure(name, *_HARNESS, *command)
    return measured, json.loads(Path(name, "results.json").read_text("utf-8"))["seconds"]


@click.command()
@click.option("--work", type=Path, default=_ROOT / "benchmarks/work/speed", help="For all files.")
@click.option("--vllm-python", type=Path, default=VLLM_PYTHON)
def main(work: Path, vllm_python: Path) -> None:
    """Goes on where it was stopped. Delete the work folder to measure afresh."""
    vllm_python = vllm_python.absolute()
    work.mkdir(parents=True, exist_ok=True)
    os.chdir(work)
    write_cases()
    options = [f"--engine-option={key}={json.dumps(v)}" for key, v in VLLM_OPTIONS.items()]
    target = "--engine=vllm", f"--engine-python={vllm_python}", *options
    record = measure("record", *_HARNESS, "record", "cases", *target, "--out=record", env=VLLM_ENV)
    bare = measure("bare", vllm_python, _HERE / "by_hand.py", "vllm", ".", env=VLLM_ENV)
    baseline = measure("baseline", sys.executable, _HERE / "by_hand.py", "transformers", ".")

    click.echo("| Work | Measured | Beside | Ratio | Peak memory |\n" + "| --- " * 5 + "|")
    for requests in (8, 32):
        first_cases(Path("record"), requests // 2, Path(f"{requests}.jsonl"))
        theirs = json.loads(baseline.last_line)[requests // 2 - 1]
        for state in ("cold", "warm"):
            measured, seconds = scored(requests, state)
            ours, work_name = seconds["reference"], f"{requests} requests, {state} cache"
            _row(work_name, ours, theirs, f"{theirs / ours:.1f} times", measured.megabytes)
    whole = record.seconds + scored(32, "warm")[0].seconds
    share = f"{(whole - bare.seconds) / whole:.1%} is the harness's"
    _row("`record` on vLLM and a warm `score`", whole, bare.seconds, share, record.megabytes)

    figures = json.loads(measure("peak", sys.executable, _HERE / "peak.py").last_line)
    click.echo(
        f"\nThe reference reaches {figures['reached'] / 1e9:.0f} of this CPU's "
        f"{figures['peak'] / 1e9:.0f} GFLOPS in float32. Its weights take "
        f"{figures['weights'] / 1e6:.0f} MB, and the baseline peaks at {baseline.megabytes:.0f} MB."
    )
    subprocess.run(
        [sys.executable, "-m", "benchmarks.report", "1000", "10000"], cwd=_ROOT, check=True
    )


def _row(work: str, ours: float, theirs: float, ratio: str, megabytes: float) -> None:
    click.echo(f"| {work} | {ours:.2f} s | {theirs:.1f} s | {ratio} | {megabytes:.0f} MB |")


main()
