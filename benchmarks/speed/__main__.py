"""Times the last commit, each part beside its baseline. Needs an idle machine."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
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
_RELEASE = "83600fc"
_ROUNDS = range(3)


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


def installed(commit: str) -> dict[str, str]:
    """The variables that make the command that of this commit, as a user would install it."""
    if not (folder := Path(f"at-{commit}").absolute()).exists():
        archive = folder.with_suffix(".tar.gz")
        packing = "git", "archive", "--prefix=source/", "-o", archive, commit
        subprocess.run(packing, cwd=_ROOT, check=True)
        install = _ROOT / ".venvs/uv/bin/uv", "pip", "install", "--quiet", "--compile-bytecode"
        place = "--python", sys.executable, "--target", folder
        subprocess.run([*install, "--no-deps", *place, archive], check=True)
    return {"PYTHONPATH": str(folder)}


def record(name: str, commit: str = "HEAD") -> Measured:
    env = VLLM_ENV | installed(commit)
    options = [f"--engine-option={key}={json.dumps(v)}" for key, v in VLLM_OPTIONS.items()]
    target = "--engine=vllm", f"--engine-python={VLLM_PYTHON}", *options
    return measure(name, *_HARNESS, "record", "cases", *target, f"--out={name}", env=env)


def write_recordings() -> None:
    """The release records, since both can read that. Then every answer gets another last token."""
    record("recorded", _RELEASE)
    lines = list(map(json.loads, Path("recorded/recording.jsonl").read_text().splitlines()))
    for answer in (answer for line in lines for answer in line.get("answers", ())):
        answer["tokens"][-1] += 1
    Path("changed.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))


def scored(name: str, recording: str, *flags: str, commit: str = "HEAD") -> Measured:
    command = "score", recording, "--diagnosis-seconds=0", f"--out={name}", *flags
    return measure(name, *_HARNESS, *command, env=installed(commit), codes=(0, 1))


def fresh_cache(name: str) -> str:
    """For the run of this name, and those that follow it."""
    if not Path(f"{name}.measured.json").exists():
        shutil.rmtree(f"cache-{name}", ignore_errors=True)
    return f"--cache-dir=cache-{name}"


def against_the_release() -> None:
    write_recordings()
    states = {"cold": "recorded", "warm": "recorded", "changed": "changed.jsonl"}
    found: dict[tuple[str, str], list[Measured]] = {}
    for number in _ROUNDS:
        caches = {side: fresh_cache(f"cold-{side}-{number}") for side in ("HEAD", _RELEASE)}
        for state, recording in states.items():
            for side, cache in caches.items():
                measured = scored(f"{state}-{side}-{number}", recording, cache, commit=side)
                found.setdefault((state, side), []).append(measured)
    for state in states:
        _row(f"32 requests, {state}", found[state, "HEAD"], _RELEASE, found[state, _RELEASE])


def streamed() -> None:
    write_recordings()
    found: dict[str, list[Measured]] = {"streamed": [], "resident": []}
    for number in _ROUNDS:
        for side, gigabytes in (("streamed", 1.9), ("resident", 8)):
            name, limit = f"{side}-{number}", f"--reference-gigabytes={gigabytes}"
            found[side].append(scored(name, "recorded", fresh_cache(name), limit, "--shard=1/4"))
    _row("8 requests, streamed", found["streamed"], "resident", found["resident"])


def large() -> None:
    measure("large-model", sys.executable, _HERE / "large.py", "write")
    runs = [measure(f"large-{n}", sys.executable, _HERE / "large.py", "score") for n in _ROUNDS]
    figures = [json.loads(run.last_line) for run in runs]
    share = statistics.median(each["reached"] / each["peak"] for each in figures)
    seconds = statistics.median(each["seconds"] for each in figures)
    memory = max(run.megabytes for run in runs)
    click.echo(
        f"| 8 requests, 7B | {seconds:.0f} s | one product | {share:.0%} | {memory:.0f} MB |"
    )


def against_a_loop() -> None:
    write_recordings()
    loop = measure("loop", sys.executable, _HERE / "by_hand.py", "transformers", ".")
    ours = scored("beside-loop", "recorded", fresh_cache("beside-loop"))
    _row("32 requests, cold", [ours], "`generate` loop", [loop])


def harness_share() -> None:
    bare = measure("bare", VLLM_PYTHON, _HERE / "by_hand.py", "vllm", ".", env=VLLM_ENV)
    recorded, cache = record("record"), fresh_cache("filling")
    scored("filling", "record", cache)
    warm = scored("warm", "record", cache)
    whole = replace(recorded, seconds=recorded.seconds + warm.seconds)
    _row("`record` on vLLM and a warm `score`", [whole], "bare vLLM", [bare])


def _row(work: str, ours: list[Measured], baseline: str, theirs: list[Measured]) -> None:
    one, other = (statistics.median(each.seconds for each in side) for side in (ours, theirs))
    memory = max(each.megabytes for each in ours)
    cells = f"{one:.3g} s", f"{baseline}: {other:.3g} s", f"{other / one:.2f}", f"{memory:.0f} MB"
    click.echo(f"| {work} | {' | '.join(cells)} |")


_PARTS: dict[str, Callable[[], None]] = {
    "release": against_the_release,
    "streamed": streamed,
    "large": large,
    "loop": against_a_loop,
    "harness": harness_share,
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
