"""Finds the module that accounts for the *suspect*, the tensor at which a fault enters the target.

A module of the target is blamed only if it took the same input as the reference's module, and if
the suspect's error shrinks enough once that module's output stands in for the reference's. So a
module that is merely folded, permuted or fused differently is not blamed: its output would make the
suspect worse. If the suspect is a layer's output and no inner module accounts for it, the whole
layer can be blamed.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from mm_conformance.protocol.modules import CONFORMS, WRONG, Blame
from mm_conformance.reference.modules.arguments import differing_argument, has_another_mask
from mm_conformance.reference.modules.errors import distance
from mm_conformance.reference.modules.passes import ANSWER, Pair, PinnedPasses, Pins
from mm_conformance.reference.modules.pinning import Key
from mm_conformance.reference.modules.profile import (
    MeasuredLayers,
    end_of_stack,
    pins_through,
    point_at,
)
from mm_conformance.reference.modules.reproducer import write_reproducer
from mm_conformance.reference.modules.traces import Reading

_MOST_READINGS = 4
# The answer's error has clearly fallen if at most this share of it is left.
_FALLS = 0.7


@dataclass(frozen=True)
class _Candidate:
    """A module of the reference that may be to blame, with its counterpart's input and output."""

    input: Key
    output: Key
    pins: Pins


def blame(passes: PinnedPasses, measured: MeasuredLayers, reproducer: Path | None) -> Blame:
    """Return what accounts for the suspect, the tensor at which `measured` says a fault enters.

    The cause may be one wrong module, the media, an argument such as a mask, or code between
    modules, or the suspect may not be comparable at all. `Blame.kind` says which. If `reproducer`
    is not None, the tensors of a wrong module or wrong media are written to that folder.
    """
    index = measured.profile.suspect
    assert index is not None
    passes.outlines, point = measured.outlines, measured.profile.points[index]
    key, pins = measured.keys[index], pins_through(measured, index)
    if point.kind == "media":
        if reproducer:
            write_reproducer(reproducer, passes, passes.pair(pins, key, ()), key, key, pins)
        return Blame("media", point)
    inside = [point.module] if point.kind == "output" else []
    pair = passes.pair(pins, key, inside)
    point = point_at(passes, pair, key, pins, point.kind)
    taken = [measured.keys[index - 1]] if inside else []
    layer = [_Candidate(k, key, {k: pins[k], key: pins[key]}) for k in taken]
    candidates = _candidates(passes, pair, measured.counterparts.get(point.module), inside)
    explaining = (c for c in candidates if _explains(passes, pair, c, key, pins, inside))
    for candidate in itertools.chain(explaining, layer):
        module = candidate.output[0]
        around = passes.layer_of(module)
        if around in (None, module) and not _is_comparable(passes, pair, measured):
            return Blame("unmatched", point)
        outermost = pins[taken[0]] if around else candidate.pins[candidate.input]
        if argument := differing_argument(passes, pair, outermost):
            return Blame("side-input", replace(point, module=around or module), argument)
        if around and has_another_mask(passes, pair, around, outermost.module):
            return Blame("side-input", replace(point, module=around), "attention_mask")
        is_inner = around not in (None, module)
        if is_inner and differing_argument(passes, pair, candidate.pins[candidate.input]):
            continue  # An enclosing module has made the differing argument.
        both = {**pins, **candidate.pins}
        alone = pair if module == around else passes.pair(both, candidate.output, inside)
        named = point_at(passes, alone, candidate.output, both, "output")
        if named.ratio >= WRONG and reproducer:
            write_reproducer(reproducer, passes, alone, candidate.input, candidate.output, both)
        if named.ratio >= WRONG or module == around:
            return Blame("module", named)
    return Blame("between" if _is_comparable(passes, pair, measured) else "unmatched", point)


