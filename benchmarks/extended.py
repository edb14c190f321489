"""`@extended` on healthy engines, and on engines with the faults that it is for."""

import sys
import time
from contextlib import closing
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import click

from benchmarks.verdict.catalogue import MODELS
from benchmarks.verdict.workers import Workers
from benchmarks.vllm_on_cpu import NGRAM, VLLM_ENV, VLLM_OPTIONS, VLLM_PYTHON
from mm_conformance import Config, Policy, Target
from mm_conformance.reports.progress import Progress
from mm_conformance.run import commands
from mm_conformance.run.session import open_session
from testbed import miniatures
from testbed.families import catalogue

_PLANTED = "benchmarks.verdict.engine:PlantedEngine"
_SMALL_POOL = {"max_model_len": 8192, "num_gpu_blocks_override": 70, "block_size": 128}
_CHUNKED = {**_SMALL_POOL, "max_num_batched_tokens": 512, "enable_prefix_caching": True}
_SHORTER = _CHUNKED | {"max_model_len": 4096}


@dataclass(frozen=True)
class Row:
    name: str
    kind: str
    only: tuple[str, ...] = ()
    plant: dict[str, list[Any]] = field(default_factory=dict)
    vllm: dict[str, Any] | None = None
    has_lora: bool = False


_IMAGES = (
    "*/late-image",
    "*/shape",
    "*/middle",
    "*/order",
    "*/options",
    "*/tiles",
    "*image",
    "*/images",
)
_ROWS = (
    Row("transformers-text", "text", has_lora=True),
    Row("transformers-image", "image", _IMAGES, has_lora=True),
    Row("transformers-audio", "long audio", ("long-sound/*", "*/sample-rate")),
    Row("vllm-text", "text", vllm=_CHUNKED, has_lora=True),
    Row("vllm-image", "image", _IMAGES, vllm=_CHUNKED),
    Row("vllm-audio", "long audio", ("long-sound/*", "*/sample-rate"), vllm=_SHORTER),
    Row("transformers-video", "video", ("*/frames",)),
    Row("vllm-ngram", "text", vllm=_CHUNKED | {"speculative_config": NGRAM}),
    Row("later-windows-silent", "long audio", ("long-sound/*",), {"later_windows_silent": [30]}),
    Row("positions-restart", "text", ("*/past-2048", "*/turns"), {"positions_restart": [2048]}),
    Row("resumed-wrongly", "text", ("*/overflow",), {"resumed_wrongly": [9000]}),
    Row("padded-batch", "text", ("pressure/batch-*",), {"padding_writes_to_the_cache": []}),
    *(
        Row(f"key-without-{what}", "image", (f"near-collision/{what}",), {"key_without": [what]})
        for what in ("shape", "options", "order")
    ),
    Row("key-without-adapter", "text", ("*/adapter*",), {"key_without": ["adapter"]}, None, True),
    Row("each-token-alone", "text", ("split-characters/*",), {"each_token_decoded_alone": []}),
)


@click.command()
@click.argument("patterns", nargs=-1)
@click.option("--work", type=Path, default=Path("benchmarks/work/extended"), help="For all files.")
def main(patterns: tuple[str, ...], work: Path) -> None:
    """PATTERNS choose rows by name. What has been run is not run again."""
    click.echo("| Engine or fault | Model | Cases | Stages | Preempted |\n" + "| --- " * 5 + "|")
    with closing(Workers(work / "logs")) as workers:
        for row in (r for r in _ROWS if any(fnmatchcase(r.name, p) for p in patterns or ["*"])):
            started, out = time.monotonic(), work / "runs" / row.name
            out.mkdir(parents=True, exist_ok=True)
            session = open_session(_config(row, work), out, Progress(None))
            results = commands.run(replace(session, start_worker=workers.start), resume=True)
            stages = ", ".join(sorted({str(finding.stage) for finding in results.findings}))
            preempted = ", ".join(case.id for case in results.cases if case.preempted)
            click.echo(f"| {row.name} | {row.kind} | {results.headline} | {stages} | {preempted} |")
            click.echo(f"{time.monotonic() - started:.0f} s", file=sys.stderr)


def _config(row: Row, work: Path) -> Config:
    model, adapter = MODELS.get(row.kind, str(work / "audio")), work / f"lora-{row.kind}"
    if row.kind not in MODELS and not Path(model).exists():
        catalogue.build("granite_speech", Path(model))
    if row.has_lora and not adapter.exists():
        miniatures.lora(model, adapter, r"(?!.*vision).*\.[qv]_proj")
    plant = {f"costly.{name}": arguments for name, arguments in row.plant.items()}
    target = Target("target", _PLANTED, options={"plant": plant})
    if row.vllm:
        options = VLLM_OPTIONS | row.vllm
        target = Target("target", "vllm", python=str(VLLM_PYTHON), options=options, env=VLLM_ENV)
    return Config(
        ("@extended",),
        row.only,
        model=model,
        lora=str(adapter) if row.has_lora else None,
        targets=(target,),
        policy=Policy(accept=("no-media",)),
        case_timeout=3600,
        diagnosis_seconds=3600 if row.plant else 0,
        embed_media=False,
        cache_dir=str(work / "cache"),
    )


main()
