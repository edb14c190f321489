"""Judges two targets by a reference of any size: `python -m benchmarks.widened --billions 70`.

The reference is SmolVLM with zero neurons added to its language model's MLPs, in a sparse file. It
computes the same function, so plain SmolVLM is a healthy target for it.
"""

import json
import math
import re
import shutil
import time
from pathlib import Path

import click
import torch
from safetensors.torch import load_file

from mm_conformance import Config, Target, run_cases
from testbed import miniatures
from testbed.components import SMOLVLM, downloaded

_WIDE_AXES = {"gate_proj": 0, "up_proj": 0, "down_proj": 1}


def widen(source: Path, folder: Path, parameters: float) -> int:
    """Returns the number of parameters that it has come to."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"]
    width = math.ceil(parameters / (3 * text["num_hidden_layers"] * text["hidden_size"]) / 64) * 64
    text["intermediate_size"] = width
    (folder / "config.json").write_text(json.dumps(config))
    weights, header, end = load_file(source / "model.safetensors"), {}, 0
    for name, weight in weights.items():
        shape = list(weight.shape)
        if "text_model" in name and (axis := _WIDE_AXES.get(name.split(".")[-2])) is not None:
            shape[axis] = width
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    head = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(head).to_bytes(8, "little") + head)
        for name, weight in weights.items():
            start, shape = 8 + len(head) + header[name]["data_offsets"][0], header[name]["shape"]
            content = weight.bfloat16().view(torch.int16).numpy()
            for number, row in enumerate(content if shape[-1] > weight.shape[-1] else [content]):
                file.seek(start + 2 * number * shape[-1])
                file.write(row.tobytes())
        file.truncate(8 + len(head) + end)
    return end // 2


@click.command(help=__doc__)
@click.option("--billions", default=70.0)
@click.option("--gigabytes", default=8.0, help="For --reference-gigabytes.")
@click.option("--work", type=click.Path(path_type=Path), default="benchmarks/work/widened")
def main(billions: float, gigabytes: float, work: Path) -> None:
    shutil.rmtree(work, ignore_errors=True)
    small = downloaded(SMOLVLM)
    parameters = widen(small, work / "wide", billions * 1e9)
    faulty = miniatures.with_fault(small, work / "faulty", scale={"connector": 1.3})
    config = Config(
        cases=("@smoke",),
        only=("image/coffee",),
        model=str(work / "wide"),
        targets=(Target("healthy", model=SMOLVLM), Target("faulty", model=str(faulty))),
        diagnosis_seconds=0,
        cache_dir=str(work / "cache"),
        reference_gigabytes=gigabytes,
    )
    started = time.monotonic()
    results = run_cases(config, work / "out")
    seconds = time.monotonic() - started
    peaks = re.findall(r"peak memory (\d+) MB", (work / "out/logs/debug.log").read_text())
    click.echo(
        f"{parameters / 1e9:.1f}B parameters: {results.headline}, in {seconds:.0f} "
        f"s. The reference's peak was {max(map(int, peaks), default=0)} MB."
    )


if __name__ == "__main__":
    main()
