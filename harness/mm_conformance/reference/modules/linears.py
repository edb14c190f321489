"""Pairs the linear modules within the reference's layers with the target's, by their names.

A module is left unpaired if there is any doubt, as when the target has only a shard of it. Its
layer's output is compared all the same.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from mm_conformance.reference.modules.errors import distance
from mm_conformance.reference.modules.pinning import Key
from mm_conformance.reference.modules.traces import Reading, TraceReader
from mm_conformance.worker.tracing import layer_around

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# From this distance on, a tensor of the same name is taken to be something else.
_UNRELATED = 0.7
# FP4 has only 8 magnitudes for the 16 numbers that share a scale.
_GROUP, _MAGNITUDES = 16, 8


class LinearPairs:
    """Finds the target's counterparts of the inputs and outputs of the reference's linear modules.

    `counterparts` has the target's name for each layer, and may be filled as the pass goes on.
    """

    def __init__(
        self,
        target: TraceReader,
        model: Any,
        layers: Collection[str],
        counterparts: Mapping[str, str],
    ) -> None:
        self._target, self._layers, self._counterparts = target, set(layers), counterparts
        self._modules = {
            name: module
            for name, module in model.named_modules()
            # Engines compute routers and single experts on other rows than the reference does.
            if type(module) is torch.nn.Linear
            and layer_around(name, self._layers)
            and ".experts." not in name
        }
        self.names = self._modules.keys()

    def choose(self, key: Key, own: Any) -> Reading | None:
        """Return the target's tensor that stands for the reference's `own`, or None if none does.

        An input that the engine has rounded before its module stands for nothing.
        """
        if not (pair := self._readings(key[0], own.numel() // own.shape[-1])):
            return None
        is_input = key[1].startswith("in")
        theirs = self._target.read(reading := pair[not is_input])
        if theirs.numel() != own.numel() or distance(theirs, own) > _UNRELATED:
            return None
        return None if is_input and _is_rounded(theirs) else reading

    def _readings(self, name: str, rows: int) -> tuple[Reading, Reading] | None:
        """Return the input and the output of the target's module, if both have the right size."""
        layer = layer_around(name, self._layers)
        if not layer or layer not in self._counterparts:
            return None
        parent, _, leaf = name.rpartition(".")
        theirs = self._counterparts[layer] + parent.removeprefix(layer)
        for fused, parts in ((leaf, (leaf,)), *_FUSED.items()):
            modules = [self._modules.get(f"{parent}.{part}") for part in parts]
            if leaf not in parts or None in modules:
                continue
            widths, place = (
                [getattr(each, "out_features", 0) for each in modules],
                parts.index(leaf),
            )
            entering = self._only(f"{theirs}.{fused}", "in", rows * self._modules[name].in_features)
            leaving = self._only(f"{theirs}.{fused}", "out", rows * sum(widths))
            if entering and leaving:
                start = sum(widths[:place])
                return entering, replace(leaving, columns=(start, start + widths[place]))
        return None

    def _only(self, module: str, side: str, size: int) -> Reading | None:
        """Return the module's input or output, if it is one tensor of `size` numbers."""
        readings = list(self._target.readings(module, side, size))
        return readings[0] if len(readings) == len(self._target.slots(module, side)) == 1 else None


def _is_rounded(tensor: Any) -> bool:
    """Return whether most of the tensor's groups hold no more magnitudes than FP4 has."""
    if tensor.shape[1] % _GROUP:
        return False
    ordered = tensor[-64:].abs().reshape(-1, _GROUP).sort(1).values
    counts = 1 + (ordered.diff(dim=1) != 0).sum(1)
    return bool((counts <= _MAGNITUDES).float().mean() > 0.9)
