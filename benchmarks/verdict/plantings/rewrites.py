"""Rewrites of a model that are exact on paper, and so change only how it rounds."""

from typing import Any

import torch
from torch.nn import functional

from benchmarks.verdict.engine import PlantedEngine, wrap


def patches_by_product(engine: PlantedEngine) -> None:
    """The patches are embedded by a matrix product, and the bias is added after its rounding."""
    convolution = engine.encoder_to_change().embeddings.patch_embedding

    def forward(pixels: Any) -> Any:
        size = convolution.kernel_size
        patches = functional.unfold(pixels.float(), size, stride=size)
        product = (convolution.weight.flatten(1).float() @ patches).to(pixels.dtype)
        return (product + convolution.bias[:, None]).unflatten(2, (pixels.shape[2] // size[0], -1))

    convolution.forward = forward


def wide_head(engine: PlantedEngine) -> None:
    """The head gives its logits in float32."""
    head = engine.model.get_output_embeddings()
    weight = head.weight.data.float()
    head.forward = lambda states: functional.linear(states.float(), weight)


def fused_gate(engine: PlantedEngine) -> None:
    """One kernel computes SiLU and its product with the other branch, and rounds only once."""

    def forward(original: Any, states: Any) -> Any:
        mlp = original.__self__
        gated = functional.silu(mlp.gate_proj(states).float()) * mlp.up_proj(states).float()
        return mlp.down_proj(gated.to(states.dtype))

    for layer in engine.decoder.layers:
        wrap(layer.mlp, "forward", forward)


def scale_shared(engine: PlantedEngine) -> None:
    """Whisper's queries and keys each take the square root of the scale, as in OpenAI's code."""
    for attention in _whispers_attentions(engine):
        attention.scaling = root = attention.scaling**0.5
        attention.k_proj.register_forward_hook(lambda _, __, keys, root=root: keys * root)


def value_bias_folded(engine: PlantedEngine) -> None:
    """Attention's weights sum to 1, so the values' bias can be moved into the output's bias."""
    for attention in _whispers_attentions(engine):
        bias, output = attention.v_proj.bias.data, attention.out_proj
        output.bias.data.copy_(output.bias.data.float() + output.weight.data.float() @ bias.float())
        bias.zero_()


def _whispers_attentions(engine: PlantedEngine) -> list[Any]:
    engine.encoder_to_change()
    return [module for module in engine.model.modules() if hasattr(module, "k_proj")]


def heads_permuted(engine: PlantedEngine) -> None:
    """The key-value heads are stored in another order, each with the query heads that read it."""
    groups = engine.decoder.config.num_key_value_heads

    def rotate(layer: Any, dimension: int) -> None:
        weight = layer.weight.data
        layer.weight.data = weight.roll(weight.shape[dimension] // groups, dimension)

    for attention in (layer.self_attn for layer in engine.decoder.layers):
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
            rotate(projection, 0)
        rotate(attention.o_proj, 1)


def padding_counted(engine: PlantedEngine) -> None:
    """Positions count a row's left padding, which is harmless as RoPE sees only distances."""

    def count(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, {**kwargs, "position_ids": None}

    engine.decoder.register_forward_pre_hook(count, with_kwargs=True)


def prefill_in_chunks(engine: PlantedEngine, size: int) -> None:
    """A text prompt goes through the language model `size` tokens at a time."""

    def forward(original: Any, input_ids: Any, **kwargs: Any) -> Any:
        if input_ids.shape[1] <= size:
            return original(input_ids=input_ids, **kwargs)
        mask, states = kwargs.get("attention_mask"), []
        for start in range(0, input_ids.shape[1], size):
            chunk = {
                "input_ids": input_ids[:, start : start + size],
                "position_ids": kwargs["position_ids"][:, start : start + size],
                "attention_mask": None if mask is None else mask[:, : start + size],
            }
            output = original(**kwargs | chunk)
            states.append(output.last_hidden_state)
        output.last_hidden_state = torch.cat(states, dim=1)
        return output

    wrap(engine.decoder, "forward", forward)
