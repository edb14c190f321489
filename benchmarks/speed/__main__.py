"""Times the last commit, each part beside its baseline. Needs an idle machine."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import click
from PIL import Image, ImageOps

from benchmarks.speed.measuring import Measured, measure
from benchmarks.vllm_on_cpu import VLLM_ENV, VLLM_OPTIONS, VLLM_PYTHON
from mm_conformance.settings.config import DEFAULT_MODEL

_HERE = Path(__file__).resolve().parent
_ROOT = _HERE.parents[1]
_PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "camera", "coins", "horse", "hubble")
_PROMPTS = ("Describe this picture in detail.", "Write a story about this picture.")
_HARNESS = (sys.executable, "-m", "mm_conformance")
_ROUNDS = range(3)
# Each state is scored with the cache that the states before it have left.
_STATES = {
    "cold": "recorded",
    "warm": "recorded",
    "last token changed": "changed-127.jsonl",
    "all tokens changed": "changed-0.jsonl",
}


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


def installed() -> dict[str, str]:
    """Install the last commit as a user would, and return the variables that select that copy."""
    if not (folder := Path("installed").absolute()).exists():
        archive = folder.with_suffix(".tar.gz")
        packing = "git", "archive", "--prefix=source/", "-o", archive, "HEAD"
        subprocess.run(packing, cwd=_ROOT, check=True)
        install = _ROOT / ".venvs/uv/bin/uv", "pip", "install", "--quiet", "--compile-bytecode"
        place = "--python", sys.executable, "--target", folder
        subprocess.run([*install, "--no-deps", *place, archive], check=True)
    return {"PYTHONPATH": str(folder)}


def on_vllm(name: str, command: str, *flags: str) -> Measured:
    env = VLLM_ENV | installed()
    options = [f"--engine-option={key}={json.dumps(v)}" for key, v in VLLM_OPTIONS.items()]
    target = "--engine=vllm", f"--engine-python={VLLM_PYTHON}", *options
    return measure(name, *_HARNESS, command, "cases", *target, *flags, f"--out={name}", env=env)


def write_recordings() -> None:
    """Record vLLM's answers, and write two changed copies of the recording.

    One copy gets another last token in each answer, and one another first token, so that no part of
    an answer is in the cache.
    """
    on_vllm("recorded", "record")
    for step in (127, 0):
        lines = list(map(json.loads, Path("recorded/recording.jsonl").read_text().splitlines()))
        for answer in (answer for line in lines for answer in line.get("answers", ())):
            answer["tokens"][step] += 1
        Path(f"changed-{step}.jsonl").write_text("".join(f"{json.dumps(e)}\n" for e in lines))


def scored(name: str, recording: str, *flags: str) -> Measured:
    command = "score", recording, "--diagnosis-seconds=0", f"--out={name}", *flags
    return measure(name, *_HARNESS, *command, env=installed(), codes=(0, 1))


def fresh_cache(name: str) -> str:
    """For the run of this name, and those that follow it."""
    if not Path(f"{name}.measured.json").exists():
        shutil.rmtree(f"cache-{name}", ignore_errors=True)
    return f"--cache-dir=cache-{name}"


def scoring() -> None:
    """Time `score` in each state, beside a `generate` loop."""
    write_recordings()
    found = defaultdict[str, list[Measured]](list)
    for number in _ROUNDS:
        cache = fresh_cache(f"cold-{number}")
        for state, recording in _STATES.items():
            found[state].append(scored(f"{state.replace(' ', '-')}-{number}", recording, cache))
    loop = measure("loop", sys.executable, _HERE / "by_hand.py", "transformers", ".")
    for state in _STATES:
        _row(f"32 requests, {state}", found[state], "`generate` loop", [loop])
    limit = json.loads(_script("limit", "limit", "recorded/recording.jsonl").last_line)
    rates = " and ".join(f"{limit[dtype] / 1e9:.0f}" for dtype in ("float32", "bfloat16"))
    for state, least in (("cold", limit["cold"]), ("all tokens changed", limit["changed"])):
        baseline = f"products at {rates} GFLOP/s"
        _row(f"32 requests, {state}", found[state], baseline, [Measured(least, 0, "")])


def streamed() -> None:
    write_recordings()
    found: dict[str, list[Measured]] = {"streamed": [], "resident": []}
    for number in _ROUNDS:
        for side, gigabytes in (("streamed", 1.9), ("resident", 8)):
            name, limit = f"{side}-{number}", f"--reference-gigabytes={gigabytes}"
            found[side].append(scored(name, "recorded", fresh_cache(name), limit, "--shard=1/4"))
    _row("8 requests, streamed", found["streamed"], "resident", found["resident"])


def large() -> None:
    _script("large-model", "large", "write")
    runs = [_script(f"large-{n}", "large", "score") for n in _ROUNDS]
    figures = [json.loads(run.last_line) for run in runs]
    share = statistics.median(each["reached"] / each["peak"] for each in figures)
    seconds = statistics.median(each["seconds"] for each in figures)
    memory = max(run.megabytes for run in runs)
    click.echo(
        f"| 8 requests, 7B | {seconds:.0f} s | one product | {share:.0%} | {memory:.0f} MB |"
    )


def harness_share() -> None:
    on_vllm("filling", "run", cache := fresh_cache("filling"))
    ours, bare = [], []
    for number in _ROUNDS:
        script = VLLM_PYTHON, _HERE / "by_hand.py", "vllm", "."
        bare.append(measure(f"bare-{number}", *script, env=VLLM_ENV))
        ours.append(on_vllm(f"warm-run-{number}", "run", cache))
    _row("a warm `run` on vLLM", ours, "bare vLLM", bare)


def smoke() -> None:
    runs = []
    for name in (f"smoke-{number}" for number in _ROUNDS):
        command = "run", "@smoke", fresh_cache(name), f"--out={name}"
        runs.append(measure(name, *_HARNESS, *command, env=installed()))
    seconds = statistics.median(run.seconds for run in runs)
    memory = max(run.megabytes for run in runs)
    click.echo(f"| a cold `run @smoke` | {seconds:.3g} s | | | {memory:.0f} MB |")


def _script(name: str, module: str, argument: str) -> Measured:
    """Measure a module of this package, on the last commit's harness."""
    path = os.pathsep.join([installed()["PYTHONPATH"], str(_ROOT)])
    command = sys.executable, "-m", f"benchmarks.speed.{module}", argument
    return measure(name, *command, env={"PYTHONPATH": path})


def _row(work: str, ours: list[Measured], baseline: str, theirs: list[Measured]) -> None:
    one, other = (statistics.median(each.seconds for each in side) for side in (ours, theirs))
    memory = " and ".join(f"{max(m.megabytes for m in side):.0f} MB" for side in (ours, theirs))
    cells = f"{one:.3g} s", f"{baseline}: {other:.3g} s", f"{other / one:.2f}", memory
    click.echo(f"| {work} | {' | '.join(cells)} |")


_PARTS: dict[str, Callable[[], None]] = {
    "scoring": scoring,
    "streamed": streamed,
    "large": large,
    "harness": harness_share,
    "smoke": smoke,
}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(_PARTS)))
@click.option("--work", type=Path, default=_ROOT / "benchmarks/work/speed", help="For all files.")
def main(parts: tuple[str, ...], work: Path) -> None:
    """Goes on where it was stopped. Delete the work folder to measure afresh."""
    work.mkdir(parents=True, exist_ok=True)
    os.chdir(work)
    write_cases()
    click.echo("| Work | Ours | Baseline | Speed | Peak memory |\n" + "| --- " * 5 + "|")
    for name in parts or _PARTS:
        _PARTS[name]()


main()
