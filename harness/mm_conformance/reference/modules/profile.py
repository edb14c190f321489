"""Measures every layer on the target's own input, and picks the one at which the fault enters."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from mm_conformance.protocol.modules import CONFORMS, RAISED, Point, Profile
from mm_conformance.reference.modules.anchors import Anchors
from mm_conformance.reference.modules.passes import ANSWER, Pair, Passed, Passes, Pins
from mm_conformance.reference.modules.pinning import Key, Outline

# Shares of the answer's error that are left when the reference goes on from the target's tensors.
_HELPS, _CURES = 0.85, 0.5
_STANDS_OUT = 3
# The layers that share one fault differ in their ratios by at most this factor.
_ALIKE = 8


@dataclass(frozen=True)
class Measured:
    profile: Profile
    keys: tuple[Key, ...]
    """Of the profile's points."""
    pins: Pins
    counterparts: dict[str, str]
    outlines: dict[str, list[Outline]]


def measure(passes: Passes, model: Any) -> Measured:
    leaves = [name for name, module in model.named_modules() if not [*module.children()]]
    outside = [n for n in leaves if n not in passes.language_model and not passes.layer_of(n)]
    measured = _measure(passes, outside if passes.traced.job.query.media else [])
    points, start = measured.profile.points, 0
    is_off = points and points[0].kind == "media" and points[0].ratio > CONFORMS
    if is_off and _error_through(passes, measured, 0) > _HELPS * passes.traced.error:
        if [point.ratio <= CONFORMS for point in points[1:2]] == [True]:
            start = 1  # They truly differ, but that is not what fails the answer.
        else:  # They are only laid out otherwise.
            passes.outlines = {}
            measured = _measure(passes, [])
            points = measured.profile.points
    suspect = _suspect(passes, measured, start)
    is_layer = suspect is not None and points[suspect].kind == "output"
    inside = (measured.counterparts[points[suspect or 0].module],) if is_layer else ()
    return replace(measured, profile=replace(measured.profile, suspect=suspect, inside=inside))


def point_at(
    passes: Passes,
    pair: Pair,
    key: Key,
    pins: Pins,
    kind: Literal["media", "input", "output", "answer"],
) -> Point:
    prefill, decode = passes.ratios(pair, key, passes.theirs(key, pins), whole=kind == "media")
    return Point(
        key[0],
        kind,
        float(f"{max(prefill, decode):.3g}"),
        key == ANSWER or key[0] in passes.language_model,
        only_decoding=prefill <= CONFORMS < decode,
    )


def pins_through(measured: Measured, index: int) -> Pins:
    return {key: measured.pins[key] for key in measured.keys[: index + 1] if key != ANSWER}


def _measure(passes: Passes, entrances: list[str]) -> Measured:
    anchors, ours = _paired(passes, entrances, {})
    sizes = {key: ours.trace.size(*key) for key in anchors.assumed}
    if sizes != anchors.assumed:  # It runs some modules more than once, as for each picture.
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
    return Measured(profile, tuple(points), pins, anchors.counterparts, passes.outlines)


def _paired(passes: Passes, entrances: list[str], sizes: dict[Key, int]) -> tuple[Anchors, Passed]:
    anchors = Anchors(passes.target, passes.layers, entrances, sizes)
    return anchors, passes.run({}, choose=(anchors.choose, entrances))


def _gap(passes: Passes, ran: list[str], keys: list[Key]) -> int | None:
    """A single layer with no counterpart is none: engines drop those whose output is not used."""
    paired = {module.rpartition(".")[0] for module, _ in keys if module in passes.layers}
    for place, name in enumerate(ran):
        if name in passes.layers and name.rpartition(".")[0] not in paired:
            return sum(module in ran[:place] for module, _ in keys)
    return None


def _suspect(passes: Passes, measured: Measured, start: int) -> int | None:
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


def _is_the_sole_cause(passes: Passes, measured: Measured, index: int) -> bool:
    """An earlier module may be noisier than its twin and do the answer no harm."""
    points, error = measured.profile.points, passes.traced.error
    others = itertools.chain(points[:index], points[index + 1 :])
    if any(_STANDS_OUT * other.ratio > points[index].ratio for other in others):
        return False
    if not passes.has_logprobs or not math.isfinite(error):
        return True
    before = _error_through(passes, measured, index - 1)
    return before > _HELPS * error and _error_through(passes, measured, index) < _CURES * before


def _error_through(passes: Passes, measured: Measured, index: int) -> float:
    if measured.keys[index] == ANSWER or not passes.has_logprobs:
        return 0.0
    return passes.error_with(pins_through(measured, index))


def _stack(point: Point) -> tuple[str, str]:
    return point.module.rpartition(".")[0], point.kind
