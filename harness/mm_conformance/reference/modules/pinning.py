"""Hooks that put the target's tensors in place of the reference's own, in mid-pass."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from mm_conformance.reference.modules.traces import Reading, TraceReader
from mm_conformance.worker.tracing import input_slots, is_activation, output_slots

Key = tuple[str, str]
"""Names a tensor of the reference: a module's name, and a slot such as `in.input` or `out.0`."""
Choose = Callable[[Key, Any], Reading | None]
"""A function from a tensor's key and value to the target's tensor that replaces it, or to None."""


class StopPass(Exception):
    """Ends a forward pass early, once the last tensor that is wanted has been computed."""


@dataclass(frozen=True)
class Outline:
    """The structure and shape of a layer's output in one call, so that the call can be skipped."""

    structure: Any
    shape: tuple[int, ...]


class Pinning:
    """The hooks that put the target's tensors in place of the reference's during one pass.

    A *pin* names a tensor of the reference, and the target's tensor that replaces it. `choose` is
    shown each floating-point tensor of the hooked modules when it first appears, and may add a pin
    for it. The pass ends with `StopPass` at the pinned tensor `until`. `on_hook` is called whenever
    a hook runs.
    """

    def __init__(
        self,
        target: TraceReader,
        pins: Mapping[Key, Reading],
        on_hook: Callable[[], None],
        choose: Choose | None = None,
        until: Key | None = None,
    ) -> None:
        self.pins, self.outlines = dict(pins), defaultdict[str, list[Outline]](list)
        self._target, self._on_hook, self._choose, self._until = target, on_hook, choose, until
        self._rest: dict[Key, Any] = {}

    @contextlib.contextmanager
    def on_outputs(self, model: Any, modules: Collection[str], *, is_first: bool) -> Iterator[None]:
        """Replace these modules' pinned outputs with the target's tensors, inside the `with` block.

        If an output holds just one tensor, its structure and shape are also noted in `outlines`.
        With `is_first`, the hooks run before the hook with which transformers collects hidden
        states.
        """
        with contextlib.ExitStack() as hooks:
            for name in modules:
                module, after = model.get_submodule(name), functools.partial(self._after, name)
                hooks.enter_context(module.register_forward_hook(after, prepend=is_first))
            yield

    @contextlib.contextmanager
    def on_inputs(self, model: Any, modules: Collection[str]) -> Iterator[None]:
        """Replace these modules' pinned inputs with the target's tensors, inside the `with`
        block."""
        with contextlib.ExitStack() as hooks:
            for name in modules:
                module, before = model.get_submodule(name), functools.partial(self._before, name)
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            yield

    def _before(self, name: str, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        slots = input_slots(module, args, kwargs)
        return tree_unflatten(self._pinned(name, slots), tree_flatten((args, kwargs))[1])

    def _after(self, name: str, _: Any, __: Any, output: Any) -> Any:
        leaves, structure = tree_flatten(output)
        if leaves and is_activation(leaves[0]) and all(leaf is None for leaf in leaves[1:]):
            self.outlines[name].append(Outline(structure, tuple(leaves[0].shape)))
        pinned = self._pinned(name, output_slots(output))
        is_same = all(one is other for one, other in zip(pinned, leaves, strict=True))
        return None if is_same else tree_unflatten(pinned, structure)

    def _pinned(self, name: str, slots: list[tuple[str, Any]]) -> list[Any]:
        self._on_hook()
        return [self._value((name, slot), leaf) for slot, leaf in slots]

    def _value(self, key: Key, own: Any) -> Any:
        """Return the next part of the target's tensor that is pinned at `key`, or else `own`.

        `own` is the reference's value in this call. A module that is called several times takes the
        parts in order. Raise `StopPass` in place of returning the last part of the tensor `until`.
        """
        if not is_activation(own) or not own.is_floating_point():
            return own
        if key not in self._rest:
            if self._choose and (reading := self._choose(key, own)):
                self.pins[key] = reading
            self._rest[key] = (
                self._target.read(self.pins[key]).flatten() if key in self.pins else ()
            )
        rest, count = self._rest[key], own.numel()
        if len(rest) < count:
            return own
        self._rest[key] = rest[count:] if len(rest) > count else ()
        if key == self._until and len(rest) == count:
            raise StopPass
        return rest[:count].view(own.shape).to(own, copy=True)


@contextlib.contextmanager
def silencing(model: Any, modules: Collection[str]) -> Iterator[None]:
    """Replace the outputs of these modules with zeros, inside the `with` block."""

    def zeros(_: Any, __: Any, output: Any) -> Any:
        return tree_map_only(torch.Tensor, torch.zeros_like, output)

    with contextlib.ExitStack() as hooks:
        for name in modules:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(zeros))
        yield


@contextlib.contextmanager
def skipping(model: Any, outlines: Mapping[str, list[Outline]]) -> Iterator[None]:
    """Make the layers in `outlines` return zeros without computing, inside the `with` block.

    The target's tensors replace those layers' outputs anyway.
    """

    def blank(calls: Iterator[Outline], *args: Any, **kwargs: Any) -> Any:
        like = next(
            v for v in (*args, *kwargs.values()) if is_activation(v) and v.is_floating_point()
        )
        outline = next(calls)
        rest = [None] * (outline.structure.num_leaves - 1)
        return tree_unflatten([like.new_zeros(outline.shape), *rest], outline.structure)

    for name, calls in outlines.items():
        model.get_submodule(name).forward = functools.partial(blank, iter(calls))
    try:
        yield
    finally:
        for name in outlines:
            del model.get_submodule(name).forward