def _candidates(
    passes: PinnedPasses, pair: Pair, layer: str | None, inside: list[str]
) -> Iterator[_Candidate]:
    """Yield the modules whose counterpart in the target took the right input but gave another
    output. The innermost modules come first.

    `pair` holds the finished passes of the reference and its twin. The search covers the modules
    outside all layers, and those within the suspect layer. `inside` lists the reference's name for
    that layer, if there is one, and `layer` is the target's name for it. A module is yielded once
    for each of its few likeliest counterparts.
    """
    ours, target = pair.ours.trace, passes.target
    for module in ours.modules:
        inputs = ours.slots(module, "in") or ours.slots(module, "in", floating=False)
        outputs = ours.slots(module, "out")
        if (
            module in ours.layers
            or not inputs
            or not outputs
            or module not in pair.twin.trace.modules
        ):
            continue
        place = layer if ours.layer_of(module) in inside else None
        scope = [m for m in target.modules if m != place and target.layer_of(m) == place]
        taken, given = (module, inputs[0]), (module, outputs[0])
        own = pair.ours.value(given)
        options = [
            (passes.ratio(pair, given, output), entry, output)
            for other in scope
            if (
                fitting := [
                    *target.readings(other, "out", own.numel()),
                    *target.parts(other, *own.shape),
                ]
            )
            for entry in [*_conforming(passes, pair, taken, other)][:1]
            for output in fitting
        ]
        # A module of the same name comes first, because an output that is far off is no nearer than
        # any other tensor of its size.
        name = module.rpartition(".")[2]
        options.sort(key=lambda option: (not option[2].module.endswith(name), option[0]))
        if options and min(option[0] for option in options) > CONFORMS:
            for _, entry, output in options[:_MOST_READINGS]:
                more = {
                    (module, slot): each
                    for slot in outputs[1:]
                    for each in target.readings(output.module, "out", ours.size(module, slot))
                    if each.slots == (slot,)
                }
                yield _Candidate(taken, given, {taken: entry, given: output, **more})


def _conforming(passes: PinnedPasses, pair: Pair, key: Key, module: str) -> Iterator[Reading]:
    """Yield the inputs of the target's `module` that agree with the reference's tensor at `key`.

    Floats must be within `CONFORMS` noise floors, and other tensors must be equal. `pair` holds the
    finished passes of the reference and its twin, which give that tensor and its noise floor.
    """
    floating = key[1] in pair.ours.trace.slots(key[0], "in")
    own = pair.ours.value(key)
    for reading in passes.target.readings(module, "in", own.numel(), floating=floating):
        if floating and passes.ratio(pair, key, reading) <= CONFORMS:
            yield reading
        if not floating and torch.equal(passes.target.read(reading).flatten(), own.flatten()):
            yield reading


def _explains(
    passes: PinnedPasses, pair: Pair, candidate: _Candidate, key: Key, pins: Pins, inside: list[str]
) -> bool:
    """Return whether the candidate module accounts for the error of the target's tensor at `key`.

    The reference runs again with the target's output of that module in place of its own. The error
    is then compared with the error in `pair`, the earlier passes of the reference and its twin. At
    least 75% of the error must go, or at least 30% if what is left is within `CONFORMS` noise
    floors.
    """
    outputs = {k: reading for k, reading in candidate.pins.items() if k != candidate.input}
    theirs, passed = passes.theirs(key, pins), passes.run({**pins, **outputs}, key, inside)
    before = max(passes.ratios(pair, key, theirs))
    after = max(passes.ratios(pair, key, theirs, instead=passed))
    passes.discard(passed)
    return after <= max(0.25 * before, min(CONFORMS, 0.7 * before))


def _is_comparable(passes: PinnedPasses, pair: Pair, measured: MeasuredLayers) -> bool:
    """Return whether the target's suspect tensor means the same as the reference's.

    It does if the error of the answer's logprobs grows by at most a quarter when the reference goes
    on from that tensor. If the tensor is far from the reference's in the finished passes `pair`,
    the error must clearly fall. Later layers may be just as wrong, so for a layer's output it is
    also enough that the error clearly falls when the reference goes on from the stack's last layer.

    Without logprobs, only the distance decides. Return True for `ANSWER`, and if the answer's error
    is not finite.
    """
    index, before = measured.profile.suspect or 0, passes.traced.error
    key, pins = measured.keys[index], pins_through(measured, index)
    if key == ANSWER or not math.isfinite(before):
        return True
    is_related = distance(passes.theirs(key, pins), pair.ours.value(key)) < 0.5
    if not passes.has_logprobs:
        return is_related
    if passes.error_with(pins) <= (1.25 if is_related else _FALLS) * before:
        return True
    last = end_of_stack(measured, index)
    is_early_output = measured.profile.points[index].kind == "output" and last > index
    return is_early_output and passes.error_with(pins_through(measured, last)) <= _FALLS * before
