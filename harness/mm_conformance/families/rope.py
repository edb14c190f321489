"""RoPE whose frequencies depend on the sequence's length: LongRoPE, and dynamic scaling."""

import inspect
from dataclasses import dataclass
from typing import Any

_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class RopeScaling:
    switch: int
    """Up to this many tokens, a sequence has the frequencies that the model was trained with."""
    longest: int
    """The context that the scaling gives the model."""
    is_dynamic: bool = False


def rope_scaling_of(config: Any) -> RopeScaling | None:
    """Read a language model's config. Return None if its frequencies are always the same."""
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
    return [
        module
        for module in model.modules()
        if any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope"))
    ]


def forget_length(rotary: Any) -> None:
    """Undo the scaling for the last sequence, which transformers would keep for a shorter one."""
    for name, trained in list(rotary.named_buffers()):
        if (kind := name.removesuffix("original_inv_freq")) != name:
            setattr(rotary, f"{kind}inv_freq", trained.clone())
            setattr(rotary, f"{kind}max_seq_len_cached", rotary.original_max_seq_len)


def computes_its_cache_again(model: Any) -> bool:
    """Whether `generate` starts over when the sequence passes the switch, as Phi-3's does.

    Other models keep the keys that they have rotated with the earlier frequencies.
    """
    prepare = inspect.unwrap(type(model).prepare_inputs_for_generation)
    return _ORIGINAL in prepare.__code__.co_names and hasattr(model.config, _ORIGINAL)
