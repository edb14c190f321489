"""Writes what the modules of a torch model take and give, while it runs, to a folder."""

import contextlib
import functools
import inspect
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from mm_conformance.protocol.engine import Refusal

INDEX = "index.json"


def model_of(engine: Any) -> Any:
    """Its `model`, or else the largest torch module that it holds."""
    held = [getattr(engine, "model", None), *getattr(engine, "__dict__", {}).values()]
    if not (models := [each for each in held if isinstance(each, torch.nn.Module)]):
        raise Refusal("the engine hands over no torch.nn.Module")
    return held[0] if held[0] is models[0] else max(models, key=lambda m: len([*m.modules()]))


def layers_of(model: Any) -> list[str]:
    """The names of the blocks in its outermost lists of modules."""
    layers: list[str] = []
    for name, module in model.named_modules():
        members = dict(module.named_children())
        is_uniform = len(members) > 1 and len(set(map(type, members.values()))) == 1
        is_stack = isinstance(module, torch.nn.ModuleList) or (
            is_uniform and isinstance(module, torch.nn.Sequential)
        )
        if is_stack and not layer_around(name, layers):
            layers += (f"{name}.{key}" for key, m in members.items() if len([*m.children()]) > 1)
    return layers


def layer_around(name: str, layers: Collection[str]) -> str | None:
    """The layer that is or holds this module."""
    parts = name.split(".")
    return next((n for i in range(len(parts)) if (n := ".".join(parts[: i + 1])) in layers), None)


def input_slots(module: Any, args: Any, kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    """A name for each leaf of the arguments, in their order."""
    parameters = inspect.signature(type(module).forward).parameters.values()
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD][1:]
    names += map(str, range(len(names), len(args)))
    return [
        (f"in.{name}" + f".{number}" * bool(number), leaf)
        for name, value in (*zip(names, args, strict=False), *kwargs.items())
        for number, leaf in enumerate(tree_leaves(value))
    ]


def output_slots(output: Any) -> list[tuple[str, Any]]:
    return [(f"out.{number}", leaf) for number, leaf in enumerate(tree_leaves(output))]


def is_activation(value: Any) -> bool:
    """Parameters and packed tensors are of other classes."""
    return type(value) is torch.Tensor and value.dim() > 0 and value.numel() > 0


@contextlib.contextmanager
def tracing(
    model: Any, folder: Path, inside: Collection[str] = (), *, is_first: bool = False
) -> Iterator[None]:
    """Of its layers, the modules outside them, and those `inside` the named ones.

    With `is_first`, a layer's output is taken before the model's own hooks see it.
    """
    folder.mkdir(parents=True, exist_ok=True)
    layers = dict.fromkeys(layers_of(model))
    holders = {layer.rsplit(".", n)[0] for layer in layers for n in range(1, layer.count(".") + 1)}
    tap = _Tap(folder)
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            layer = layer_around(name, layers)
            if name and name not in holders and layer in (None, name, *inside):
                before, after = (functools.partial(hook, name) for hook in (tap.before, tap.after))
                first = is_first and layer == name
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after, prepend=first))
        try:
            yield
        finally:
            tap.finish(list(layers))


class _Tap:
    """Each slot has a file, to which every call is appended."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._files = folder, 0
        self._modules: dict[str, dict[str, Any]] = {}
        self._ended: dict[str, None] = {}
        self._error: OSError | None = None

    def before(self, name: str, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._write(name, input_slots(module, args, kwargs))

    def after(self, name: str, _: Any, __: Any, output: Any) -> None:
        self._write(name, output_slots(output))
        self._ended[name] = None

    def finish(self, layers: list[str]) -> None:
        """Lists the modules in the order in which they first ended."""
        modules = {name: self._modules.get(name, {}) for name in (*self._ended, *self._modules)}
        try:
            if self._error:
                raise self._error
            (self._folder / INDEX).write_text(json.dumps([layers, modules]), "utf-8")
        except OSError as error:
            raise Refusal(f"its tensors cannot be written: {error.strerror}") from error

    def _write(self, name: str, slots: list[tuple[str, Any]]) -> None:
        for slot, tensor in slots:
            if self._error or not is_activation(tensor):
                continue
            streams = self._modules.setdefault(name, {})
            if slot not in streams:
                self._files += 1
                streams[slot] = {"file": str(self._files), "calls": []}
            data = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
            streams[slot]["calls"].append([str(data.dtype).removeprefix("torch."), [*data.shape]])
            try:
                with (self._folder / streams[slot]["file"]).open("ab") as file:
                    file.write(data.reshape(-1).view(torch.uint8).numpy().data)
            except OSError as error:  # An engine would take it for its own, and die of it.
                self._error = error
