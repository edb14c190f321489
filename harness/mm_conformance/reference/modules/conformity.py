"""Compares every layer of a target with the reference's, for the verdict on 4-bit activations.

Such rounding is as large as a fault by the end of the model, but not within one layer. So the
reference goes on from the target's own tensor at each layer's input and output, and where the two
sides name them alike, at each linear module's too. All that lies between two linear modules is then
held to the dtype's rounding. A linear module's output is held to the rounding of its input, and to
its size, which that rounding hardly changes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.nn import functional

from mm_conformance.protocol.deviations import Deviation, LayerCheck, first_and_worst
from mm_conformance.protocol.modules import WRONG
from mm_conformance.reference.modules.anchors import Anchors
from mm_conformance.reference.modules.errors import distance, rms, row_floors
from mm_conformance.reference.modules.linears import LinearPairs
from mm_conformance.reference.modules.passes import ANSWER, Pair, PinnedPasses
from mm_conformance.reference.modules.pinning import Key
from mm_conformance.reference.modules.traces import Reading
from mm_conformance.reference.weights import Weight

# A row's error may be twice its floor. It may be four times its floor while that is under a tenth
# of the row, since engines differ more in a dtype's roundings. It may always be a fiftieth of the
# row, which is far less than 4-bit rounding adds.
_COARSE_TIMES, _FINE_UP_TO, _LEAST_ERROR = 2.0, 0.1, 0.02
_LEAST_SCALE_LIMIT, _STANDARD_ERRORS = 0.025, 6
_LEAST_LOGPROB_ERROR = 0.05
# From this distance on, the target is taken to hold a tensor in another form.
_UNRELATED = 0.9
# A linear module's tensors are kept only as so many rows of so many sums, to bound the memory.
_MOST_ROWS, _SKETCH_WIDTH = 256, 256


@dataclass(frozen=True)
class _Rows:
    """Some rows of one tensor as the target, the reference and its twin have it."""

    theirs: Any
    ours: Any
    twin: Any
    places: Any
    """The rows' places in the whole tensor."""
    count: int
    """The number of rows in the whole tensor."""


def check_layers(passes: PinnedPasses, model: Any) -> LayerCheck:
    """Compare the layers of the language model, and of any encoder that has 4-bit activations."""
    if not passes.traced.twin:
        return LayerCheck(gap="there is no twin")
    coarse = {name for name in passes.layers if _has_coarse_inputs(model.get_submodule(name))}
    stacks = {_stack(name) for name in passes.layers if name in coarse | passes.language_model}
    layers = [name for name in passes.layers if _stack(name) in stacks]
    pairing = _Pairing(passes, model, layers, {})
    ours = passes.run({}, choose=(pairing.choose, pairing.linears.names))
    sizes = {key: ours.trace.size(*key) for key in pairing.anchors.assumed}
    if sizes != pairing.anchors.assumed:  # Some layers run more than once, as for each picture.
        passes.discard(ours)
        pairing = _Pairing(passes, model, layers, sizes)
        ours = passes.run({}, choose=(pairing.choose, pairing.linears.names))
    pins = ours.pinning.pins
    pair = Pair(ours, passes.run(pins, job=passes.traced.twin, choose=(pairing.keep_twin, ())))
    deviations, entered = list[Deviation](), dict[str, Any]()
    gap = _gap(
        passes, [name for name in ours.trace.modules if name in layers], coarse, pairing, pins
    )
    for key in pins:
        if not (rows := pairing.rows_of(key)):
            theirs, own = passes.target.read(pins[key]), ours.value(key)
            theirs = theirs.reshape(own.shape)
            if theirs.isfinite().all() and distance(theirs, own) > _UNRELATED:
                gap = f"the engine has quite other numbers than the reference at `{key[0]}`"
                break
            # A layer adds little to what enters it, and only that addition is judged.
            base = entered.pop(key[0], 0) if key[1].startswith("out") else 0
            base = base if getattr(base, "shape", None) == own.shape else 0
            entered = {key[0]: theirs} if key[1].startswith("in") else {}
            sides = (each - base for each in (theirs, own, pair.twin.value(key)))
            rows = _Rows(*sides, torch.arange(len(own)), len(own))  # type: ignore[call-arg]
        deviations += _deviations(passes, pair, key, rows)
    if passes.has_logprobs and not gap:
        deviations.append(_of_logprobs(passes, pair))
    passes.discard(pair.ours, pair.twin)
    return LayerCheck(first_and_worst(deviations), gap)


class _Pairing:
    """Chooses the target's counterpart of each tensor in the reference's pass.

    It also keeps sketches of the linear modules' tensors, which the passes do not write to disk.
    """

    def __init__(
        self, passes: PinnedPasses, model: Any, layers: list[str], sizes: dict[Key, int]
    ) -> None:
        self._target = passes.target
        self.anchors = Anchors(passes.target, layers, (), sizes)
        self.linears = LinearPairs(passes.target, model, layers, self.anchors.counterparts)
        self._sketches: dict[Key, list[Any]] = {}
        self._counts: dict[Key, int] = {}

    def choose(self, key: Key, own: Any) -> Reading | None:
        if key[0] not in self.linears.names:
            return self.anchors.choose(key, own)
        if reading := self.linears.choose(key, own):
            self._sketches[key] = [_sketch(self._target.read(reading)), _sketch(own)]
            self._counts[key] = own.numel() // own.shape[-1]
        return reading

    def keep_twin(self, key: Key, own: Any) -> None:
        if key in self._sketches:
            self._sketches[key].append(_sketch(own))

    def rows_of(self, key: Key) -> _Rows | None:
        """Return the sketches of a linear module's tensor, or None for a layer's tensor."""
        if key not in self._sketches:
            return None
        theirs, ours, twin = self._sketches[key]
        return _Rows(theirs, ours, twin, _places(self._counts[key]), self._counts[key])


