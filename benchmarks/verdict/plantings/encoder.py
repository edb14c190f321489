"""Mistakes in the vision or audio tower."""

from typing import Any

import torch

from benchmarks.verdict.engine import PlantedEngine, wrap


def final_norm_missing(engine: PlantedEngine) -> None:
    engine.encoder_to_change().post_layernorm.forward = lambda values: values.contiguous()


def last_layer_skipped(engine: PlantedEngine) -> None:
    del engine.encoder_to_change().encoder.layers[-1]


def quick_gelu(engine: PlantedEngine, layers: int | None = None) -> None:
    tower = engine.encoder_to_change()
    for layer in getattr(tower, "encoder", tower).layers[:layers]:
        activation = getattr(layer, "mlp", layer).activation_fn
        activation.forward = lambda values: values * torch.sigmoid(1.702 * values)


def windowed_attention(engine: PlantedEngine, window: int) -> None:
    """Patches see only their own window, as when sequence lengths are packed wrongly."""

    def forward(original: Any, hidden_states: Any, **_: Any) -> Any:
        windows = hidden_states.reshape(-1, window, hidden_states.shape[-1])
        return original(windows)[0].reshape(hidden_states.shape), None

    for layer in engine.encoder_to_change().encoder.layers:
        wrap(layer.self_attn, "forward", forward)


def norm_in_half_precision(engine: PlantedEngine) -> None:
    """The variance as E[x²] - E[x]², without widening first."""

    def forward(original: Any, values: Any) -> Any:
        norm, width = original.__self__, values.shape[-1]
        total = values.sum(-1, keepdim=True)
        variance = ((values * values).sum(-1, keepdim=True) - total * total / width) / width
        normed = (values - total / width) * (variance + norm.eps).rsqrt()
        return (normed * norm.weight + norm.bias).contiguous()

    for module in engine.encoder_to_change().modules():
        if isinstance(module, torch.nn.LayerNorm):
            wrap(module, "forward", forward)


def mean_kept_in_norms(engine: PlantedEngine) -> None:
    """RMSNorm in LayerNorm's place."""

    def forward(original: Any, values: Any) -> Any:
        norm = original.__self__
        return torch.rms_norm(values, norm.normalized_shape, norm.weight, norm.eps) + norm.bias

    for module in engine.encoder_to_change().modules():
        if isinstance(module, torch.nn.LayerNorm):
            wrap(module, "forward", forward)


def grid_transposed(engine: PlantedEngine) -> None:
    """Each patch's position has its row for its column."""
    embeddings = engine.encoder_to_change().embeddings
    side = embeddings.num_patches_per_side
    wrap(
        embeddings.position_embedding,
        "forward",
        lambda embed, ids: embed(ids % side * side + ids // side),
    )


def causal(engine: PlantedEngine) -> None:
    for layer in engine.encoder_to_change().encoder.layers:
        layer.self_attn.is_causal = True


def shuffle_left_out(engine: PlantedEngine) -> None:
    """A token is made of patches in a row, and not of those in a square."""
    engine.model.base_model.connector.pixel_shuffle = lambda patches, factor: patches.reshape(
        len(patches), -1, patches.shape[-1] * factor**2
    )


def features_scaled(engine: PlantedEngine, factor: float) -> None:
    engine.model.base_model.connector.register_forward_hook(lambda _, __, out: out * factor)
