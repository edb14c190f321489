"""Reads the settings by which a loaded transformers model chooses the code that computes."""

import os
from collections.abc import Iterator
from typing import Any

from mm_conformance.families.loading import transformers_version
from mm_conformance.protocol.engine import SetupError, Switch

NO_COMPILING = Switch("TORCH_COMPILE_DISABLE", "1", is_variable=True, hides_modules=True)

# These fields of a generation config choose the code that computes, so a run must use them too.
_KEPT = (
    "use_cache",
    "cache_implementation",
    "cache_config",
    "max_cache_len",
    "compile_config",
    "disable_compile",
)
# So do these, but with them a forward pass is not one step of the answer.
_LEFT_OUT = ("prefill_chunk_size", "prompt_lookup_num_tokens", "assistant_early_exit")
_GROWING_CACHES = ("none", "dynamic", "offloaded", "quantized")


def kept_settings(model: Any) -> dict[str, Any]:
    """Return the fields of the model's generation config that a run uses too."""
    own = {name: getattr(model.generation_config, name, None) for name in _KEPT}
    return {name: value for name, value in own.items() if value is not None}


def cache_of(model: Any) -> str:
    """Return transformers' name for the kind of KV cache that the model decodes with, or `none`."""
    settings = kept_settings(model)
    kind = settings.get("cache_implementation", "dynamic")
    # Gemma's checkpoints ask for this kind, which newer releases of transformers ignore.
    is_ignored = kind == "hybrid" and transformers_version() >= (4, 56)
    return "none" if not settings.get("use_cache", True) else "dynamic" if is_ignored else kind


def check_cache(model: Any) -> None:
    """Raise `SetupError` if the model's KV cache rounds in a way that no verdict allows for."""
    if cache_of(model) == "quantized":
        raise SetupError(
            "this model has a quantised KV cache, whose rounding cannot be told from a fault. Set "
            "its `generation_config.cache_implementation` to None for the test."
        )


def is_compiled(model: Any) -> bool:
    """Return whether some of the model runs as code that `torch.compile` has made.

    The caller may have compiled it. transformers also does so by itself, for a static KV cache on
    an accelerator. No hook may be put on such a model: each new hook makes torch compile again, and
    after eight times torch either raises an error or runs the uncompiled code in silence.
    """
    if os.environ.get(NO_COMPILING.name) == NO_COMPILING.off:
        return False
    settings = kept_settings(model)
    may_compile = model.device.type != "cpu" or getattr(
        settings.get("compile_config"), "_compile_all_devices", False
    )
    is_static = cache_of(model) not in _GROWING_CACHES
    is_automatic = may_compile and is_static and not settings.get("disable_compile")
    return bool(is_automatic) or any(map(_was_compiled, model.modules()))


def _was_compiled(module: Any) -> bool:
    """Return whether the module, or its `forward`, was passed to `torch.compile`."""
    calls = module.forward, getattr(module, "_compiled_call_impl", None)
    return any(
        hasattr(call, "_torchdynamo_orig_callable") and not hasattr(call, "_torchdynamo_disable")
        for call in calls
    )


def notes_on(model: Any) -> Iterator[str]:
    """Yield a sentence for each setting with which the model is not tested in the usual way."""
    if (cache := cache_of(model)) == "none":
        yield "The model was tested without a KV cache, since its `use_cache` is off."
    elif cache != "dynamic":
        yield f"The model was tested with the `{cache}` KV cache of its `cache_implementation`."
    for name in _LEFT_OUT:
        if getattr(model.generation_config, name, None):
            yield f"The model was tested without its `{name}`."
