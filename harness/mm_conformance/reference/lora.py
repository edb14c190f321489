"""Applies a LoRA adapter by adding to the output of each layer that the adapter names.

The weights are not changed, so this works alike on plain, streamed and quantised weights, and in
every twin.
"""

import contextlib
import functools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.nn import functional

from mm_conformance.protocol.engine import Setup, SetupError
from mm_conformance.reference.formats.names import layer_key

_NAME = re.compile(r"(?:base_model\.)?(.+)\.lora_([AB])\.weight")
_VARIANTS = ("use_dora", "lora_bias", "alora_invocation_tokens", "layer_replication", "use_qalora")


@dataclass(frozen=True)
class LoraUpdate:
    """What a LoRA adapter adds to one linear layer's output: `up(down(input)) * scale`."""

    down: Any
    up: Any
    scale: float


def read_adapter(setup: Setup, model: Any, device: Any) -> dict[str, LoraUpdate]:
    """Return the updates of the setup's LoRA adapter, by the name of their layer in `model`.

    The result is empty if the setup has no adapter. Raise a `SetupError` if the adapter does not
    fit.
    """
    if not setup.lora:
        return {}
    config, tensors = _files(Path(setup.lora))
    linears = {layer_key(n): (n, m) for n, m in model.named_modules() if type(m) is torch.nn.Linear}
    updates = {}
    for name in tensors:
        if not (match := _NAME.fullmatch(name)):
            raise _unfit(f"it holds {name}, which is not a LoRA weight of a linear layer")
        down, up = (tensors.get(name.replace(f"lora_{match[2]}.", f"lora_{x}.")) for x in "AB")
        ours, layer = linears.get(layer_key(match[1]), (None, None))
        if layer is None and _is_cut_off(match[1], setup.layers):
            continue
        if layer is None or down is None or up is None:
            raise _unfit(
                f"{match[1]} is not a linear layer of the model, or lacks one of its two LoRA "
                "matrices"
            )
        rank = len(down)
        if (down.shape, up.shape) != ((rank, layer.in_features), (layer.out_features, rank)):
            raise _unfit(f"{match[1]} has another size than in the model")
        scale = _alpha(config, match[1]) / (math.sqrt(rank) if config.get("use_rslora") else rank)
        updates[str(ours)] = LoraUpdate(down.float().to(device), up.float().to(device), scale)
    if not updates:
        raise _unfit("it changes no layer")
    return updates


@contextlib.contextmanager
def adapting(model: Any, updates: dict[str, LoraUpdate]) -> Iterator[None]:
    """Add the LoRA updates to the outputs of the model's layers, inside the `with` block."""
    with contextlib.ExitStack() as hooks:
        for name, update in updates.items():
            hook = functools.partial(_add, update)
            hooks.enter_context(model.get_submodule(name).register_forward_hook(hook))
        yield


def _add(update: LoraUpdate, _: Any, inputs: Any, output: Any) -> Any:
    down, up = update.down.to(output.dtype), update.up.to(output.dtype)
    return output + functional.linear(functional.linear(inputs[0], down), up) * update.scale


def _files(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return an adapter's config and tensors. Raise a `SetupError` unless it is a plain LoRA."""
    try:
        config = dict(json.loads((folder / "adapter_config.json").read_bytes()))
        tensors = load_file(folder / "adapter_model.safetensors")
    except Exception as error:  # safetensors' errors share no class with Python's.
        raise SetupError(
            f"--lora: {error}. Give a folder with adapter_config.json and "
            "adapter_model.safetensors, as PEFT saves them."
        ) from error
    if config.get("peft_type", "LORA") != "LORA":
        raise _unfit(f"it is of the type {config['peft_type']}")
    for name in _VARIANTS:
        if config.get(name):
            raise _unfit(f"it sets {name}")
    # These methods subtract the adapter's initial values from the model's own weights.
    if re.match("pissa|olora|corda|loftq", str(config.get("init_lora_weights"))):
        raise _unfit(f"it was begun with {config['init_lora_weights']}, and never converted")
    return config, tensors


def _alpha(config: dict[str, Any], layer: str) -> float:
    layer, patterns = layer.removeprefix("model."), config.get("alpha_pattern") or {}
    own = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", layer))
    return float(next(own, config.get("lora_alpha", 8)))


def _is_cut_off(layer: str, kept: int | None) -> bool:
    number = re.search(r"layers\.(\d+)\.", layer)
    return bool(kept and number and int(number[1]) >= kept)


def _unfit(why: str) -> SetupError:
    return SetupError(
        f"--lora: {why}. Give a plain LoRA for this model, or merge it and give that as --model."
    )
