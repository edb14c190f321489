"""Pairs the *anchors* of the reference and the target, which are tensors that every engine has.

The anchors are the media, and each layer's input and output. Engines rename and fuse modules, so
the tensors are paired by their order, their size and their values.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from mm_conformance.reference.modules.errors import distance
from mm_conformance.reference.modules.pinning import Key
from mm_conformance.reference.modules.traces import Reading, TraceReader

# A reading within this relative distance of the reference's tensor is the right reading, whichever
# slots the layer before used.
_CLEAR_MATCH = 0.02


class Anchors:
    """Finds the target's counterparts of the reference's media and layer inputs and outputs.

    `choose` must be called with the tensors of one pass of the reference, in their order.
    """

    def __init__(
        self,
        target: TraceReader,
        layers: Collection[str],
        entrances: Collection[str],
        sizes: Mapping[Key, int],
    ) -> None:
        """Prepare to pair the reference's `layers` with the layers in the target's trace.

        Of the modules in `entrances`, the first that runs is taken to receive the media, unless a
        layer runs before it. `sizes` gives the count of a tensor's numbers over all of its module's
        calls.
        """
        self._target, self._layers, self._entrances, self._sizes = target, layers, entrances, sizes
        self._seen: set[tuple[str, str]] = set()
        self._stacks: dict[str, str] = {}
        self._output_slots: dict[str, tuple[str, ...]] = {}
        self.counterparts: dict[str, str] = {}
        """The target's name for each of the reference's layers that has been paired."""
        self.assumed: dict[Key, int] = {}
        """The count of numbers that each tensor was assumed to have when it was paired."""

    def choose(self, key: Key, own: Any) -> Reading | None:
        """Return the likeliest counterpart, in the target's trace, of the reference's tensor `own`.

        `key` gives the module and the input or output that `own` belongs to. Return None if the
        tensor is not the media or a layer's input or output, or if the target has no tensor of its
        size at that place. Only the first tensor of each module's inputs, and of its outputs, is
        paired. The pairing is noted in `counterparts`, and guides later calls.
        """
        name, side = key[0], key[1].partition(".")[0]
        is_media = name in self._entrances and side == "in"
        if (name, side) in self._seen or not (is_media or name in self._layers):
            return None
        self._seen.add((name, side))
        self.assumed[key] = size = self._sizes.get(key, own.numel())
        self._entrances = ()
        if is_media:
            outside = [m for m in self._target.modules if not self._target.layer_of(m)]
            return self._nearest(self._readings(outside, "in", size), own)[1]
        return self._input(name, size, own) if side == "in" else self._output(name, size, own)

    def _input(self, name: str, size: int, own: Any) -> Reading | None:
        stack, _, number = name.rpartition(".")
        if stack in self._stacks:
            layers = [f"{self._stacks[stack]}.{number}"]
        else:
            taken = {f"{theirs}.{number}" for theirs in self._stacks.values()}
            layers = [n for n in self._target.layers if n.endswith(f".{number}") and n not in taken]
        readings = self._readings(layers, "in", size)
        away, nearest = self._nearest(readings, own)
        if not nearest:
            return None
        self._stacks[stack], self.counterparts[name] = (
            nearest.module.rpartition(".")[0],
            nearest.module,
        )
        return (
            nearest
            if away < _CLEAR_MATCH
            else next(r for r in readings if r.module == nearest.module)
        )

    def _output(self, name: str, size: int, own: Any) -> Reading | None:
        stack = name.rpartition(".")[0]
        readings = self._readings(filter(None, [self.counterparts.get(name)]), "out", size)
        away, nearest = self._nearest(readings, own)
        if nearest and away < _CLEAR_MATCH:
            self._output_slots[stack] = nearest.slots
            return nearest
        usual = (each for each in readings if each.slots == self._output_slots.get(stack))
        return next(usual, readings[0] if readings else None)

    def _readings(self, modules: Iterable[str], side: str, size: int) -> list[Reading]:
        return [each for module in modules for each in self._target.readings(module, side, size)]

    def _nearest(self, readings: list[Reading], own: Any) -> tuple[float, Reading | None]:
        """Return the distance from `own` to the nearest of `readings`, and that nearest reading.

        `own` is the reference's tensor, and each reading describes a tensor of the target. The
        distance is relative, from 0 to 1. With no readings, return a distance of 1 and None.
        """

        def away(reading: Reading) -> float:
            return distance(self._target.read(reading).flatten()[: own.numel()], own)

        return min(((away(r), r) for r in readings), key=lambda pair: pair[0], default=(1.0, None))
