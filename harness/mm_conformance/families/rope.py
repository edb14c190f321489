"""Handles rotary position embeddings (RoPE) whose frequencies depend on the sequence's length.

There are two such kinds: LongRoPE and dynamic scaling.
"""

import inspect
from dataclasses import dataclass
from typing import Any

_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class RopeScaling:
    """How a model's RoPE frequencies change as a sequence grows."""

    switch: int
    """Up to this many tokens, a sequence has the frequencies that the model was trained with."""
    longest: int
    """The model's context length in tokens, with the scaling applied."""
    is_dynamic: bool = False
    """True for dynamic scaling, whose frequencies keep changing past `switch` tokens. False for
    LongRoPE, whose frequencies change once."""


def rope_scaling_of(config: Any) -> RopeScaling | None:
    """Return the RoPE scaling that a language model's config describes, or None if the frequencies
    do not depend on the sequence's length."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    # Some models have a set of parameters for each kind of layer.
    for own in (rope, *(each for each in rope.values() if isinstance(each, dict))):
        kind = own.get("rope_type") or own.get("type")
        if kind == "dynamic" and "alpha" not in own:
            trained = config.max_position_embeddings
            return RopeScaling(trained, int(trained * own.get("factor", 1)), is_dynamic=True)
        if kind == "longrope" and (switch := own.get(_ORIGINAL) or getattr(config, _ORIGINAL, 0)):
            return RopeScaling(switch, config.max_position_embeddings)
    return None


def rotary_modules(model: Any) -> list[Any]:
    """Return the model's RoPE modules whose frequencies depend on the sequence's length.

    A compiled model, such as OpenVINO's, has no modules. Its class may still inherit `modules`
    from torch, as Whisper's does, and calling that fails.
    """
    return [
        module
        for module in (model.modules() if hasattr(model, "_modules") else ())
        if any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope"))
    ]


def forget_length(rotary: Any) -> None:
    """Reset a RoPE module to the frequencies that the model was trained with.

    transformers would otherwise keep the previous sequence's scaling for a shorter sequence.
    """
    for name, trained in list(rotary.named_buffers()):
        if (kind := name.removesuffix("original_inv_freq")) != name:
            setattr(rotary, f"{kind}inv_freq", trained.clone())
            setattr(rotary, f"{kind}max_seq_len_cached", rotary.original_max_seq_len)


def computes_its_cache_again(model: Any) -> bool:
    """Return whether the model's `generate` recomputes the KV cache when a sequence reaches the
    length at which RoPE is rescaled, as Phi-3's does.

    Other models keep the keys that were rotated with the earlier frequencies.
    """
    prepare = inspect.unwrap(type(model).prepare_inputs_for_generation)
    return _ORIGINAL in prepare.__code__.co_names and hasattr(model.config, _ORIGINAL)
