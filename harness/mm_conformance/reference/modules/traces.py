"""Reads a trace of modules' inputs and outputs, and finds tensors that could match the reference's.

A *slot* is one input or output of a module, such as `in.hidden_states` or `out.0`.
"""

import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from mm_conformance.protocol.modules import INDEX
from mm_conformance.worker.tracing import layer_around


@dataclass(frozen=True)
class Reading:
    """One way to make a tensor out of the inputs or outputs that were traced for a module."""

    module: str
    slots: tuple[str, ...]
    """The names of the module's inputs or outputs to read.

    Two slots are added together, since engines carry the residual beside the hidden state.
    """
    call: int | None = None
    """The index of the module's call to read.

    None joins all calls, such as a prefill and its decode steps.
    """
    columns: tuple[int, int] | None = None
    """The start and end of the columns to take from a fused output. None takes all columns."""


class TraceReader:
    """Reads a folder in which the inputs and outputs of a model's modules were recorded."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        layers, self.modules = json.loads((folder / INDEX).read_text("utf-8"))
        self.layers = dict.fromkeys(layers)

    def layer_of(self, module: str) -> str | None:
        return layer_around(module, self.layers)

    def slots(self, module: str, side: str, *, floating: bool = True) -> list[str]:
        """Return the names of a module's inputs, if `side` is `in`, or of its outputs, if `out`.

        `floating` selects either the floating-point tensors or all the others.
        """
        return [
            slot
            for slot, stream in self.modules.get(module, {}).items()
            if slot.startswith(side) and ("float" in stream["calls"][0][0]) == floating
        ]

    def shapes(self, module: str, slot: str) -> list[list[int]]:
        return [shape for _, shape in self.modules[module][slot]["calls"]]

    def size(self, module: str, slot: str) -> int:
        """Return how many numbers a module's input or output holds, over all calls."""
        return sum(map(math.prod, self.shapes(module, slot)))

    def read(self, reading: Reading) -> Any:
        """Return the tensor that `reading` describes, as a float32 matrix.

        All dimensions but the last are flattened, so hidden states get a row for each token.
        """
        tensor = sum(self._stream(reading.module, slot, reading.call) for slot in reading.slots)
        return tensor[:, slice(*reading.columns)] if reading.columns else tensor  # type: ignore[index]

    def whole(self, module: str, slot: str) -> Any:
        """Return a module's input or output in float32, with all of the module's calls joined."""
        return self.read(Reading(module, (slot,)))

    def readings(
        self, module: str, side: str, size: int, *, floating: bool = True
    ) -> Iterator[Reading]:
        """Yield each way to read a tensor of `size` numbers from a module's inputs or outputs.

        `side` is `in` or `out`, and `floating` selects either the floating-point tensors or all the
        others. A reading takes one tensor or the sum of two, from all calls, the last call or the
        first. The sums come first.
        """
        slots = self.slots(module, side, floating=floating)
        pairs = [
            (one, other)
            for one, other in itertools.combinations(slots if floating else (), 2)
            if self.shapes(module, one) == self.shapes(module, other)
        ]
        for chosen in (*pairs, *zip(slots)):
            sizes = list(map(math.prod, self.shapes(module, chosen[0])))
            # A constant input comes again at each step, and without a KV cache all tokens do.
            for call, count in ((None, sum(sizes)), (-1, sizes[-1]), (0, sizes[0])):
                if count == size:
                    yield Reading(module, chosen, call)
                    break

    def parts(self, module: str, rows: int, width: int) -> Iterator[Reading]:
        """Yield each range of a fused output's columns that could be one projection's output.

        The projection's output has `rows` rows and `width` columns, and `module` may have computed
        it together with others. The projections that engines fuse are query, key and value, or gate
        and up.
        """
        for slot in self.slots(module, "out")[:1]:
            whole = self.shapes(module, slot)[0][-1]
            if whole >= 2 * width and self.size(module, slot) == rows * whole:
                for start in dict.fromkeys((0, whole - 2 * width, whole - width)):
                    yield replace(Reading(module, (slot,)), columns=(start, start + width))

    def _stream(self, module: str, slot: str, call: int | None) -> Any:
        stream, calls, start = self.modules[module][slot], [], 0
        path = self.folder / stream["file"]
        data = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)
        for name, shape in stream["calls"]:
            dtype = getattr(torch, name)
            part = data[start : (start := start + math.prod(shape) * dtype.itemsize)]
            calls.append(part.view(dtype).view(shape))
        joined = _joined(calls) if call is None else calls[call]
        return (
            (joined.abs() if joined.is_complex() else joined).float().reshape(-1, joined.shape[-1])
        )


def _joined(calls: list[Any]) -> Any:
    axis = -2 if calls[0].is_floating_point() else -1
    others = {(each.shape[:axis], each.shape[axis:][1:]) for each in calls}
    if len(others) == 1 and calls[-1].shape[axis:][0] == 1 and calls[0].dim() >= -axis:
        return torch.cat(calls, axis)  # Decode steps, which follow each row of the prefill.
    is_ragged = len({each.shape[-1] for each in calls}) > 1
    return torch.cat([each.reshape(-1, 1 if is_ragged else each.shape[-1]) for each in calls])
