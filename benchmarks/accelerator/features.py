"""Tries the harness's other features on a device, by running the command as a user would.

Each trial states its exit code beforehand. A faulty target is a copy of a checkpoint with one
change, and its trial also states what the diagnosis must say.
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from mm_conformance.reports.results_file.reading import results_or_error
from mm_conformance.worker.capacity import usable_cores
from testbed import miniatures

_THREADS = 2
_FEW = ("@standard", "--only=image/[bcw]*", "--only=batch/mixed-sizes", "--only=text/question")
_AUDIO = ("@standard", "--only=audio/speech", "--only=audio/mixed-lengths", "--only=audio/to-*")
_TF32 = ("--dtype=float32", "--declare=tf32")
_TF32_ON = tuple(
    f"--engine-env={name}=1"
    for name in ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")
)
_PROJECTOR = {"scale": {"multi_modal_projector.linear_2.weight": 1.2}}
_HEAD = """\
| Trial | Model | Expected | Found | Worst ratio | Seconds |
| --- | --- | --- | --- | --: | --: |"""


@dataclass(frozen=True)
class Trial:
    """One command. In its arguments, `{device}` and `{cases}` are filled in."""

    name: str
    model: str
    arguments: tuple[str, ...]
    fault: dict[str, Any] = field(default_factory=dict)
    """The arguments of `miniatures.with_fault`, for the target's copy of the model."""
    exit_code: int = 0
    says: str = ""
    """What the command's output must hold."""
    needs_tf32: bool = False


# fmt: off
_TRIALS = (
    Trial("`stress`", "llava", ("stress", "--requests=300")),
    Trial("`stress`", "dense-2048", ("stress", "{cases}", "--requests=200")),
    Trial("`@sampling`", "llava", ("run", "@sampling")),
    Trial("all of `@standard`", "qwen2-vl", ("run", "@standard")),
    Trial("the boundaries of `@extended`", "dense-2048", ("run", "@extended", "--tag=boundary")),
    Trial("eager attention", "llava", ("run", *_FEW, "--engine-option=attn_implementation=eager")),
    Trial("declared TF32", "dense-2048", ("run", "{cases}", *_TF32)),
    Trial("declared TF32", "qwen2-vl", ("run", *_FEW, *_TF32)),
    Trial("declared TF32", "qwen2-audio", ("run", *_AUDIO, *_TF32)),
    Trial("undeclared TF32", "dense-2048", ("run", "{cases}", "--dtype=float32", *_TF32_ON),
          exit_code=1, needs_tf32=True),
    Trial("a projector 1.2 times too strong", "llava", ("run", *_FEW), _PROJECTOR, 1,
          "multi_modal_projector.linear_2"),
    Trial("the same under TF32", "llava", ("run", *_FEW, *_TF32), _PROJECTOR, 1,
          "multi_modal_projector.linear_2"),
    Trial("one layer 1.2 times too strong", "dense-2048", ("run", "{cases}"),
          {"scale": {"layers.1.mlp.down_proj": 1.2}}, 1, "model.layers.1.mlp.down_proj"),
    Trial("one layer 1.02 times too strong, in fp16", "dense-2048",
          ("run", "{cases}", "--dtype=float16"),
          {"scale": {"layers.1.mlp.down_proj": 1.02}}, 1, "model.layers.1.mlp.down_proj"),
    Trial("a wrong RoPE base", "dense-2048", ("run", "{cases}"),
          {"config": {"rope_parameters.rope_theta": 1e6}}, 1, "RoPE"),
    Trial("a wrong normalisation", "llava", ("run", *_FEW),
          {"processor": {f"image_processor.image_{key}": [0.5] * 3 for key in ("mean", "std")}}, 1,
          "normalises pixels"),
    Trial("experts 1.2 times too strong", "experts-8-of-32", ("run", *_FEW),
          {"scale": {"layers.1.mlp.experts": 1.2}}, 1, "layers.1.mlp"),
    Trial("the reference on the device", "qwen2-vl",
          ("run", "@standard", "--reference-device={device}")),
    Trial("the reference on the device", "qwen2-audio",
          ("run", *_AUDIO, "--reference-device={device}")),
    Trial("the reference on the device", "experts-8-of-32",
          ("run", *_FEW, "--reference-device={device}")),
    Trial("the reference on the device, in fp32", "dense-2048",
          ("run", "{cases}", "--reference-device={device}", "--dtype=float32")),
    Trial("the reference on the device, and the strong projector", "llava",
          ("run", *_FEW, "--reference-device={device}"), _PROJECTOR, 1,
          "multi_modal_projector.linear_2"),
    # The model's weights alone take 1.3 GB in float32, and the libraries 0.8 GB.
    Trial("the reference streamed to the device", "dense-2048",
          ("run", "{cases}", "--reference-device={device}", "--reference-gigabytes=1.5")),
)
# fmt: on


def _try(number: int, trial: Trial, work: Path, device: str) -> tuple[bool, str]:
    """Run a trial. Return whether it ended as expected, and its row of the table."""
    folder = work / f"features-{device.replace(':', '-')}" / f"{number:02}"
    folder.mkdir(parents=True, exist_ok=True)
    arguments = [each.format(device=device, cases=work / "cases") for each in trial.arguments]
    arguments += [f"--model={work / trial.model}", f"--device={device}", f"--out={folder / 'out'}"]
    arguments += [f"--cache-dir={folder / 'cache'}", "--no-media"]
    if trial.fault:
        faulty = miniatures.with_fault(work / trial.model, folder / "faulty", **trial.fault)
        arguments.append(f"--target-model={faulty}")
    started = time.monotonic()
    with (folder / "output.txt").open("w") as output:
        code = subprocess.call(
            [sys.executable, "-m", "mm_conformance", *arguments],
            stdout=output,
            stderr=subprocess.STDOUT,
            env=os.environ | {"OMP_NUM_THREADS": str(_THREADS)},
        )
    seconds = time.monotonic() - started
    as_expected = code == trial.exit_code and trial.says in (folder / "output.txt").read_text()
    expected = f"exit {trial.exit_code}" + (f', "{trial.says}"' if trial.says else "")
    found = "as expected" if as_expected else f"**not as expected**: exit {code}"
    cells = trial.name, trial.model, expected, found, _worst_ratio(folder / "out"), f"{seconds:.0f}"
    return as_expected, f"| {' | '.join(cells)} |"


def _worst_ratio(out: Path) -> str:
    cases = results_or_error(out / "results.json").cases
    ratios = [noise.ratio for case in cases for noise in case.noise]
    return f"{max(ratios):.2f}" if ratios else ""


def try_features(work: Path, device: str, words: tuple[str, ...]) -> bool:
    """Print a row for each trial whose name holds one of `words`, or for all if there are none.

    Return whether all ended as expected.
    """
    chosen = [
        (number, trial)
        for number, trial in enumerate(_TRIALS)
        if (not words or any(word in trial.name for word in words))
        and (device.startswith("cuda") or not trial.needs_tf32)
    ]

    def in_turn(numbered: tuple[int, Trial]) -> bool:
        as_expected, row = _try(*numbered, work, device)
        click.echo(row)  # At once, in case time runs out.
        return as_expected

    click.echo(_HEAD)
    with ThreadPoolExecutor(max(1, usable_cores() // _THREADS)) as pool:
        outcomes = list(pool.map(in_turn, chosen))
    click.echo(f"{sum(outcomes)} of {len(outcomes)} trials ended as expected.")
    return bool(outcomes) and all(outcomes)