def _has_coarse_inputs(layer: Any) -> bool:
    schemes = (each.recipe.scheme for each in layer.parameters() if isinstance(each, Weight))
    return any(scheme and scheme.inputs and scheme.inputs.bits == 4 for scheme in schemes)


def _stack(layer: str) -> str:
    return layer.rpartition(".")[0]


def _gap(
    passes: PinnedPasses, ran: list[str], coarse: set[str], pairing: _Pairing, pins: Any
) -> str:
    """Return why not all of the layers that `ran` were compared, or an empty string if all were.

    Engines drop an encoder's last layers if their output is unused, and run no encoder at all on
    media that is sent as embeddings.
    """
    sides = {(module, slot.partition(".")[0]) for module, slot in pins}
    paired = {name for name in ran if {(name, "in"), (name, "out")} <= sides}
    taken = {_stack(name) for name in pairing.anchors.counterparts.values()}
    has_more = any(
        name in passes.target.layers and _stack(name) not in taken for name in passes.target.modules
    )
    if not coarse or not paired:
        return "no layer with 4-bit activations has a counterpart in the engine"
    for name in (name for name in ran if name not in paired):
        is_unpaired_stack = has_more and _stack(name) not in map(_stack, paired)
        if name in passes.language_model or is_unpaired_stack:
            return f"`{name}` has no counterpart of its size in the engine"
    return ""


def _places(count: int) -> Any:
    """Return the places of the rows that a sketch keeps: the last, and a spread of the rest."""
    spread = torch.linspace(0, count - 1, _MOST_ROWS * 3 // 4).round().long()
    return torch.cat([spread, torch.arange(max(0, count - _MOST_ROWS // 4), count)]).unique()


def _sketch(tensor: Any) -> Any:
    """Return some rows of the tensor, with their columns summed under fixed random signs.

    That keeps the rows' lengths and the angles between them, to within a few percent.
    """
    rows = tensor.detach().reshape(-1, tensor.shape[-1])
    rows = rows[_places(len(rows))].float().cpu()
    signs = torch.randint(2, rows.shape[1:], generator=torch.Generator().manual_seed(0)) * 2 - 1
    padded = functional.pad(rows * signs, (0, -rows.shape[1] % _SKETCH_WIDTH))
    return padded.view(len(rows), -1, _SKETCH_WIDTH).sum(1)


def _deviations(passes: PinnedPasses, pair: Pair, key: Key, rows: _Rows) -> Iterator[Deviation]:
    """Yield the tensor's scale and its error, over the prefill and then over the decode steps."""
    assert passes.traced.twin is not None
    side: Literal["input", "output"] = "input" if key[1].startswith("in") else "output"
    sizes = rows.ours.norm(dim=1)
    is_judged = (sizes > 0) & sizes.isfinite()
    in_language_model = key[0] in passes.language_model
    if in_language_model:
        is_judged &= passes.sure_rows(pair, key[0], rows.count)[rows.places]
    if not is_judged.any():
        return
    theirs, ours, twin, sizes = (
        each[is_judged] for each in (rows.theirs, rows.ours, rows.twin, sizes)
    )
    floors = row_floors(ours, twin, passes.traced.twin.precision.dtype) / sizes
    floors = floors.maximum(floors.median())
    allowed = (_COARSE_TIMES * floors).maximum((WRONG * floors).clamp(_LEAST_ERROR, _FINE_UP_TO))
    errors = ((theirs - ours).norm(dim=1) / sizes).nan_to_num(1e6, 1e6).clamp(max=1e6)
    scales, twins = (
        (((each - ours) * ours).sum(1) / sizes**2).nan_to_num(0).clamp(-1, 1)
        for each in (theirs, twin)
    )
    bias, spread = float(twins.mean()), float(twins.std(correction=0))
    steps = len(passes.traced.job.tokens) - 1 if in_language_model else 0
    is_decoded = rows.places[is_judged] >= rows.count - steps
    stages: dict[Any, Any] = {
        "language-model" if in_language_model else "encoder": ~is_decoded,
        "decode": is_decoded,
    }
    for stage, is_in in stages.items():
        if count := int(is_in.sum()):
            scale = float(scales[is_in].mean())
            # The twin's way to round may have a bias, and another correct way less or more of it.
            limit = _LEAST_SCALE_LIMIT + abs(bias) * (1.5 if bias * scale > 0 else 0.5)
            limit += spread * (0.5 + _STANDARD_ERRORS / math.sqrt(count))
            yield Deviation(key[0], side, "scale", scale, limit, stage)
            if error := rms(errors[is_in]):
                # One row alone may be twice as far off as many are on the whole.
                limit = error / rms((errors / allowed)[is_in]) * (1 + 1 / count)
                yield Deviation(key[0], side, "error", error, limit, stage)


def _of_logprobs(passes: PinnedPasses, pair: Pair) -> Deviation:
    """Return the error of the target's logprobs, given its own output of the last layer."""
    error, floor = (
        rms((each - pair.ours.logprobs).nan_to_num(1e6, 1e6, 1e6).std(1, correction=0))
        for each in (passes.theirs(ANSWER, {}), pair.twin.logprobs)
    )
    return Deviation(
        "lm_head", "logprobs", "error", error, max(WRONG * floor, _LEAST_LOGPROB_ERROR)
    )
