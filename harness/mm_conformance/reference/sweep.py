"""Takes many passes through a streamed model together, so that they share each reading.

Such a joint run is a *sweep*. Each pass is a greenlet. A pass stops before each product with a
streamed weight, and the passes that have come least far go first. So the passes stay abreast,
whatever the architecture. The first pass to go on reads the weight a block at a time, and
multiplies each block for all passes that wait for that weight, while the block is in the CPU's
cache. Threads are not used, because each would start its own OpenMP team, which
would have to be woken for every operation.
"""

import contextlib
import functools
import math
import re
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from mm_conformance.protocol import progress
from mm_conformance.reference.weights import Weight

_BLOCK_NUMBERS = 1 << 21
"""About how many numbers of a weight are multiplied at once. So many fit in a CPU's last cache."""
_BLOCKS_A_READING = 8
"""How many blocks are read at once if a reading may do the work for all rows, as for an expert."""
_REPORT_SECONDS = 1.0
_current: ContextVar["_Runner | None"] = ContextVar("runner", default=None)

BlockUse = Callable[[Any, slice], None]
"""A function that is given each block of a weight's rows, and the place of those rows."""


@dataclass(eq=False)
class _Runner:
    """One forward pass in a sweep, and how far it has come."""

    sweep: "WeightSweep"
    outcome: Future[Any] = field(default_factory=Future)
    can_go_on: Callable[[], bool] = lambda: True
    is_past_prefix: bool = False
    in_language_model: bool = False
    products: int = 0
    """The number of weights that the pass has asked for since it last began its encoder
    or its language model. The experts' weights are not counted."""
    expert: int = -1
    wanted: str = ""
    """The name of the weight that the pass is waiting for."""
    waits_with: tuple[Hashable, BlockUse] | None = None
    """That weight's key and what the pass will do with its blocks, until that has been done."""
    error: Exception | None = None
    """What went wrong while another pass did that."""

    @property
    def place(self) -> tuple[bool, bool, int, int, str]:
        """A sort key for how far the pass has come. The pass with the lowest key runs next."""
        return self.is_past_prefix, self.in_language_model, self.products, self.expert, self.wanted


class WeightSweep:
    """Runs several forward passes in step, so that they share each reading of a weight."""

    def __init__(self, layers: int) -> None:
        import greenlet  # A reference that never streams does without it.

        self._layers, self._home, self._greenlet = layers, greenlet.getcurrent(), greenlet.greenlet
        self._runners: dict[_Runner, Any] = {}
        self._reported = time.monotonic()
        self._first_layer: tuple[int, float, bool] | None = None
        self.reads = 0

    def run(self, passes: Sequence[Callable[[], Any]]) -> list[Future[Any]]:
        """Run all the passes to their end, and return a future with each pass's outcome.

        An exception in a pass is stored in its future, and does not stop the other passes.
        """
        runners = self._runners
        for work in passes:
            runner = _Runner(self)
            runners[runner] = self._greenlet(functools.partial(_host, runner, work))
        while waiting := [r for r in runners if not r.outcome.done() and r.can_go_on()]:
            # No weight is read while a pass could still come to wait for it.
            runner = min(waiting, key=lambda each: (bool(each.waits_with), each.place))
            with torch.no_grad():
                _within_torch(runners[runner].switch)
            self._report(runner)
        self._runners = {}
        return [runner.outcome for runner in runners]

    def pause(self) -> None:
        """Suspend the calling pass until the sweep gives it another turn."""
        # torch keeps its modes for each thread, but the active modes belong only to this pass.
        with contextlib.ExitStack() as modes:
            for _ in torch.overrides._get_current_function_mode_stack():
                modes.enter_context(torch.overrides._pop_mode_temporarily())
            self._home.switch()

    def share(self, weight: Weight, leader: _Runner) -> None:
        """Read the weight for `leader`, and for every other pass that is waiting for it."""
        waiting = ((each, each.waits_with) for each in self._runners)
        uses = {each: wish[1] for each, wish in waiting if wish and wish[0] == weight.recipe.key}
        try:
            for block, rows in _blocks_of(weight):
                self.reads += 1
                for runner, use in uses.items():
                    try:
                        use(block, rows)
                    except Exception as error:
                        runner.error = error
                self._report(leader)
        except Exception as error:  # No pass may go on with only some of the blocks.
            for runner in uses:
                runner.error = error
        for runner in uses:
            runner.waits_with = None

    def _report(self, runner: _Runner) -> None:
        now, number = time.monotonic(), re.search(r"\.(\d+)\.", runner.wanted)
        layer = int(number[1]) if number else None
        is_start = not self._first_layer or self._first_layer[2] < runner.is_past_prefix
        if runner.in_language_model and layer is not None and is_start:
            self._first_layer = layer, now, runner.is_past_prefix
        if now - self._reported < _REPORT_SECONDS:
            return
        self._reported, text = now, f"{len(self._runners)} passes"
        if layer is not None and not runner.in_language_model:
            text += f" in layer {layer + 1} of the encoder"
        elif layer is not None and self._first_layer:
            text += f" in layer {layer + 1} of {self._layers}"
            if (done := layer - self._first_layer[0]) > 0:
                left = int((now - self._first_layer[1]) / done * (self._layers - layer))
                text += f", {left // 60}:{left % 60:02} left in this sweep"
        progress.report(text)


