"""Lists the features that vLLM turns on by itself, and how a diagnosis turns each of them off.

Speculation, the KV dtype and parallelism are not listed. Only a user's option turns them on, and a
diagnosis turns them off by leaving that option out.
"""

from collections.abc import Callable
from typing import Any

from mm_conformance.engines.vllm import release
from mm_conformance.protocol.engine import Switch

# Each switch comes with a function of vLLM's config and the device: whether the feature is on.
_SWITCHES: tuple[tuple[Switch, Callable[[Any, str], object]], ...] = (
    (
        Switch("enforce_eager", True, without=("compilation_config",), hides_modules=True),
        lambda config, _: not config.model_config.enforce_eager,
    ),
    (
        Switch("enable_prefix_caching", False),
        lambda config, _: config.cache_config.enable_prefix_caching,
    ),
    (
        Switch(
            "enable_chunked_prefill",
            False,
            without=("max_num_batched_tokens", "long_prefill_token_threshold"),
        ),
        lambda config, _: config.scheduler_config.enable_chunked_prefill,
    ),
    (
        Switch("async_scheduling", False),
        lambda config, _: getattr(config.scheduler_config, "async_scheduling", False),
    ),
    (
        Switch("mm_processor_cache_gb", 0),
        lambda config, _: getattr(
            config.model_config.multimodal_config, "mm_processor_cache_gb", 0
        ),
    ),
    (
        Switch("attention_backend", "TRITON_ATTN", without=("attention_config",)),
        lambda _, device: device.startswith(("cuda", "rocm")),
    ),
)
# The options and variables that a diagnosis must not remove: those that limit how much of a card
# vLLM takes, and those whose absence would turn a feature on.
FIXED = (
    *("max_model_len", "max_num_seqs", "limit_mm_per_prompt", "distributed_executor_backend"),
    *("VLLM_CPU_KVCACHE_SPACE", "VLLM_ENABLE_V1_MULTIPROCESSING", "TORCH_COMPILE_DISABLE"),
    *("enforce_eager", "enable_prefix_caching", "enable_chunked_prefill", "async_scheduling"),
)


def active_switches(config: Any, device: str) -> tuple[Switch, ...]:
    """Return a `Switch` for each of vLLM's own default features that is on, such as prefix caching.

    `config` is the running engine's `VllmConfig`. On a `cuda` or `rocm` device, there is also a
    switch that changes the attention back end to Triton's.
    """
    known = release.options()
    return tuple(each for each, is_on in _SWITCHES if each.name in known and is_on(config, device))
