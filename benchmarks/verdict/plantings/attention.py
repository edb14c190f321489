"""Mistakes in the language model's attention: its rotations, masks, scale and cached keys."""

from typing import Any

import torch
from transformers.models.llama.modeling_llama import rotate_half

from benchmarks.verdict.engine import PlantedEngine


def rope_table_interleaved(engine: PlantedEngine) -> None:
    """The cosines and sines are laid out for rotating neighbours, but halves are rotated."""

    def interleave(_: Any, __: Any, tables: Any) -> Any:
        return tuple(table.chunk(2, -1)[0].repeat_interleave(2, -1) for table in tables)

    engine.decoder.rotary_emb.register_forward_hook(interleave)


def angles_in_model_dtype(engine: PlantedEngine) -> None:
    """RoPE's frequencies, positions and angles have the model's 16 bits, as under autocast."""
    rotary = engine.decoder.rotary_emb

    def forward(states: Any, position_ids: Any) -> Any:
        angles = position_ids[..., None].to(states.dtype) * rotary.inv_freq.to(states.dtype)
        angles = torch.cat([angles, angles], dim=-1)
        return angles.cos(), angles.sin()

    rotary.forward = forward


def image_attends_both_ways(engine: PlantedEngine) -> None:
    """The tokens of an image see its later tokens too, as they do in Gemma 3 but not here."""
    slots: list[Any] = []

    def find(_: Any, arguments: Any) -> None:
        slots[:] = [arguments[0] == engine.model.config.image_token_id]

    def widen(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        (is_image,) = slots
        if is_image.shape[1] == 1 or not is_image.any():
            return None
        images = (~is_image).cumsum(1)
        is_same = (images[:, :, None] == images[:, None]) & is_image[:, :, None] & is_image[:, None]
        mask = is_same | torch.ones_like(is_same).tril()
        if kwargs.get("attention_mask") is not None:
            mask &= kwargs["attention_mask"][:, None].bool()
        return args, {**kwargs, "attention_mask": _additive(mask[:, None], engine.model.dtype)}

    engine.model.get_input_embeddings().register_forward_pre_hook(find)
    engine.decoder.register_forward_pre_hook(widen, with_kwargs=True)


def _additive(mask: Any, dtype: Any) -> Any:
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, torch.finfo(dtype).min)


def scaled_twice(engine: PlantedEngine) -> None:
    """Whisper's decoder scales its queries itself, and the attention kernel scales them again."""
    for layer in engine.decoder.layers:
        for attention in (layer.self_attn, layer.encoder_attn):
            attention.scaling **= 2


def own_key_unseen(engine: PlantedEngine) -> None:
    """A decode step attends over the length from before it, and so misses its own token."""

    def narrow(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (past := kwargs["cache"].get_seq_length()):
            return None
        mask = kwargs.get("attention_mask")
        mask = torch.ones(len(kwargs["position_ids"]), past + 1) if mask is None else mask.clone()
        mask[:, -1] = 0
        return args, {**kwargs, "attention_mask": mask}

    engine.decoder.register_forward_pre_hook(narrow, with_kwargs=True)


def keys_cached_unrotated(engine: PlantedEngine) -> None:
    """The decode kernel attends with its rotated key, but stores the key from before RoPE."""

    def after_attention(attention: Any, _: Any, kwargs: dict[str, Any], __: Any) -> None:
        if kwargs["hidden_states"].shape[1] == 1:
            cos, sin = (table[:, None] for table in kwargs["position_embeddings"])
            key = kwargs["cache"].layers[attention.layer_idx].keys[:, :, -1:]
            key.copy_(key * cos - rotate_half(key) * sin)

    for layer in engine.decoder.layers:
        layer.self_attn.register_forward_hook(after_attention, with_kwargs=True)
