"""Runs healthy miniatures on a device, in each dtype: `python -m benchmarks.accelerator cuda`.

It prints how near each came to the limits. Every failure here is a false alarm. A run that is
already in the work folder is judged again and not repeated.
"""

import functools
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from mm_conformance import Config, Results, Target, judge_recording, run_cases
from mm_conformance.judge.noise import ratio_limit
from mm_conformance.protocol.precision import DTYPES
from tests import miniatures

_MODELS = {
    "llava": miniatures.llava,
    "qwen2-vl": miniatures.qwen2_vl,
    "qwen2-audio": miniatures.qwen2_audio,
    "experts-8-of-32": functools.partial(miniatures.llava_with_experts, experts=32, active=8),
    "experts-2-of-16": miniatures.llava_with_experts,
}
_HEAD = """\
| Miniature | dtype | Requests | Mean ratio | Worst ratio | Nearest to its limit | Cases that fail |
| --- | --- | --: | --: | --: | --: | --: |"""


def measure(work: Path, device: str, model: str, dtype: str) -> Results:
    out = work / f"{model}-{dtype}"
    if (out / "results.json").exists() and (earlier := judge_recording(out)).complete:
        return earlier
    config = Config(
        cases=("@standard",),
        model=str(work / model),
        targets=(Target(device=device, dtype=dtype),),
        diagnosis_seconds=0,
        embed_media=False,
        overlap=False,
        cache_dir=str(work / "cache"),
    )
    return run_cases(config, out, quiet=True)


def row(model: str, dtype: str, results: Results) -> str:
    noises = [noise for case in results.cases for noise in case.noise]
    if not noises:
        raise click.ClickException(f"{model} in {dtype}: {results.headline}. See its reports.")
    counts = results.counts
    cells = [
        model,
        dtype,
        len(noises),
        f"{statistics.geometric_mean(max(noise.ratio, 1e-3) for noise in noises):.2f}",
        f"{max(noise.ratio for noise in noises):.2f}",
        f"{max(noise.ratio / ratio_limit(noise.steps) for noise in noises):.0%}",
        f"{counts['fail']} of {len(results.cases) - counts['skip']}"
        + f", and {counts['error']} errors" * bool(counts["error"]),
    ]
    return f"| {' | '.join(map(str, cells))} |"


@click.command(help=__doc__)
@click.argument("device")
@click.option("--work", type=click.Path(path_type=Path), default="benchmarks/work/accelerator")
@click.option("--jobs", default=1, help="Runs at a time.")
def main(device: str, work: Path, jobs: int) -> None:
    for name, build in _MODELS.items():
        if not (work / name).exists():
            build(work / name)
    runs = [(model, dtype) for model in _MODELS for dtype in DTYPES]
    click.echo(_HEAD)
    with ThreadPoolExecutor(jobs) as pool:
        measured = pool.map(lambda run: measure(work, device, *run), runs)
        for run, results in zip(runs, measured, strict=True):
            click.echo(row(*run, results))


if __name__ == "__main__":
    main()
