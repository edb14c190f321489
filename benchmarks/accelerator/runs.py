"""The models, the cases and the table of the accelerator check."""

import functools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import click

from benchmarks import accelerator
from benchmarks.accelerator.features import try_features
from mm_conformance import Config, Results, Target, judge_recording
from mm_conformance.judge.noise import ratio_limit
from mm_conformance.protocol.precision import DTYPES
from mm_conformance.reports.progress import Progress
from mm_conformance.run import commands
from mm_conformance.run.out_folder import claimed
from mm_conformance.run.session import open_session
from mm_conformance.worker.capacity import usable_cores
from mm_conformance.worker.kept import KeptWorkers
from testbed import miniatures

_WIDE = "dense-2048"
_MODELS: dict[str, Callable[[Path], Path]] = {
    _WIDE: miniatures.wide_llama,
    "llava": miniatures.llava,
    "qwen2-vl": miniatures.qwen2_vl,
    "qwen2-audio": miniatures.qwen2_audio,
    "experts-8-of-32": functools.partial(miniatures.llava_with_experts, experts=32, active=8),
    "experts-2-of-16": miniatures.llava_with_experts,
}
_OF_STANDARD = (
    *("audio/mixed-lengths", "audio/speech", "audio/to-the-end", "batch/mixed-sizes"),
    *("image/bar-chart", "image/colours", "image/where-is", "multi/unequal-sizes"),
    *("text/long-batch", "text/question", "video/direction", "video/numbered"),
)
_HEAD = """\
| Model | dtype | Requests | Mean ratio | Worst ratio | Nearest to its limit | Cases that fail |
| --- | --- | --: | --: | --: | --: | --: |"""


class _Workers(KeptWorkers):
    """One dtype's runs share their processes, since importing torch takes longer than a run."""

    loads_in_place = True


def _write_text_cases(folder: Path) -> None:
    """cuBLAS chooses a kernel by the number of rows, so these differ in batch size and length."""
    folder.mkdir(parents=True, exist_ok=True)
    for size, tokens in ((1, 10), (1, 200), (3, 40), (8, 10)):
        turns = ([{"filler": tokens, "variant": 10 * size + n}] for n in range(size))
        requests = [{"messages": [{"role": "user", "content": content}]} for content in turns]
        case = {"requests": requests, "max_tokens": 16, "ignore_eos": True}
        (folder / f"{size}-of-{tokens}.json").write_text(json.dumps(case))


def _measure(work: Path, device: str, model: str, dtype: str, workers: KeptWorkers) -> Results:
    out = work / f"{model}-{device.replace(':', '-')}-{dtype}"
    if (out / "recording.jsonl").exists() and (earlier := judge_recording(out)).complete:
        return earlier
    config = Config(
        cases=(str(work / "cases"),) if model == _WIDE else ("@standard",),
        only=() if model == _WIDE else _OF_STANDARD,
        model=str(work / model),
        targets=(Target(device=device, dtype=dtype),),
        diagnosis_seconds=0,
        embed_media=False,
        overlap=False,
        cache_dir=str(work / "cache"),
    )
    with claimed(out, records_afresh=True):
        session = open_session(config, out, Progress(None))
        return commands.run(replace(session, start_worker=workers.start))


def _row(model: str, dtype: str, results: Results) -> str:
    noises = [noise for case in results.cases for noise in case.noise]
    if not noises:
        return f"| {model} | {dtype} | 0 | | | | {results.headline} |"
    counts = results.counts
    cells = [
        model,
        dtype,
        len(noises),
        f"{statistics.geometric_mean(max(noise.ratio, 1e-3) for noise in noises):.2f}",
        f"{max(noise.ratio for noise in noises):.2f}",
        f"{max(noise.ratio / ratio_limit(noise.steps) for noise in noises):.0%}",
        f"{counts['fail']} of {len(results.cases) - counts['skip']}"
        + (f"; {results.reason}" if results.problems or counts["error"] else ""),
    ]
    return f"| {' | '.join(map(str, cells))} |"


@click.command(help=accelerator.__doc__)
@click.argument("device")
@click.option("--work", type=click.Path(path_type=Path), default="benchmarks/work/accelerator")
@click.option("--features", is_flag=True, help="Try faults, load, sampling and more instead.")
@click.option("--trial", "words", multiple=True, help="Only features whose name holds this.")
def main(device: str, work: Path, features: bool, words: tuple[str, ...]) -> None:
    started = time.monotonic()
    _write_text_cases(work / "cases")
    for name, build in _MODELS.items():
        if not (work / name).exists():
            build(work / f"{name}.part").rename(work / name)
    if features or words:
        sys.exit(not try_features(work.absolute(), device, words))
    # The three dtypes run side by side, and share the cores.
    os.environ["OMP_NUM_THREADS"] = str(max(1, usable_cores() // len(DTYPES)))

    def in_turn(dtype: str) -> list[str]:
        verdicts = []
        with closing(_Workers(work / "logs" / dtype)) as workers:
            for model in _MODELS:
                results = _measure(work, device, model, dtype, workers)
                click.echo(_row(model, dtype, results))  # At once, in case time runs out.
                verdicts.append(results.verdict)
        return verdicts

    click.echo(_HEAD)
    with ThreadPoolExecutor(len(DTYPES)) as pool:
        verdicts = [verdict for own in pool.map(in_turn, DTYPES) for verdict in own]
    seconds = time.monotonic() - started
    click.echo(f"{verdicts.count('pass')} of {len(verdicts)} runs pass, in {seconds:.0f} s.")
    sys.exit(set(verdicts) != {"pass"})
