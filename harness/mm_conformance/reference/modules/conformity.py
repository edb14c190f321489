"""Compares every layer of a target with the reference's, for the verdict on 4-bit activations.

Such rounding is as large as a fault by the end of the model, but not within one layer. So the
reference goes on from the target's own tensor at each layer's input and output, and where the two
sides name them alike, at each linear module's too. All that lies between two linear modules is then
held to the dtype's rounding. A linear module's output is held to the rounding of its input, and to
its size, which that rounding hardly changes.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import torch
from torch.nn import functional

from mm_conformance.protocol.deviations import Deviation, LayerCheck, Stage, first_and_worst
from mm_conformance.protocol.modules import WRONG
from mm_conformance.reference.formats.experts import is_experts
from mm_conformance.reference.modules.anchors import Anchors
from mm_conformance.reference.modules.batches import batch_deviations
from mm_conformance.reference.modules.errors import distance, rms
from mm_conformance.reference.modules.limits import Rows, deviations_of
from mm_conformance.reference.modules.linears import LinearPairs
from mm_conformance.reference.modules.passes import ANSWER, Pair, PinnedPasses
from mm_conformance.reference.modules.pinning import Key
from mm_conformance.reference.modules.traces import Reading
from mm_conformance.reference.weights import scheme_of

_LEAST_LOGPROB_ERROR = 0.05
# From this distance on, the target is taken to hold a tensor in another form.
_UNRELATED = 0.9
# A linear module's tensors are kept only as so many rows of so many sums, to bound the memory.
_MOST_ROWS, _SKETCH_WIDTH = 256, 256


# If all of a layer's scales are an eighth too small, it adds about a quarter less. Some layer's
# limit must be under this, to show that.
_SHARP = 0.2


def check_layers(passes: PinnedPasses, model: Any) -> LayerCheck:
    """Compare the layers of the language model, and of any encoder that has 4-bit activations."""
    traced = passes.traced
    assert traced.twin is not None
    coarse = {
        name
        for name in passes.layers
        if any(map(_is_coarse, model.get_submodule(name).parameters()))
    }
    stacks = {_stack(name) for name in passes.layers if name in coarse | passes.language_model}
    layers = [name for name in passes.layers if _stack(name) in stacks]
    pairing = _Pairing(passes, model, layers, {})
    ours = passes.run({}, choose=(pairing.choose, pairing.linears.names))
    sizes = {key: ours.trace.size(*key) for key in pairing.anchors.assumed}
    if sizes != pairing.anchors.assumed:  # Some layers run more than once, as for each picture.
        passes.discard(ours)
        pairing = _Pairing(passes, model, layers, sizes)
        ours = passes.run({}, choose=(pairing.choose, pairing.linears.names))
    pins, ran = ours.pinning.pins, [name for name in ours.trace.modules if name in layers]
    pair = Pair(ours, passes.run(pins, job=traced.twin, choose=(pairing.keep_twin, ())))
    experts = _experts_of(model)
    deviations, gap = _compared(passes, pair, pairing, experts)
    gap = gap or _gap(passes, ran, coarse, pairing, pins)
    gap = gap or _bluntness(deviations, coarse & {*ran}, {*map(passes.layer_of, experts)})
    if passes.has_logprobs and not gap:
        deviations.append(_of_logprobs(passes, pair))
    if folder := traced.batch_folder:
        # A fault in decoding would show in the batch's later steps too, and be counted twice.
        has_steps = not any(each.stage == "decode" and each.share > 1 for each in deviations)
        dtype = traced.twin.precision.dtype
        deviations += batch_deviations(folder, model, pins, dtype, with_steps=has_steps)
    passes.discard(pair.ours, pair.twin)
    return LayerCheck(first_and_worst(deviations), gap)


def _compared(
    passes: PinnedPasses, pair: Pair, pairing: "_Pairing", experts: list[str]
) -> tuple[list[Deviation], str]:
    """Return the deviations of all pinned tensors in order, and why they end early if they do.

    Of a layer's output, only what the layer has added is judged. If it has experts, what they have
    added is then judged too, since they are paired with nothing and the rest would drown them out.
    """
    pins, with_experts = pair.ours.pinning.pins, set(map(passes.layer_of, experts))
    without_experts = passes.run(pins, silenced=experts) if experts else None
    deviations, entered = list[Deviation](), dict[str, Any]()
    try:
        for key in pins:
            if sketched := pairing.rows_of(key):
                deviations += _deviations(passes, pair, key, *sketched)
                continue
            own = pair.ours.value(key)
            theirs = passes.target.read(pins[key]).reshape(own.shape)
            if theirs.isfinite().all() and distance(theirs, own) > _UNRELATED:
                return deviations, f"the engine has quite other numbers at `{key[0]}`"
            bases: list[Any] = [0]
            if key[1].startswith("in"):
                entered = {key[0]: theirs}
            else:
                if key[0] in entered and entered[key[0]].shape == own.shape:
                    bases = [entered[key[0]]]
                if without_experts and key[0] in with_experts:
                    bases.append(without_experts.value(key))
            # What enters a stack has come through all that lies before, such as the media.
            is_entrance = key[1].startswith("in") and key[0].endswith(".0")
            for base in bases:
                rows = Rows(theirs - base, own - base, pair.twin.value(key) - base)
                found = _deviations(passes, pair, key, rows, torch.arange(len(own)))
                deviations += (replace(each, stage=None) if is_entrance else each for each in found)
    finally:
        passes.discard(*filter(None, [without_experts]))
    return deviations, ""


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

    def rows_of(self, key: Key) -> tuple[Rows, Any] | None:
        """Return a linear module's sketches with their rows' places, or None for a layer."""
        if key not in self._sketches:
            return None
        return Rows(*self._sketches[key]), _places(self._counts[key])


def _experts_of(model: Any) -> list[str]:
    """Return the names of the modules that hold experts' weights with 4-bit inputs."""
    names = (
        name
        for name, weight in model.named_parameters()
        if _is_coarse(weight) and (is_experts(name, weight) or ".experts." in name)
    )
    return list(dict.fromkeys(name.rpartition(".")[0] for name in names))


