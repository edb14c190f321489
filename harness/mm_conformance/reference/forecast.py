"""Tells whether the reference can run and how long it will take, without loading a weight."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.engine import Setup
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import Forecast
from mm_conformance.reference import forward, products
from mm_conformance.reference.formats.experts import is_experts
from mm_conformance.reference.loading import LoadingPlan, check_files, plan_loading
from mm_conformance.reference.routing import experts_of
from mm_conformance.worker.capacity import usable_cores

# The speed of a whole pass, as a share of the speed of one large matrix product.
_EFFICIENCY = 0.65
_PATCH_NUMBERS = 3 * 14 * 14


def forecast(setup: Setup, queries: Sequence[Query]) -> Forecast:
    """Estimate the seconds of a pass over each query, and say whether weights will be streamed.

    Raise if the config or the weight files' headers already show that the model will not load.
    """
    loading = plan_loading(setup, Prompter(setup))
    check_files(loading)
    return Forecast(seconds_of(loading, queries), bool(loading.sweep_bytes))


def seconds_of(loading: LoadingPlan, queries: Sequence[Query]) -> tuple[float, ...]:
    """Estimate the seconds of one pass over each query, or 0 for a query that cannot be encoded.

    A pass covers the prompt and the longest answer. The estimate divides its arithmetic by the
    device's measured speed, and leaves out reading from disk. Each weight costs a multiplication
    and an addition for each token or patch that meets it.
    """
    model, prompter = loading.outline, loading.prompter
    decoder, experts = model.get_decoder(), experts_of(model, prompter.active_experts)
    share = experts.active / experts.count if experts and experts.active else 1
    head = model.get_output_embeddings().weight
    tables = {id(head), id(model.get_input_embeddings().weight)}
    of_decoder = sum(
        weight.numel() * (share if is_experts(name, weight) else 1)
        for name, weight in decoder.named_parameters()
        if id(weight) not in tables
    )
    not_encoding = tables | set(map(id, decoder.parameters()))
    of_encoder = sum(each.numel() for each in model.parameters() if id(each) not in not_encoding)
    rate = _EFFICIENCY * _rate(loading.device)

    def seconds(query: Query) -> float:
        try:
            inputs = prompter.encode([query])
        except Exception:  # The error is reported with its case, and must not stop other cases.
            return 0
        tokens = inputs[forward.prompt_key(inputs)].shape[1] + query.max_tokens
        uses = of_decoder * tokens + head.numel() * query.max_tokens
        return float(2 * (uses + of_encoder * _patches(inputs)) / rate)

    return tuple(map(seconds, queries))


def _patches(inputs: dict[str, Any]) -> float:
    """Estimate the number of patches that the encoder computes on.

    A patch is taken to be 14 by 14 pixels, or two frames of a spectrogram.
    """
    pixels = sum(v.numel() for n, v in inputs.items() if n.startswith("pixel_values"))
    sounds = inputs.get("input_features")
    frames = 0 if sounds is None else len(sounds) * max(sounds.shape[1:])
    return float(pixels / _PATCH_NUMBERS + frames / 2)


def _rate(device: Any) -> float:
    """Measure how many floating-point operations a second the device does in a large product."""
    torch.set_num_threads(usable_cores())
    square, seconds = torch.ones(1024, 1024, device=device), []
    for _ in range(3):
        started = time.perf_counter()
        products.linear(square, square)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * len(square) ** 3 / min(seconds)
