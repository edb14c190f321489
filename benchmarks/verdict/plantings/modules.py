"""Mistakes in one named module, of transformers or of vLLM."""

from collections.abc import Callable
from typing import Any

import torch


def scaled(engine: Any, name: str, factor: float) -> None:
    _change_output(engine, name, lambda output: output * factor)


def scaled_in_decoding(engine: Any, name: str, factor: float) -> None:
    """The kernel for a single token is wrong."""
    _change_output(engine, name, lambda output: output * (factor if output.shape[-2] == 1 else 1))


def columns_scaled(engine: Any, name: str, start: int, stop: int, factor: float) -> None:
    """One part of a fused layer has a wrong scale."""

    def change(output: Any) -> Any:
        output[..., start:stop] *= factor
        return output

    _change_output(engine, name, change)


def tail_lost(engine: Any, name: str, count: int) -> None:
    """A product leaves out its last tile."""
    module = _module(engine, name)
    forward = module.forward
    module.forward = lambda x: forward(torch.nn.functional.pad(x[..., :-count], (0, count)))


def transposed(engine: Any, name: str) -> None:
    weight = _module(engine, name).weight
    weight.data = weight.data.T.contiguous()


def heads_swapped(engine: Any, name: str, size: int) -> None:
    rows = _module(engine, name).weight.data[: 2 * size]
    rows.copy_(rows.roll(size, 0))


def bias_lost(engine: Any, name: str) -> None:
    _module(engine, name).bias.data.zero_()


def rounded(engine: Any, name: str, bits: int) -> None:
    weight = _module(engine, name).weight.data
    step = weight.float().abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    weight.copy_((weight / step).round() * step)


def _module(engine: Any, name: str) -> Any:
    if hasattr(engine, "encoder_to_change") and "vision" in name:
        engine.encoder_to_change()
    return engine.model.get_submodule(name)


def _change_output(engine: Any, name: str, change: Callable[[Any], Any]) -> None:
    def hook(_: Any, __: Any, output: Any) -> Any:
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    _module(engine, name).register_forward_hook(hook)
