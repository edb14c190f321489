"""Ways in which a correct port differs from the reference."""

from dataclasses import replace
from typing import Any

import torch

from benchmarks.verdict.engine import PlantedEngine, wrap


def neurons_permuted(engine: PlantedEngine) -> None:
    generator = torch.Generator().manual_seed(0)
    for layer in engine.decoder.layers:
        mlp = layer.mlp
        order = torch.randperm(mlp.up_proj.out_features, generator=generator)
        mlp.up_proj.weight.data = mlp.up_proj.weight.data[order]
        mlp.gate_proj.weight.data = mlp.gate_proj.weight.data[order]
        mlp.down_proj.weight.data = mlp.down_proj.weight.data[:, order].contiguous()


def norms_folded(engine: PlantedEngine) -> None:
    """Into the next layer's weights, which are then rounded once more."""
    for layer in engine.decoder.layers:
        attention, mlp = layer.self_attn, layer.mlp
        for norm, readers in (
            (layer.input_layernorm, (attention.q_proj, attention.k_proj, attention.v_proj)),
            (layer.post_attention_layernorm, (mlp.up_proj, mlp.gate_proj)),
        ):
            for reader in readers:
                reader.weight.data.mul_(norm.weight.data)
            norm.weight.data.fill_(1)


def values_rescaled(engine: PlantedEngine) -> None:
    """As in SmoothQuant: a scale moves from one weight to the next, and both are rounded again."""
    generator = torch.Generator().manual_seed(0)
    for layer in engine.decoder.layers:
        attention, scale = layer.self_attn, 0.5 + torch.rand((), generator=generator)
        attention.v_proj.weight.data.mul_(scale)
        attention.o_proj.weight.data.div_(scale)


def wide_residual(engine: PlantedEngine) -> None:
    """The residual stream stays in float32."""
    decoder, dtype = engine.decoder, engine.model.dtype
    decoder.layers[0].register_forward_pre_hook(lambda _, args: (args[0].float(), *args[1:]))
    for module in decoder.modules():
        if hasattr(module, "variance_epsilon"):
            wrap(module, "forward", lambda norm, values: norm(values).to(dtype))


def pillow_resizer(engine: PlantedEngine) -> None:
    wrap(engine.prompter, "encode", lambda encode, queries: encode(queries, pillow_resizer=True))
    engine.info = replace(engine.info, resizer="other")


def fp8_cache(engine: PlantedEngine) -> None:
    """An emulation. As in most engines, a step reads its own keys back from the cache."""

    def update(original: Any, keys: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        rounded = (each.to(torch.float8_e4m3fn).to(each.dtype) for each in (keys, values))
        return original(*rounded, *args, **kwargs)

    def before_step(_: Any, __: Any, kwargs: dict[str, Any]) -> None:
        if "update" not in vars(kwargs["cache"]):
            wrap(kwargs["cache"], "update", update)

    engine.decoder.register_forward_pre_hook(before_step, with_kwargs=True)


def tf32(engine: PlantedEngine) -> None:
    """An emulation: the operands of linear layers keep 11 significant bits."""

    def rounded(values: Any) -> Any:
        fraction, exponent = values.frexp()
        return torch.ldexp((fraction * 2048).round() / 2048, exponent)

    engine.encoder_to_change()
    for layer in engine.model.modules():
        if type(layer) is torch.nn.Linear:
            layer.weight = torch.nn.Parameter(rounded(layer.weight.data), False)
            layer.register_forward_pre_hook(lambda _, arguments: (rounded(arguments[0]),))