def _within_torch(switch: Callable[[], Any]) -> None:
    """Call `switch` from inside one of torch's C++ functions.

    Each such function points the thread's warning handler at its own stack frame, and a pass pauses
    inside such a function. The frame made here stays in place for the whole turn, so the pointer
    never dangles.
    """

    def turn(number: float) -> float:
        switch()
        return number

    torch.zeros(1).apply_(turn)


def _host(runner: _Runner, work: Callable[[], Any]) -> None:
    _current.set(runner)
    try:
        runner.outcome.set_result(work())
    except Exception as error:
        runner.outcome.set_exception(error)


def for_each_block(weight: Any, use: BlockUse, *, in_language_model: bool) -> None:
    """Call `use` on each block of rows of a linear layer's weight.

    If the weight is streamed in a sweep, first wait for the other passes to catch up, so that they
    share the reading. `in_language_model` tells the sweep whether this pass is beyond the encoder.
    """
    if not isinstance(weight, Weight) or (runner := _current.get()) is None:
        # Weights in memory are split like streamed weights, so that both give the same sums.
        for block, rows in _blocks_of(weight):
            use(block, rows)
        return
    if in_language_model != runner.in_language_model:
        runner.in_language_model, runner.products = in_language_model, 0
    # Each pass has its own experts, so those are taken in the order of their numbers.
    runner.expert, runner.wanted = weight.recipe.expert, weight.recipe.name
    if runner.expert < 0:
        runner.products += 1
    runner.waits_with = weight.recipe.key, use
    try:
        runner.sweep.pause()
        if runner.waits_with:
            runner.sweep.share(weight, runner)
    finally:
        runner.waits_with, error, runner.error = None, runner.error, None
    if error:
        raise error


def _blocks_of(weight: Any) -> Iterator[tuple[Any, slice]]:
    """Yield a weight's rows in even blocks, each a multiple of the 64 rows that kernels like."""
    count, width = weight.shape
    step = span = math.ceil(count / max(1, count * width // _BLOCK_NUMBERS) / 64) * 64
    if isinstance(weight, Weight) and not weight.recipe.reads_by_row:
        span *= _BLOCKS_A_READING
    for first in range(0, count, span):
        rows = slice(first, min(first + span, count))
        part = weight.read(rows) if isinstance(weight, Weight) else weight[rows]
        for start in range(0, len(part), step):
            block = part[start : start + step].contiguous()
            yield block, slice(first + start, first + start + len(block))


def mark_prefix_done() -> None:
    """Tell the sweep that the calling pass has the KV cache of its prompt's prefix, and is about to
    start from the first layer again with the remaining tokens.

    Another pass may have computed that cache. Outside a sweep, do nothing.
    """
    if runner := _current.get():
        runner.is_past_prefix, runner.products = True, 0


def wait_until(condition: Callable[[], bool]) -> None:
    """Let the other passes of the sweep run until `condition` is true.

    Outside a sweep, do nothing.
    """
    if (runner := _current.get()) and not condition():
        runner.can_go_on = condition
        runner.sweep.pause()
        runner.can_go_on = lambda: True
