"""Prints, as JSON, how the reference's arithmetic compares with this CPU's best."""

import json
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from mm_conformance.config import DEFAULT_MODEL
from mm_conformance.engines import Media, Message, Query, Setup
from mm_conformance.protocol.reference import Job
from mm_conformance.reference import forward, products
from mm_conformance.reference.transformers import TransformersReference

TOKENS = 128


def quickest(work: Callable[[int], Any], times: int) -> float:
    seconds = []
    for number in range(times):
        started = time.perf_counter()
        work(number)
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def job(seed: int) -> Job:
    pixels = np.random.default_rng(seed).integers(0, 256, (512, 512, 3), np.uint8)
    query = Query((Message("user", (0, "Describe this picture.")),), (Media("image", pixels),))
    return Job(query, tuple(range(1000, 1000 + TOKENS)))


def main() -> None:
    reference = TransformersReference(Setup(DEFAULT_MODEL))
    square = torch.randn(2048, 2048)
    best = min(
        quickest(lambda _, kernel=kernel: kernel(square, square), 8)
        for kernel in (products.linear, torch.nn.functional.linear)
    )
    ids = np.zeros((TOKENS + 1, 1), np.int64)
    seconds = quickest(lambda seed: reference.score(job(seed), ids), 3)
    reference.model.set_attn_implementation("eager")  # The counter does not see fused attention.
    with FlopCounterMode(display=False) as counter:
        inputs = reference.prompter.encode([job(0).query])
        forward.answer_logits(reference.model, inputs, job(0).tokens, ())
    figures = {
        "peak": 2 * len(square) ** 3 / best,
        "reached": counter.get_total_flops() / seconds,
        "weights": sum(parameter.nbytes for parameter in reference.model.parameters()),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
