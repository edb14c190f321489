"""Runs the reference and its twin on the target's own tensors, and measures the differences.

To *pin* a tensor is to put the target's value in place of the reference's, in mid-pass.
"""

import contextlib
import itertools
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from mm_conformance.protocol.engine import FEWEST_LOGPROBS, Refusal
from mm_conformance.protocol.modules import Traced, TraceScope
from mm_conformance.protocol.reference import Job
from mm_conformance.reference.modules.errors import rms, row_floors, row_ratios
from mm_conformance.reference.modules.pinning import (
    Choose,
    Key,
    Outline,
    Pinning,
    StopPass,
    silencing,
    skipping,
)
from mm_conformance.reference.modules.traces import Reading, TraceReader
from mm_conformance.reference.routing import RouterControl
from mm_conformance.worker.tracing import layer_around, layers_of, tracing

Hooks = Callable[[Any], contextlib.AbstractContextManager[None]]
Forward = Callable[[Job, Hooks], tuple[Any, RouterControl | None]]
"""A function that runs a pass with hooks over all but the last of a job's tokens.

It returns the logits, or None if a hook ended the pass, and the routers, or None for a model
without experts.
"""
Pins = Mapping[Key, Reading]
"""For each tensor of the reference that is to be replaced, the target's tensor that replaces it."""

ANSWER: Key = ("", "answer")
"""The key that stands for the answer's logprobs, rather than for a module's tensor."""
_LOGPROB_FLOOR = 2e-4
# If a router is within this many times its noise of a tie, a target that does not report its
# routing may have taken another expert.
_NEAR_TIE = 8


@dataclass(frozen=True)
class PassResult:
    """What the reference or its twin computed in a pass on some of the target's tensors."""

    trace: TraceReader
    """Each traced module's inputs and outputs, as they were before a pin replaced them."""
    logprobs: Any
    """The pass's logprobs at the target's top ids, less each step's mean.

    None if the pass ended early, or if the target gave too few logprobs.
    """
    pinning: Pinning
    leads: dict[int, Any] = field(default_factory=dict)
    """By layer, how near each token's choice of experts was to a tie, where 0 is a tie.

    It is empty if the model has no experts, or if the pass replayed the target's routing.
    """

    def value(self, key: Key) -> Any:
        return self.logprobs if key == ANSWER else self.trace.whole(*key)


@dataclass(frozen=True)
class Pair:
    """The results of one pass by the reference (`ours`), and of the same pass by its twin.

    The difference between the two gives the noise floor.
    """

    ours: PassResult
    twin: PassResult


