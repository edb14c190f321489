"""Mistakes in the language model, and the quantisation that a target may declare."""

from typing import Any

import torch

from benchmarks.verdict.engine import PlantedEngine, wrap


def rope_base(engine: PlantedEngine, base: float) -> None:
    rotary = engine.decoder.rotary_emb
    count = len(rotary.inv_freq)
    rotary.inv_freq = base ** -(torch.arange(count) / count)


def positions_scaled(engine: PlantedEngine, factor: float) -> None:
    """Linear RoPE scaling that the model does not have."""
    engine.decoder.rotary_emb.inv_freq /= factor


def rope_interleaved(engine: PlantedEngine) -> None:
    """Neighbours are rotated together, as in GPT-J, and not a head's two halves."""

    def regroup(_: Any, __: Any, output: Any) -> Any:
        pairs = output.unflatten(-1, (-1, engine.decoder.config.head_dim // 2, 2))
        return pairs.mT.flatten(-3)

    for layer in engine.decoder.layers:
        layer.self_attn.q_proj.register_forward_hook(regroup)
        layer.self_attn.k_proj.register_forward_hook(regroup)


def gelu(engine: PlantedEngine) -> None:
    for layer in engine.decoder.layers:
        layer.mlp.act_fn.forward = torch.nn.functional.gelu


def norm_epsilon(engine: PlantedEngine, epsilon: float) -> None:
    for module in engine.decoder.modules():
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = epsilon


def attention_scale(engine: PlantedEngine, factor: float) -> None:
    for layer in engine.decoder.layers:
        layer.self_attn.scaling *= factor


def image_positions_lost(engine: PlantedEngine) -> None:
    """All of an image's tokens get one position, as when M-RoPE's height and width are lost."""
    slots: list[Any] = []

    def find(_: Any, arguments: Any) -> None:
        slots[:] = [arguments[0] == engine.model.config.image_token_id]

    def rotary(original: Any, states: Any, position_ids: Any) -> Any:
        outside = position_ids.expand(slots[0].shape).masked_fill(slots[0], 0)
        return original(states, outside.cummax(-1).values + slots[0])

    engine.model.get_input_embeddings().register_forward_pre_hook(find)
    wrap(engine.decoder.rotary_emb, "forward", rotary)


def quantised(engine: PlantedEngine, bits: int, group: int | None, scale: float = 1.0) -> None:
    """The language model's layers, rounded to nearest. `scale` is a mistake in dequantising."""
    own = set(map(id, engine.decoder.modules()))
    for name, layer in engine.model.named_modules():
        if type(layer) is torch.nn.Linear and id(layer) in own:
            groups = layer.weight.data.float().reshape(-1, group or layer.in_features)
            step = groups.abs().amax(1, keepdim=True).clamp_min(1e-12) / (2 ** (bits - 1) - 1)
            levels = (groups / step).round()
            layer.weight.data.copy_((levels * step * scale).view_as(layer.weight))
            engine.quantised[name] = layer.weight.data
