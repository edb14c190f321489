"""Records the input and output tensors of a running torch model's modules in a folder."""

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
from mm_conformance.protocol.modules import INDEX, NOTHING_TO_TRACE, TraceScope

_KEPT_ROWS = 32


def model_of(engine: Any) -> Any:
    """Return the engine's `model` if it is a torch module, or else its largest attribute that is.

    The largest is the one with the most submodules. Raise `Refusal` if no attribute of the engine
    is a torch module.
    """
    held = [getattr(engine, "model", None), *getattr(engine, "__dict__", {}).values()]
    if not (models := [each for each in held if isinstance(each, torch.nn.Module)]):
        raise Refusal(NOTHING_TO_TRACE)
    return held[0] if held[0] is models[0] else max(models, key=lambda m: len([*m.modules()]))


def layers_of(model: Any) -> list[str]:
    """Return the names of the model's layers: the blocks in its outermost lists of modules.

    A list is a `ModuleList`, or a `Sequential` of several modules of one class. A block counts only
    if it has at least two child modules.
    """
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
    """Return the layer among `layers` that is or holds the module `name`, or None if none does."""
    parts = name.split(".")
    return next((n for i in range(len(parts)) if (n := ".".join(parts[: i + 1])) in layers), None)


def input_slots(module: Any, args: Any, kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    """Flatten the arguments of a module's call into (name, value) pairs, in their order.

    A value is named after its parameter, as in `in.hidden_states`. Further values within the same
    argument get a number too, as in `in.position_embeddings.1`.
    """
    parameters = inspect.signature(type(module).forward).parameters.values()
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD][1:]
    names += map(str, range(len(names), len(args)))
    return [
        (f"in.{name}.{number}" if number else f"in.{name}", leaf)
        for name, value in (*zip(names, args, strict=False), *kwargs.items())
        for number, leaf in enumerate(tree_leaves(value))
    ]


def output_slots(output: Any) -> list[tuple[str, Any]]:
    """Flatten a module's output into (name, value) pairs, named `out.0`, `out.1` and so on."""
    return [(f"out.{number}", leaf) for number, leaf in enumerate(tree_leaves(output))]


def is_activation(value: Any) -> bool:
    """Return whether a value is a plain tensor that is neither empty nor a scalar.

    Parameters and packed tensors do not count, since they are subclasses of `torch.Tensor`.
    """
    return type(value) is torch.Tensor and value.dim() > 0 and value.numel() > 0


@contextlib.contextmanager
def tracing(
    model: Any, folder: Path, scope: TraceScope, *, is_first: bool = False
) -> Iterator[None]:
    """Write the inputs and outputs of the model's modules to `folder` while the block runs.

    Only plain tensors are written, and an index of them follows when the block ends. With
    `is_first`, a layer's output is recorded before any other forward hook can change it.

    An input is recorded as the module receives it, after the engine's own pre-hooks. A layer's
    linear modules are the exception: quantisers round their inputs in a pre-hook, so that hook
    counts as a part of the module.
    """
    folder.mkdir(parents=True, exist_ok=True)
    layers = dict.fromkeys(layers_of(model))
    holders = {layer.rsplit(".", n)[0] for layer in layers for n in range(1, layer.count(".") + 1)}
    writer = _TensorWriter(folder, keeps_all=scope.linears != "samples")
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            layer = layer_around(name, layers)
            is_linear = layer not in (None, name) and _is_linear(module)
            is_traced = is_linear and scope.linears != "none"
            if scope.linears != "samples":
                is_traced |= layer in (None, name, *scope.inside)
            if name and name not in holders and is_traced:
                before, after = (
                    functools.partial(hook, name) for hook in (writer.before, writer.after)
                )
                first = is_first and layer == name
                hooks.enter_context(
                    module.register_forward_pre_hook(before, with_kwargs=True, prepend=is_linear)
                )
                hooks.enter_context(module.register_forward_hook(after, prepend=first))
        try:
            yield
        finally:
            writer.finish(list(layers))


def _is_linear(module: Any) -> bool:
    """Return whether the module states the width of its input, as torch's and vLLM's linears do."""
    return hasattr(module, "in_features") or hasattr(module, "input_size")


def _some_rows(rows: Any) -> Any:
    """Return the last row and a random choice of the others, which depends only on their number."""
    order = torch.randperm(len(rows) - 1, generator=torch.Generator().manual_seed(0), device="cpu")
    return rows[[*order[: _KEPT_ROWS - 1].tolist(), len(rows) - 1]]


class _TensorWriter:
    """The forward hooks that write modules' tensors to a folder.

    Each tensor among a module's inputs and outputs has its own file, to which every call appends
    its tensor. Without `keeps_all`, only some rows of each call are kept.
    """

    def __init__(self, folder: Path, *, keeps_all: bool) -> None:
        self._folder, self._files, self._keeps_all = folder, 0, keeps_all
        self._modules: dict[str, dict[str, Any]] = {}
        self._ended: dict[str, None] = {}
        self._error: OSError | None = None

    def before(self, name: str, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._write(name, input_slots(module, args, kwargs))

    def after(self, name: str, _: Any, __: Any, output: Any) -> None:
        self._write(name, output_slots(output))
        self._ended[name] = None

    def finish(self, layers: list[str]) -> None:
        """Write the trace's index file, with the names in `layers` and each module's tensor files.

        Modules are listed in the order in which their first calls ended. Raise `Refusal` if the
        index or any tensor could not be written.
        """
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
            if not self._keeps_all:
                tensor = _some_rows(tensor.reshape(-1, tensor.shape[-1]))
            data = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
            streams[slot]["calls"].append([str(data.dtype).removeprefix("torch."), [*data.shape]])
            try:
                with (self._folder / streams[slot]["file"]).open("ab") as file:
                    file.write(data.reshape(-1).view(torch.uint8).numpy().data)
            except OSError as error:
                # Raised here, the error would crash the engine. `finish` reports it instead.
                self._error = error