class PinnedPasses:
    """Runs passes for one traced answer, in which the target's tensors replace the reference's."""

    def __init__(self, model: Any, forward: Forward, traced: Traced, deadline: float) -> None:
        self._forward, self._deadline, self.traced = forward, deadline, traced
        self._folders = (Path(traced.folder, f"pass-{n}") for n in itertools.count())
        self.target, self.layers = TraceReader(Path(traced.folder)), dict.fromkeys(layers_of(model))
        own = {*model.get_decoder().modules(), model.get_output_embeddings()}
        self.language_model = {name for name, m in model.named_modules() if m in own}
        self.outlines: dict[str, list[Outline]] = {}
        """The form of each call's output, for the layers that a pass may skip."""

    @property
    def has_logprobs(self) -> bool:
        return self.traced.answer.top_k >= FEWEST_LOGPROBS

    def theirs(self, key: Key, pins: Pins) -> Any:
        """Return the target's tensor that `pins` pairs with the reference's tensor at `key`.

        For the key `ANSWER`, return the target's top logprobs, less each step's mean.
        """
        if key == ANSWER:
            return _centred(torch.tensor(self.traced.answer.top_logprobs).float())
        return self.target.read(pins[key])

    def run(
        self,
        pins: Pins,
        until: Key | None = None,
        inside: Collection[str] = (),
        *,
        job: Job | None = None,
        choose: tuple[Choose, Collection[str]] | None = None,
        silenced: Collection[str] = (),
    ) -> PassResult:
        """Run one pass in which the target's tensors in `pins` replace the reference's.

        The pass ends at the pinned tensor `until`, or runs to its end if that is None. `job` is the
        reference's job unless another is given, such as the twin's. The inner modules of the layers
        in `inside` are traced too, and any other layer whose output is pinned is skipped if it is
        in `outlines`. `choose` is a function that may add pins, and the further modules whose
        tensors it is shown. The modules in `silenced` give zeros.

        The pass's trace stays on disk until `discard` deletes it. Raise `Refusal` if the deadline
        passes.
        """
        pinned = {module for module, slot in pins if slot.startswith("out")} - {*inside}
        skipped = {name: calls for name, calls in self.outlines.items() if name in pinned}
        try:
            return self._run(job or self.traced.job, pins, until, inside, skipped, choose, silenced)
        except (LookupError, TypeError, AttributeError):
            if not skipped:
                raise
        self.outlines = {}  # These layers hand on more than their outputs, such as shared keys.
        return self._run(job or self.traced.job, pins, until, inside, {}, choose, silenced)

    def with_twin(
        self, ours: PassResult, until: Key | None = None, inside: Collection[str] = ()
    ) -> Pair:
        """Repeat the reference's pass `ours` with the twin, and return both passes.

        The twin gets the same pins. Its pass ends at the pinned tensor `until`, and also traces the
        inner modules of the layers in `inside`. Without a twin, `ours` stands for both passes.
        """
        job = self.traced.twin
        return Pair(ours, self.run(ours.pinning.pins, until, inside, job=job) if job else ours)

    def pair(self, pins: Pins, until: Key | None, inside: Collection[str]) -> Pair:
        """Run the reference and then its twin, with the target's tensors in `pins` replacing their
        own, and return both passes.

        Each pass ends at the pinned tensor `until`, if that is not None, and also traces the inner
        modules of the layers in `inside`.
        """
        return self.with_twin(self.run(pins, until, inside), until, inside)

    def error_with(self, pins: Pins) -> float:
        """Return how far the target's top logprobs are from the reference's, in a new pass in which
        the target's tensors in `pins` replace the reference's.

        The error is the root mean square of the differences, less each step's mean difference. It
        is in nats, and not in noise floors.
        """
        self.discard(passed := self.run(pins))
        return rms((self.theirs(ANSWER, pins) - passed.logprobs).std(1, correction=0))

    def discard(self, *passes: PassResult) -> None:
        """Delete the traces that these passes have written to disk."""
        for folder in {each.trace.folder for each in passes}:
            shutil.rmtree(folder)

    def layer_of(self, module: str) -> str | None:
        return layer_around(module, self.layers)

    def ratio(self, pair: Pair, key: Key, reading: Reading) -> float:
        """Return the error of a tensor of the target, in multiples of its noise floor.

        `reading` describes that tensor, and `key` names its counterpart in `pair`, the finished
        passes of the reference and its twin. The result is the larger of the errors over the
        prefill and over the decode steps.
        """
        return max(self.ratios(pair, key, self.target.read(reading)))

    def ratios(
        self,
        pair: Pair,
        key: Key,
        theirs: Any,
        *,
        instead: PassResult | None = None,
        whole: bool = False,
    ) -> tuple[float, float]:
        """Return the error of the target's tensor over the prefill, and over the decode steps.

        Both errors are root mean squares over the rows, in multiples of the noise floor. The floor
        comes from `pair`, the finished passes of the reference and its twin. The target's tensor
        `theirs` is compared with the tensor at `key` in the reference's pass, or in the pass
        `instead` if that is given. With `whole`, the tensor counts as a single row. The second
        error is 0 if there are no decode rows to tell apart. Otherwise, tokens whose choice of
        experts was nearly a tie are left out of both errors.
        """
        ours, twin, other = (p.value(key) for p in (pair.ours, pair.twin, instead or pair.ours))
        if whole:
            ours, twin, other = (each.reshape(1, -1) for each in (ours, twin, other))
        floors = row_floors(ours, twin, (self.traced.twin or self.traced.job).precision.dtype)
        if key == ANSWER:
            floors = floors.clamp(min=_LOGPROB_FLOOR * ours.shape[1] ** 0.5)
        ratios = row_ratios(theirs, other, floors)
        steps = len(self.traced.job.tokens) - 1
        if key[0] not in self.language_model or len(ratios) <= steps + 1:
            return rms(ratios), 0.0
        is_sure = self.sure_rows(pair, key[0], len(ratios))
        is_decoded = torch.arange(len(ratios)) >= len(ratios) - steps
        return rms(ratios[is_sure & ~is_decoded]), rms(ratios[is_sure & is_decoded])

    def sure_rows(self, pair: Pair, module: str, rows: int) -> Any:
        """Return a mask of the `rows` tokens, which is False where the choice of experts in the
        module's layer was nearly a tie.

        Nearness is judged by how much the routers differ between the reference's and the twin's
        pass in `pair`. The mask is all True if those passes have no record of that layer's router.
        """
        number = (self.layer_of(module) or "").rpartition(".")[2]
        ours, twin = (
            p.leads.get(int(number)) if number.isdecimal() else None for p in (pair.ours, pair.twin)
        )
        if ours is None or twin is None or len(ours) != rows:
            return torch.ones(rows, dtype=torch.bool)
        noise = (twin - ours).nan_to_num(0, 0, 0)
        return ours.abs() > _NEAR_TIE * max(rms(noise), 1e-5)

    def _run(
        self,
        job: Job,
        pins: Pins,
        until: Key | None,
        inside: Collection[str],
        skipped: Mapping[str, list[Outline]],
        choose: tuple[Choose, Collection[str]] | None,
        silenced: Collection[str],
    ) -> PassResult:
        pinning = Pinning(self.target, pins, self._check_deadline, choose and choose[0], until)
        folder = next(self._folders)
        modules = {*(module for module, _ in pins), *self.layers, *(choose[1] if choose else ())}

        @contextlib.contextmanager
        def hooks(model: Any) -> Iterator[None]:
            # So that at every module the trace comes first, and then the pin.
            with (
                contextlib.suppress(StopPass),
                skipping(model, skipped),
                silencing(model, silenced),
                pinning.on_outputs(model, modules & self.layers.keys(), is_first=True),
                tracing(model, folder, TraceScope(tuple(inside)), is_first=True),
                pinning.on_outputs(model, modules - self.layers.keys(), is_first=False),
                pinning.on_inputs(model, modules),
            ):
                yield

        logits, routers = self._forward(job, hooks)
        logprobs = None
        if logits is not None and self.has_logprobs:
            ids = torch.tensor(self.traced.answer.top_ids).clamp(0, logits.shape[1] - 1)
            logprobs = _centred(logits.float().cpu().gather(1, ids))
        leads = routers.leads_by_layer if routers and not routers.is_replayed else {}
        return PassResult(TraceReader(folder), logprobs, pinning, leads)

    def _check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            raise Refusal("the time ran out")


def _centred(table: Any) -> Any:
    return table - table.mean(1, keepdim=True)
