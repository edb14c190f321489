"""Emulations of how healthy GPU kernels round, beyond what one float32 sum does."""

from typing import Any

import torch
import transformers
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, eager_mask

from benchmarks.verdict.engine import PlantedEngine, wrap
from mm_conformance.reference import products

_ROW_PARALLEL = ("o_proj", "down_proj", "out_proj", "fc2")
_KEYS_A_BLOCK = 64


def split_sums(engine: PlantedEngine, parts: int) -> None:
    """cuBLAS's split-K, which torch lets add its partial sums in 16 bits."""
    _in_parts(engine, parts, ("",))


def all_reduce(engine: PlantedEngine, cards: int) -> None:
    """Tensor parallelism, with a ring that rounds after each card."""
    _in_parts(engine, cards, _ROW_PARALLEL)


def narrow_probabilities(engine: PlantedEngine) -> None:
    """Flash attention: each block's probabilities are rounded before they meet the values."""

    def attend(
        _: Any, query: Any, key: Any, value: Any, mask: Any, scaling: Any = None, **__: Any
    ) -> Any:
        shared = query.shape[1] // key.shape[1]
        key, value = (each.float().repeat_interleave(shared, 1) for each in (key, value))
        scores = query.float() @ key.mT * (scaling or query.shape[-1] ** -0.5)
        scores = scores if mask is None else scores + mask[..., : key.shape[2]]
        total, best = 0, scores.amax(-1, keepdim=True)
        for block, values in zip(
            scores.split(_KEYS_A_BLOCK, -1), value.split(_KEYS_A_BLOCK, 2), strict=True
        ):
            own = block.amax(-1, keepdim=True)
            total += (block - own).exp().to(query.dtype).float() @ values * (own - best).exp()
        output = total / (scores - best).exp().sum(-1, keepdim=True)
        return output.to(query.dtype).transpose(1, 2).contiguous(), None

    _attend_with(engine, attend)


def narrow_operands(engine: PlantedEngine, kind: str) -> None:
    """Attention that multiplies in `fp8`, or in `tf32` as Triton does: by cutting bits off."""

    def narrow(values: Any) -> Any:
        if kind == "fp8":
            return values.to(torch.float8_e4m3fn).float()
        fraction, exponent = values.frexp()
        return torch.ldexp((fraction * 2048).trunc() / 2048, exponent)

    def attend(
        _: Any, query: Any, key: Any, value: Any, mask: Any, scaling: Any = None, **__: Any
    ) -> Any:
        shared = query.shape[1] // key.shape[1]
        key, value = (narrow(each).repeat_interleave(shared, 1) for each in (key, value))
        scores = narrow(query) @ key.mT * (scaling or query.shape[-1] ** -0.5)
        scores = scores if mask is None else scores + mask[..., : key.shape[2]]
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        output = narrow(weights) @ value / weights.sum(-1, keepdim=True)
        return output.to(query.dtype).transpose(1, 2).contiguous(), None

    _attend_with(engine, attend)


def _attend_with(engine: PlantedEngine, attend: Any) -> None:
    transformers.AttentionInterface.register("emulated", attend)
    ALL_MASK_ATTENTION_FUNCTIONS.register("emulated", eager_mask)
    engine.encoder_to_change()
    engine.model.set_attn_implementation("emulated")


def _in_parts(engine: PlantedEngine, parts: int, endings: tuple[str, ...]) -> None:
    def forward(layer: Any, inputs: Any) -> Any:
        pairs = zip(inputs.chunk(parts, -1), layer.weight.chunk(parts, -1), strict=True)
        total = sum(
            products.linear(some.contiguous(), weight.contiguous()) for some, weight in pairs
        )
        return total if layer.bias is None else total + layer.bias

    engine.encoder_to_change()
    for name, layer in engine.model.named_modules():
        if type(layer) is torch.nn.Linear and name.endswith(endings):
            wrap(layer, "forward", lambda _, inputs, layer=layer: forward(layer, inputs))