def _bluntness(deviations: list[Deviation], coarse: set[str], with_experts: set[str | None]) -> str:
    """Return why the comparison of the `coarse` layers could not show a wrong scale, or nothing.

    Each stack must be sharp by itself, and so must its layers with experts. Of a layer's limits the
    last counts, which is that of its experts if it has any.
    """
    scales = (each for each in deviations if (each.tensor, each.kind) == ("output", "scale"))
    limits = {each.module: each.limit for each in scales if each.stage != "decode"}
    groups = defaultdict(list)
    for name in coarse:
        groups[_stack(name), name in with_experts].append(limits.get(name, math.inf))
    if all(min(own) < _SHARP and statistics.median_low(own) < math.inf for own in groups.values()):
        return ""
    return (
        "too few tokens, or too many near-ties of routers, leave no limit that shows a wrong scale"
    )


def _is_coarse(weight: Any) -> bool:
    scheme = scheme_of(weight)
    return bool(scheme and scheme.inputs and scheme.inputs.bits == 4)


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


def _deviations(
    passes: PinnedPasses, pair: Pair, key: Key, rows: Rows, places: Any
) -> Iterator[Deviation]:
    """Yield a tensor's deviations over the prefill, and then over the decode steps.

    `places` are the rows' places in the whole tensor, whose last row is among them.
    """
    assert passes.traced.twin is not None
    side: Literal["input", "output"] = "input" if key[1].startswith("in") else "output"
    groups: list[tuple[Stage | None, Any]] = [("encoder", places >= 0)]
    if key[0] in passes.language_model:
        count = int(places[-1]) + 1
        is_sure = passes.sure_rows(pair, key[0], count)[places]
        is_decoded = places > count - len(passes.traced.job.tokens)
        groups = [("language-model", is_sure & ~is_decoded), ("decode", is_sure & is_decoded)]
    return deviations_of(key[0], side, rows, groups, passes.traced.twin.precision.dtype)


def _of_logprobs(passes: PinnedPasses, pair: Pair) -> Deviation:
    """Return the error of the target's logprobs, given its own output of the last layer."""
    error, floor = (
        rms((each - pair.ours.logprobs).nan_to_num(1e6, 1e6, 1e6).std(1, correction=0))
        for each in (passes.theirs(ANSWER, {}), pair.twin.logprobs)
    )
    return Deviation(
        "lm_head", "logprobs", "error", error, max(WRONG * floor, _LEAST_LOGPROB_ERROR)
    )
