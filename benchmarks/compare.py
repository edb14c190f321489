"""`compare` on every pair of healthy runs of 20 requests, and on errors that have grown by half."""

import itertools
import json
import math
import statistics
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from benchmarks.verdict.catalogue import MODELS
from benchmarks.verdict.healthy_cases import requests_of
from benchmarks.verdict.media import HELD_OUT
from benchmarks.verdict.workers import Workers
from mm_conformance import Config, Target
from mm_conformance.comparison.changes import compare
from mm_conformance.reports.progress import Progress
from mm_conformance.reports.results_file.reading import load_results
from mm_conformance.results.run import Results
from mm_conformance.run import commands
from mm_conformance.run.session import open_session

_REQUESTS, _GROWTH = 20, 1.5


@click.command()
@click.option("--work", type=Path, default=Path("benchmarks/work/compare"), help="For all files.")
def main(work: Path) -> None:
    """What has been run is not run again."""
    (work / "cases").mkdir(parents=True, exist_ok=True)
    requests = list(itertools.islice(requests_of("text", HELD_OUT), _REQUESTS))
    (work / "cases/all.json").write_text(json.dumps({"requests": requests}))
    with closing(Workers(work / "logs")) as workers:
        healthy = [
            _run(work, f"healthy-{n}", options, workers) for n, options in enumerate(_variants())
        ]
        noisy = _run(work, "noisy", {"plant": {"gpus.split_sums": [6]}}, workers)
    pairs = list(itertools.permutations(healthy, 2))
    alarms = sum(bool(compare(new, old).growth) for old, new in pairs)
    seen = sum(bool(compare(_scaled(new), old).growth) for old, new in pairs)
    click.echo(f"Alarms in {len(pairs)} ordered pairs of {len(healthy)} healthy runs: {alarms}")
    click.echo(f"Seen in those pairs, with the later errors times {_GROWTH}: {seen}")
    factor = statistics.geometric_mean(_growth(old, noisy) for old in healthy)
    seen = sum(bool(compare(noisy, old).growth) for old in healthy)
    click.echo(f"A noisier engine ({noisy.verdict}, {factor:.2f} times): {seen} of {len(healthy)}")


def _variants() -> list[dict[str, Any]]:
    """Each rounds in its own way."""
    kernels = [
        {"attn_implementation": "sdpa"},
        {"attn_implementation": "eager"},
        {"plant": {"gpus.narrow_probabilities": []}},
    ]
    sums: list[dict[str, list[Any]]] = [
        {},
        {"harmless.neurons_permuted": []},
        {"gpus.all_reduce": [2]},
        {"gpus.all_reduce": [3]},
        {"harmless.neurons_permuted": [], "gpus.all_reduce": [2]},
    ]
    return [{**k, "plant": {**s, **k.get("plant", {})}} for k in kernels for s in sums]


def _run(work: Path, name: str, options: dict[str, Any], workers: Workers) -> Results:
    if not (work / name / "results.json").exists():
        target = Target("target", "benchmarks.verdict.engine:PlantedEngine", options=options)
        config = Config((str(work / "cases"),), model=MODELS["text"], targets=(target,))
        config = replace(config, cache_dir=str(work / "cache"), diagnosis_seconds=0)
        (work / name).mkdir(exist_ok=True)
        commands.run(
            replace(open_session(config, work / name, Progress(None)), start_worker=workers.start)
        )
    return load_results(work / name)


def _scaled(run: Results) -> Results:
    (case,) = run.cases
    noise = tuple(replace(each, error=_GROWTH * each.error) for each in case.noise)
    return replace(run, cases=(replace(case, noise=noise),))


def _growth(old: Results, new: Results) -> float:
    pairs = zip(old.cases[0].noise, new.cases[0].noise, strict=True)
    return math.exp(statistics.fmean(math.log(b.error / a.error) for a, b in pairs))


main()
