"""Takes many passes through a streamed model together, so that each weight is read once.

Each pass has a thread, and only one runs at a time. It stops before each product, and the passes
that have come least far go first. So they stay abreast, whatever the architecture.
"""

import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch

from mm_conformance.protocol import progress
from mm_conformance.reference.weights import Weight

# Enough for the reference's and a few twins' forms of the largest block.
_KEPT_BYTES, _KEPT_BLOCKS = 256 << 20, 8
_REPORT_SECONDS = 1.0
_current = threading.local()


@dataclass
class _Runner:
    sweep: "Sweep"
    outcome: Future[Any] = field(default_factory=Future)
    turn: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    can_go_on: Callable[[], bool] = lambda: True
    is_past_prefix: bool = False
    in_language_model: bool = False
    products: int = 0
    """Since its tower or its language model began, and without the experts' own."""
    expert: int = -1
    wanted: str = ""

    @property
    def place(self) -> tuple[bool, bool, int, int, str]:
        return self.is_past_prefix, self.in_language_model, self.products, self.expert, self.wanted


class Sweep:
    def __init__(self, layers: int) -> None:
        self._layers, self._stopped = layers, threading.Semaphore(0)
        self._blocks: OrderedDict[Hashable, Any] = OrderedDict()
        self._reported = time.monotonic()
        self._first_layer: tuple[int, float, bool] | None = None
        self.reads = 0

    def run(self, passes: Sequence[Callable[[], Any]]) -> list[Future[Any]]:
        runners = [_Runner(self) for _ in passes]
        for runner, work in zip(runners, passes, strict=True):
            threading.Thread(target=self._host, args=(runner, work), daemon=True).start()
        while waiting := [r for r in runners if not r.outcome.done() and r.can_go_on()]:
            runner = min(waiting, key=lambda each: each.place)
            runner.turn.release()
            self._stopped.acquire()
            self._report(runner, len(runners))
        self._blocks.clear()
        return [runner.outcome for runner in runners]

    def pause(self, runner: _Runner) -> None:
        self._stopped.release()
        runner.turn.acquire()

    def block(self, weight: Weight, rows: slice) -> Any:
        key = weight.recipe.key, rows.start
        if key not in self._blocks:
            room = _KEPT_BYTES - (rows.stop - rows.start) * weight.shape[1] * weight.itemsize
            while len(self._blocks) >= _KEPT_BLOCKS or (
                self._blocks and sum(each.nbytes for each in self._blocks.values()) > room
            ):
                self._blocks.popitem(last=False)
            self._blocks[key] = weight.read(rows)
            self.reads += 1
        return self._blocks[key]

    def _host(self, runner: _Runner, work: Callable[[], Any]) -> None:
        runner.turn.acquire()
        _current.runner = runner
        try:
            with torch.no_grad():
                runner.outcome.set_result(work())
        except BaseException as error:
            runner.outcome.set_exception(error)
        finally:
            self._stopped.release()

    def _report(self, runner: _Runner, passes: int) -> None:
        now, number = time.monotonic(), re.search(r"\.(\d+)\.", runner.wanted)
        layer = int(number[1]) if number else None
        is_start = not self._first_layer or self._first_layer[2] < runner.is_past_prefix
        if runner.in_language_model and layer is not None and is_start:
            self._first_layer = layer, now, runner.is_past_prefix
        if now - self._reported < _REPORT_SECONDS:
            return
        self._reported, text = now, f"{passes} passes"
        if layer is not None and not runner.in_language_model:
            text += f" in layer {layer + 1} of the encoder"
        elif layer is not None and self._first_layer:
            text += f" in layer {layer + 1} of {self._layers}"
            if (done := layer - self._first_layer[0]) > 0:
                left = int((now - self._first_layer[1]) / done * (self._layers - layer))
                text += f", {left // 60}:{left % 60:02} left in this sweep"
        progress.report(text)


def block_of(weight: Any, rows: slice, *, in_language_model: bool) -> Any:
    """These rows of a linear layer's weight. In a sweep, once the other passes have caught up."""
    if not isinstance(weight, Weight):
        return weight[rows]
    runner: _Runner | None = getattr(_current, "runner", None)
    if runner is None:
        return weight.read(rows)
    if in_language_model != runner.in_language_model:
        runner.in_language_model, runner.products = in_language_model, 0
    # Each pass has its own experts, so those are taken in the order of their numbers.
    runner.expert, runner.wanted = weight.recipe.expert, weight.recipe.name
    runner.products += runner.expert < 0
    runner.sweep.pause(runner)
    return runner.sweep.block(weight, rows)


def begin_again() -> None:
    """This pass has its prefix, whoever computed it, and now starts at the first layer."""
    if runner := getattr(_current, "runner", None):
        runner.is_past_prefix, runner.products = True, 0


def wait_until(condition: Callable[[], bool]) -> None:
    """Lets the other passes of the sweep go on, until one of them has made this true."""
    runner: _Runner | None = getattr(_current, "runner", None)
    if runner and not condition():
        runner.can_go_on = condition
        runner.sweep.pause(runner)
        runner.can_go_on = lambda: True
