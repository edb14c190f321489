"""Measures each layer on the target's own input, and picks the tensor at which the fault enters.

Each compared tensor is a *point* of the profile, and the picked point is the *suspect*. A point
*conforms* if its error is at most `CONFORMS` noise floors, and otherwise it is *off*. A *stack* is
a list of numbered layers, such as the vision encoder's or the language model's.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from mm_conformance.protocol.modules import CONFORMS, RAISED, WRONG, Point, Profile
from mm_conformance.reference.modules.anchors import Anchors
from mm_conformance.reference.modules.passes import ANSWER, Pair, PassResult, PinnedPasses, Pins
from mm_conformance.reference.modules.pinning import Key, Outline

# Limits on the share of the answer's error that is left when the reference goes on from a tensor of
# the target. Below the first limit the tensor helps, and below the second it cures.
_HELPS, _CURES = 0.85, 0.5
_STANDS_OUT = 3
# The layers that share one fault differ in their ratios by at most this factor.
_ALIKE = 8


@dataclass(frozen=True)
class MeasuredLayers:
    """A profile of the target's errors by layer, and the pairing of tensors behind it."""

    profile: Profile
    keys: tuple[Key, ...]
    """The module and slot of the reference's tensor, for each of the profile's points."""
    pins: Pins
    counterparts: dict[str, str]
    outlines: dict[str, list[Outline]]


def measure(passes: PinnedPasses, model: Any) -> MeasuredLayers:
    """Compare the media, the layers and the logprobs with the target's, and pick the suspect.

    The suspect is the tensor at which the fault enters. Tensors with no counterpart in the target
    are left out.

    Media that differs is not suspected if it does not account for the answer's error, unless
    nothing else is off. If such media seems only to be laid out differently, the layers are
    measured again without it.
    """
    leaves = [name for name, module in model.named_modules() if not [*module.children()]]
    outside = [n for n in leaves if n not in passes.language_model and not passes.layer_of(n)]
    measured = _measure(passes, outside if passes.traced.job.query.media else [])
    points, start = measured.profile.points, 0
    is_off = points and points[0].kind == "media" and points[0].ratio > CONFORMS
    if is_off and _error_through(passes, measured, 0) > _HELPS * passes.traced.error:
        if [point.ratio <= CONFORMS for point in points[1:2]] == [True]:
            start = 1  # The media truly differ, but that is not what fails the answer.
        else:  # The media are only laid out differently.
            passes.outlines = {}
            measured = _measure(passes, [])
            points = measured.profile.points
    suspect = _suspect(passes, measured, start)
    is_layer = suspect is not None and points[suspect].kind == "output"
    inside = (measured.counterparts[points[suspect or 0].module],) if is_layer else ()
    target = passes.target
    calls = (
        len(each["calls"])
        for name in target.layers
        for each in target.modules.get(name, {}).values()
    )
    lacks_decoding = len(passes.traced.job.tokens) > 1 and max(calls, default=0) == 1
    profile = replace(
        measured.profile, suspect=suspect, inside=inside, lacks_decoding=lacks_decoding
    )
    return replace(measured, profile=profile)


def point_at(
    passes: PinnedPasses,
    pair: Pair,
    key: Key,
    pins: Pins,
    kind: Literal["media", "input", "output", "answer"],
) -> Point:
    """Return a `Point` with the error of the target's tensor at `key`, in noise floors.

    The error is the worse of those over the prefill and over the decode steps. `pins` maps `key` to
    the target's tensor, and `pair` holds the finished passes of the reference and its twin.
    """
    prefill, decode = passes.ratios(pair, key, passes.theirs(key, pins), whole=kind == "media")
    return Point(
        key[0],
        kind,
        float(f"{max(prefill, decode):.3g}"),
        key == ANSWER or key[0] in passes.language_model,
        only_decoding=prefill <= CONFORMS < decode,
    )


def pins_through(measured: MeasuredLayers, index: int) -> Pins:
    """Return the pins that put the target's tensors in place of the reference's, at the profile's
    points up to and including `index`. The answer's logprobs get no pin."""
    return {key: measured.pins[key] for key in measured.keys[: index + 1] if key != ANSWER}


def end_of_stack(measured: MeasuredLayers, index: int) -> int:
    """Return the index of the last point that has the stack and the kind of the one at `index`."""
    points = measured.profile.points
    return max(n for n, point in enumerate(points) if _stack(point) == _stack(points[index]))


