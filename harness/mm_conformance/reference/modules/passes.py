"""Passes of the reference and its twin on the target's own tensors, and what they measure."""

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
from mm_conformance.protocol.modules import Traced
from mm_conformance.protocol.reference import Job
from mm_conformance.reference.modules.errors import rms, row_floors, row_ratios
from mm_conformance.reference.modules.pinning import (
    Choose,
    Key,
    Outline,
    Pinning,
    Reached,
    skipping,
)
from mm_conformance.reference.modules.traces import Reading, Trace
from mm_conformance.reference.routing import Routers
from mm_conformance.worker.tracing import layer_around, layers_of, tracing

Hooks = Callable[[Any], contextlib.AbstractContextManager[None]]
Forward = Callable[[Job, Hooks], tuple[Any, Routers | None]]
"""A pass over all but the last of a job's tokens. It has no logits if a hook has ended it."""
Pins = Mapping[Key, Reading]

ANSWER: Key = ("", "answer")
_LOGPROB_FLOOR = 2e-4
# A router this few times its noise from a tie may have gone the other way in a black box.
_NEAR_TIE = 8


@dataclass(frozen=True)
class Passed:
    trace: Trace
    """What each module took and gave, before any pin replaced it."""
    logprobs: Any
    """At the target's top ids, centred."""
    pinning: Pinning
    leads: dict[int, Any] = field(default_factory=dict)
    """Of the routers that chose for themselves."""

    def value(self, key: Key) -> Any:
        return self.logprobs if key == ANSWER else self.trace.whole(*key)


@dataclass(frozen=True)
class Pair:
    ours: Passed
    twin: Passed


class Passes:
    """For one traced answer."""

    def __init__(self, model: Any, forward: Forward, traced: Traced, deadline: float) -> None:
        self._forward, self._deadline, self.traced = forward, deadline, traced
        self._folders = (Path(traced.folder, f"pass-{n}") for n in itertools.count())
        self.target, self.layers = Trace(Path(traced.folder)), dict.fromkeys(layers_of(model))
        own = {*model.get_decoder().modules(), model.get_output_embeddings()}
        self.language_model = {name for name, m in model.named_modules() if m in own}
        self.outlines: dict[str, list[Outline]] = {}
        """Of the layers that may be skipped."""

    @property
    def has_logprobs(self) -> bool:
        return self.traced.answer.top_k >= FEWEST_LOGPROBS

    def theirs(self, key: Key, pins: Pins) -> Any:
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
    ) -> Passed:
        """Skips each layer whose output is pinned, unless it is to be looked `inside`."""
        pinned = {module for module, slot in pins if slot.startswith("out")} - {*inside}
        skipped = {name: calls for name, calls in self.outlines.items() if name in pinned}
        try:
            return self._run(job or self.traced.job, pins, until, inside, skipped, choose)
        except (LookupError, TypeError, AttributeError):
            if not skipped:
                raise
        self.outlines = {}  # Its layers hand on more than their outputs, such as shared keys.
        return self._run(job or self.traced.job, pins, until, inside, {}, choose)

    def with_twin(
        self, ours: Passed, until: Key | None = None, inside: Collection[str] = ()
    ) -> Pair:
        job = self.traced.twin
        return Pair(ours, self.run(ours.pinning.pins, until, inside, job=job) if job else ours)

    def pair(self, pins: Pins, until: Key | None, inside: Collection[str]) -> Pair:
        return self.with_twin(self.run(pins, until, inside), until, inside)

    def error_with(self, pins: Pins) -> float:
        """That of the answer's logprobs, when the reference goes on from these tensors."""
        self.discard(passed := self.run(pins))
        return rms((self.theirs(ANSWER, pins) - passed.logprobs).std(1, correction=0))

    def discard(self, *passes: Passed) -> None:
        for folder in {each.trace.folder for each in passes}:
            shutil.rmtree(folder)

    def layer_of(self, module: str) -> str | None:
        return layer_around(module, self.layers)

    def ratio(self, pair: Pair, key: Key, reading: Reading) -> float:
        """The larger of `ratios`, for a tensor that the target gave."""
        return max(self.ratios(pair, key, self.target.read(reading)))

    def ratios(
        self,
        pair: Pair,
        key: Key,
        theirs: Any,
        *,
        instead: Passed | None = None,
        whole: bool = False,
    ) -> tuple[float, float]:
        """Over the prefill's rows, and over the decode steps'. The floor is always the pair's."""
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
        is_sure = self._sure_rows(pair, key[0], len(ratios))
        is_decoded = torch.arange(len(ratios)) >= len(ratios) - steps
        return rms(ratios[is_sure & ~is_decoded]), rms(ratios[is_sure & is_decoded])

    def _sure_rows(self, pair: Pair, module: str, rows: int) -> Any:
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
    ) -> Passed:
        pinning = Pinning(self.target, pins, self._mind_the_time, choose and choose[0], until)
        folder = next(self._folders)
        modules = {*(module for module, _ in pins), *self.layers, *(choose[1] if choose else ())}

        @contextlib.contextmanager
        def hooks(model: Any) -> Iterator[None]:
            # So that at every module the trace comes first, and then the pin.
            with (
                contextlib.suppress(Reached),
                skipping(model, skipped),
                pinning.on_outputs(model, modules & self.layers.keys(), is_first=True),
                tracing(model, folder, inside, is_first=True),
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
        return Passed(Trace(folder), logprobs, pinning, leads)

    def _mind_the_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise Refusal("the time ran out")


def _centred(table: Any) -> Any:
    return table - table.mean(1, keepdim=True)
