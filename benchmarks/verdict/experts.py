"""The runs on mixtures of experts. Each is judged with its routing, and as a black box."""

from functools import partial
from typing import Any

from benchmarks.verdict.catalogue import Fault, Healthy
from benchmarks.verdict.media import HELD_OUT, TUNING, Half
from testbed import miniatures

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MINIATURES = {
    "1-of-16": partial(miniatures.qwen3_moe, active=1),
    "2-of-16": miniatures.qwen3_moe,
    "pictures": miniatures.llava_with_experts,
    "grouped": miniatures.glm4_moe,
}
_LM = "language-model"


def _fault(name: str, stage: str, model: str, planting: str, *arguments: Any) -> Fault:
    return Fault(
        name, stage, "text", {f"experts.{planting}": [*arguments]}, kind="text", model=model
    )


def _healthy(name: str, model: str, requests: int, kernel: str, **more: Any) -> Healthy:
    # LLaVA lets nobody choose.
    if kernel != "vllm" and model != "pictures":
        more["options"] = {"experts_implementation": kernel}
    engine, kind = ("vllm" if kernel == "vllm" else "transformers"), "text"
    kind = "image" if model == "pictures" else kind
    return Healthy(f"{name}-{kernel}", kind, requests, 8, engine=engine, model=model, **more)


FAULTS: dict[Half, tuple[Fault, ...]] = {
    TUNING: (
        _fault("one-too-few", "routing", GRANITE, "one_too_few"),
        _fault("two-swapped", _LM, GRANITE, "swapped", 3, 17),
        _fault("gate-and-up-in-one-layer", _LM, GRANITE, "gate_and_up_swapped", 12),
        _fault("shared-lost", _LM, "grouped", "shared_lost"),
        _fault("groups-ignored", "routing", "grouped", "groups_ignored"),
        _fault("one-dropped-of-16", _LM, "1-of-16", "dropped", 5),
        _fault("over-capacity", _LM, "2-of-16", "over_capacity", 1.25),
    ),
    HELD_OUT: (
        _fault("not-renormalised", _LM, GRANITE, "not_renormalised"),
        _fault("one-dropped", _LM, GRANITE, "dropped", 9),
        _fault("ids-sorted-apart", _LM, GRANITE, "ids_sorted_apart"),
        _fault("router-of-the-layer-before", _LM, GRANITE, "router_of_the_layer_before", 12),
        _fault("bias-ignored", "routing", "grouped", "bias_ignored"),
        _fault("scale-lost", _LM, "grouped", "scale_lost"),
        _fault("two-swapped-of-16", _LM, "2-of-16", "swapped", 3, 11),
        _fault("one-too-few-in-one-layer", "routing", "2-of-16", "one_too_few", 2),
    ),
}
HEALTHY: dict[Half, tuple[Healthy, ...]] = {
    half: (
        _healthy("granite", GRANITE, 40, "grouped_mm"),
        *(_healthy("granite", GRANITE, 32, kernel) for kernel in ("eager", "vllm")),
        *(_healthy(name, name, 56, "grouped_mm") for name in MINIATURES),
        *(_healthy(name, name, 48, "vllm") for name in ("1-of-16", "2-of-16")),
        _healthy("1-of-16-float16", "1-of-16", 24, "eager", dtype="float16"),
        _healthy("2-of-16-float32", "2-of-16", 24, "eager", dtype="float32"),
        # The likeliest to be all spikes.
        _healthy("1-of-16-one-token", "1-of-16", 40, "grouped_mm", fields={"max_tokens": 1}),
    )
    for half in (TUNING, HELD_OUT)
}