def _measure(passes: PinnedPasses, entrances: list[str]) -> MeasuredLayers:
    anchors, ours = _paired(passes, entrances, {})
    sizes = {key: ours.trace.size(*key) for key in anchors.assumed}
    if sizes != anchors.assumed:  # Some modules run more than once, as for each picture.
        anchors, ours = _paired(passes, entrances, sizes)
    pair, pins = passes.with_twin(ours), ours.pinning.pins
    points = {}
    for key in pins:
        side: Literal["input", "output"] = "input" if key[1].startswith("in") else "output"
        points[key] = point_at(
            passes, pair, key, pins, side if key[0] in passes.layers else "media"
        )
    last = [name for name in ours.trace.modules if name in passes.layers][-1:]
    if passes.has_logprobs and any(key[0] in last and key[1].startswith("out") for key in pins):
        points[ANSWER] = point_at(passes, pair, ANSWER, pins, "answer")
    passes.discard(pair.ours, pair.twin)
    passes.outlines = {n: calls for n, calls in ours.pinning.outlines.items() if n in passes.layers}
    profile = Profile(tuple(points.values()), gap=_gap(passes, [*ours.trace.modules], [*points]))
    return MeasuredLayers(profile, tuple(points), pins, anchors.counterparts, passes.outlines)


def _paired(
    passes: PinnedPasses, entrances: list[str], sizes: dict[Key, int]
) -> tuple[Anchors, PassResult]:
    anchors = Anchors(passes.target, passes.layers, entrances, sizes)
    return anchors, passes.run({}, choose=(anchors.choose, entrances))


def _gap(passes: PinnedPasses, ran: list[str], keys: list[Key]) -> int | None:
    """Return how many points come before the first stack of layers with no counterpart, or None.

    A stack is a list of numbered layers, such as a vision encoder's. `ran` names the reference's
    modules in the order in which they ran, and `keys` names the tensors that were compared, which
    are the points. A single layer without a counterpart is no gap, since engines drop layers whose
    output is unused.
    """
    paired = {module.rpartition(".")[0] for module, _ in keys if module in passes.layers}
    for place, name in enumerate(ran):
        if name in passes.layers and name.rpartition(".")[0] not in paired:
            return sum(module in ran[:place] for module, _ in keys)
    return None


def _suspect(passes: PinnedPasses, measured: MeasuredLayers, start: int) -> int | None:
    """Return the index of the point at which the fault enters, or None if all points conform.

    A point is a compared tensor, and is off if its error is above `CONFORMS` noise floors. The
    result is the first point that is off, unless a later and far worse point alone accounts for the
    error. If several outputs of that first point's stack are off, it is the first output of the
    stack whose error is above `RAISED` and not far below that first point's, even if that output
    conforms.

    The first `start` points that are off are passed over, unless no other point is off.
    """
    points = measured.profile.points
    if not (over := [n for n, point in enumerate(points) if point.ratio > CONFORMS]):
        return None
    over = over[start:] or over
    first, worst = over[0], max(over, key=lambda n: points[n].ratio)
    if worst != first and _is_the_sole_cause(passes, measured, worst):
        return worst
    stack = [n for n, point in enumerate(points) if _stack(point) == _stack(points[first])]
    if points[first].kind != "output" or len({*stack} & {*over}) < 2:
        return first
    least = max(RAISED, points[first].ratio / _ALIKE)
    return next(n for n in stack if points[n].ratio > least)


def _is_the_sole_cause(passes: PinnedPasses, measured: MeasuredLayers, index: int) -> bool:
    """Return whether the point at `index` stands out, and alone accounts for the answer's error.

    A point stands out if its error is at least three times that of every other compared tensor. It
    accounts for the answer's error if that error stays when the reference goes on from the target's
    previous tensor, and is more than halved when it goes on from this tensor.

    The earlier tensors must not move the answer by `WRONG` noise floors either, since a gross fault
    would hide their share of the error. Without logprobs or a finite error, it is enough that the
    point stands out. This test exists because an earlier module may be noisier than its twin and
    still do the answer no harm.
    """
    points, error = measured.profile.points, passes.traced.error
    others = itertools.chain(points[:index], points[index + 1 :])
    if any(_STANDS_OUT * other.ratio > points[index].ratio for other in others):
        return False
    if not passes.has_logprobs or not math.isfinite(error):
        return True
    before = _error_through(passes, measured, index - 1)
    if before <= _HELPS * error or _error_through(passes, measured, index) >= _CURES * before:
        return False
    plain, earlier = passes.pair({}, None, ()), passes.run(pins_through(measured, index - 1))
    moved = max(passes.ratios(plain, ANSWER, earlier.logprobs))
    passes.discard(plain.ours, plain.twin, earlier)
    return moved < WRONG


def _error_through(passes: PinnedPasses, measured: MeasuredLayers, index: int) -> float:
    """Return the error of the answer's logprobs, in nats, when the reference goes on from the
    target's tensor at the profile's point `index`.

    Return 0 if that point is the answer itself, or if the target gave too few logprobs.
    """
    if measured.keys[index] == ANSWER or not passes.has_logprobs:
        return 0.0
    return passes.error_with(pins_through(measured, index))


def _stack(point: Point) -> tuple[str, str]:
    return point.module.rpartition(".")[0], point.kind
