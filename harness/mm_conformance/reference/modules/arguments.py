"""Tells whether a module of the target was given wrong positions or a wrong attention mask."""

from typing import Any

import torch

from mm_conformance.protocol.modules import CONFORMS
from mm_conformance.reference.modules.passes import Pair, PinnedPasses
from mm_conformance.reference.modules.pinning import Key
from mm_conformance.reference.modules.traces import Reading, TraceReader

_ALIASES = {"in.positions": "in.position_ids"}
_MASK = "in.attention_mask"
# Arguments are clamped to this size, since a mask holds the lowest number of its dtype.
_LARGEST_ARGUMENT = 1e4


def differing_argument(passes: PinnedPasses, pair: Pair, taken: Reading) -> str | None:
    """Return the name of an argument, such as the positions, that differs between the two sides.

    `taken` is the main input of the target's module. Each other argument of that module is compared
    with the arguments of the same name and size in all of the reference's traced modules. It
    differs if there are some and it matches none. `pair` holds the finished passes of the reference
    and its twin. Return None if no argument is found to differ.
    """
    ours, target = pair.ours.trace, passes.target
    for slot in target.modules[taken.module]:
        if slot in taken.slots:
            continue
        name, floating = _ALIASES.get(slot, slot), slot in target.slots(taken.module, "in")
        outcomes = [
            _is_alike(passes, pair, (module, name), reading, floating)
            for module in ours.modules
            if name in ours.slots(module, "in", floating=floating)
            for size in [ours.size(module, name)]
            for reading in target.readings(taken.module, "in", size, floating=floating)
            if reading.slots == (slot,)
        ]
        if outcomes and not any(outcomes):
            return str(slot.split(".")[1])
    return None


def _is_alike(passes: PinnedPasses, pair: Pair, key: Key, reading: Reading, floating: bool) -> bool:
    theirs, ours = (
        each.flatten().clamp(-_LARGEST_ARGUMENT, _LARGEST_ARGUMENT if floating else None)
        for each in (passes.target.read(reading), pair.ours.value(key))
    )
    return torch.equal(theirs, ours) or (floating and passes.ratio(pair, key, reading) <= CONFORMS)


def has_another_mask(passes: PinnedPasses, pair: Pair, ours: str, theirs: str) -> bool:
    """Return whether a layer of the target got another attention mask than the reference's.

    `ours` and `theirs` are the layer's names in the reference and in the target, and `pair` holds
    the reference's finished pass. The mask of each of the target's calls must be a block of the
    reference's mask. If the reference's layer got no mask, a plain causal or full mask is expected.
    Return False if the target's layer got no mask, or none that can be compared.
    """
    target, own = passes.target, pair.ours.trace
    if _MASK not in target.modules[theirs]:
        return False
    shapes, is_causal = target.shapes(theirs, _MASK), ours in passes.language_model
    length = max(shape[-1] for shape in shapes)
    expected = torch.ones(length, length, dtype=torch.bool)
    expected = expected.tril() if is_causal else expected
    if _MASK in own.modules[ours]:
        expected = _allowed(own, ours, 0)
    for call, shape in enumerate(shapes if is_causal else shapes[:1]):
        rows, columns = (1, *shape)[-2:]
        # A cache that slides, or has a fixed size, does not say by its width where a step lies.
        is_placed = columns == rows if not call else columns == shapes[0][-1] + call
        if len(shape) == 4 and is_placed and columns <= min(expected.shape):
            block = expected[columns - rows : columns, :columns]
            if not torch.equal(_allowed(target, theirs, call)[:rows], block):
                return True
    return False


def _allowed(trace: TraceReader, module: str, call: int) -> Any:
    """Return the attention mask of one call of a module, as True where a token may attend."""
    mask = trace.read(Reading(module, (_MASK,), call))
    return mask > -_LARGEST_ARGUMENT if _MASK in trace.slots(module, "in") else mask != 0
