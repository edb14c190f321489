"""Streams Qwen2.5-7B's shape within 6 GB: `python -m benchmarks.speed.large STEP`.

The step `write` makes the model, with seeded weights. `score` prints, as JSON, the rate that it
reaches and this CPU's rate for one large product.
"""

import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from benchmarks.speed.limit import best_rate

MODEL, CASES = Path("large"), Path("large-cases")
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
}
REQUESTS, TOKENS = 8, 128
HARNESS = (sys.executable, "-m", "mm_conformance")


def outline() -> torch.nn.Module:
    with torch.device("meta"):
        return transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**SHAPE))


def write() -> None:
    """The answers are SmolLM2's, whose tokenizer it has. They fail, at the same cost."""
    model, files = outline(), {}
    model.config.save_pretrained(MODEL)
    transformers.AutoTokenizer.from_pretrained(SMALL).save_pretrained(MODEL)
    torch.manual_seed(0)
    for number, (name, shape) in enumerate((n, p.shape) for n, p in model.named_parameters()):
        size = (3 / shape[-1]) ** 0.5
        weight = torch.empty(shape, dtype=torch.bfloat16).uniform_(-size, size)
        files[name] = f"{number}.safetensors"
        save_file({name: weight + ("norm" in name)}, MODEL / files[name])
    (MODEL / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    requests = [{"prompt": f"Write a story about {n + 2} boats."} for n in range(REQUESTS)]
    CASES.mkdir(exist_ok=True)
    case = {"requests": requests, "max_tokens": TOKENS, "ignore_eos": True}
    (CASES / "stories.json").write_text(json.dumps(case))
    flags = f"--model={MODEL}", f"--target-model={SMALL}", "--out=large-recorded"
    subprocess.run([*HARNESS, "record", CASES, *flags], check=True)


def score() -> None:
    before = best_rate(torch.float32)
    with tempfile.TemporaryDirectory(dir=".") as cache:
        flags = f"--cache-dir={cache}", "--reference-gigabytes=6", "--diagnosis-seconds=0"
        started = time.monotonic()
        done = subprocess.run([*HARNESS, "score", "large-recorded", "--out=large-scored", *flags])
        seconds = time.monotonic() - started
    assert done.returncode == 1
    lines = map(json.loads, Path("large-scored/recording.jsonl").read_text().splitlines())
    readings = next(line["readings"] for line in lines if line["entry"] == "scores")
    tokens = sum(len(scores["prompt_ids"]) + TOKENS for (scores,) in readings)
    model = outline()
    layers = sum(math.prod(weight.shape) for weight in model.model.layers.parameters())
    uses = layers * tokens + model.lm_head.weight.numel() * REQUESTS * (TOKENS + 1)
    reached = 2 * 2 * uses / seconds  # A multiplication and an addition, in reference and twin.
    print(
        json.dumps(
            {"peak": max(before, best_rate(torch.float32)), "reached": reached, "seconds": seconds}
        )
    )


if __name__ == "__main__":
    {"write": write, "score": score}[sys.argv[1]]()
