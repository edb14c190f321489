"""Makes the language model compute with one of the commonest mistakes of a new port.

The changes go by the names that transformers gives these things in nearly every architecture. If a
model has none of those names, its pass comes out unchanged, and the mistake is then not named.
"""

import contextlib
import copy
import inspect
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers.activations import ACT2FN

from mm_conformance.protocol.engine import Refusal
from mm_conformance.protocol.reference import Mistake

_Change = tuple[Any, str, Any]
"""A module, the name of one of its attributes, and the value that the attribute is to have."""

_EPSILONS, _ACTIVATIONS = ("variance_epsilon", "eps"), ("act_fn", "activation_fn", "act")
_ROTATED, _TABLES = ("q", "k", "xq", "xk", "x"), ("cos", "sin")


def constants_of(model: Any) -> dict[str, float]:
    """Return the language model's own value for each number that a mistake can replace, by cause.

    A cause is left out if the model has no such number. Its value is 0 if the layers differ in it.
    """
    modules = list(model.get_decoder().modules())
    found = {
        "rope-base": {own["rope_theta"] for m in _rotaries(modules) for own in _ropes(m.config)},
        "norm-epsilon": {getattr(m, name) for m, name in _epsilons(modules)},
        "attention-scale": {m.scaling for m in _attentions(modules)},
    }
    return {cause: float(min(own)) * (len(own) == 1) for cause, own in found.items() if own}


@contextlib.contextmanager
def mistaken(model: Any, mistake: Mistake | None) -> Iterator[None]:
    """Make the model's language model compute with the mistake, inside the `with` block."""
    changes = list(_changes(list(model.get_decoder().modules()), mistake)) if mistake else []
    with contextlib.ExitStack() as undo:
        for module, name, value in changes:
            if name == "forward" and name not in vars(module):
                undo.callback(delattr, module, name)
            else:
                undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield


def _changes(modules: list[Any], mistake: Mistake) -> Iterator[_Change]:
    match mistake.cause:
        case "rope-base":
            for rotary in _rotaries(modules):
                yield from _with_base(rotary, mistake.value)
        case "rope-layout":
            for module in modules:
                if forward := _with_layout(module, mistake.way):
                    yield module, "forward", forward
        case "norm-epsilon":
            yield from ((module, name, mistake.value) for module, name in _epsilons(modules))
        case "attention-scale":
            yield from ((module, "scaling", mistake.value) for module in _attentions(modules))
        case "activation":
            for module in modules:
                names = (name for name in _ACTIVATIONS if name in module._modules)
                yield from ((module, name, ACT2FN[mistake.way]) for name in names)


def _epsilons(modules: list[Any]) -> list[tuple[Any, str]]:
    norms = (module for module in modules if "Norm" in type(module).__name__)
    return [(m, n) for m in norms for n in _EPSILONS if isinstance(getattr(m, n, None), float)]


def _attentions(modules: list[Any]) -> list[Any]:
    attentions = (module for module in modules if "Attention" in type(module).__name__)
    return [m for m in attentions if isinstance(getattr(m, "scaling", None), float | int)]


def _rotaries(modules: list[Any]) -> list[Any]:
    with_config = (module for module in modules if hasattr(module, "config"))
    return [m for m in with_config if any(name.endswith("inv_freq") for name in m._buffers)]


def _ropes(config: Any) -> list[dict[str, Any]]:
    """Return the config's dicts that hold a `rope_theta`, of which each layer type may have one."""
    shared = getattr(config, "rope_parameters", None) or vars(config)
    return [
        own for own in (shared, *shared.values()) if isinstance(own, dict) and "rope_theta" in own
    ]


def _with_base(rotary: Any, base: float) -> Iterator[_Change]:
    """Yield the frequencies that the module computes from this base, with its own scaling."""
    config = copy.deepcopy(rotary.config)
    for own in _ropes(config):
        own["rope_theta"] = base
    try:
        rebuilt = type(rotary)(config=config)
    except TypeError as error:
        raise Refusal(f"this model's RoPE cannot be given another base ({error})") from error
    for name, frequencies in rebuilt.named_buffers(recurse=False):
        yield rotary, name, frequencies.to(getattr(rotary, name))


def _with_layout(module: Any, way: str) -> Any:
    """Return a `forward` for the module that rotates other pairs, or None if it applies no RoPE.

    An attention module calls a function of its file to apply RoPE. Other passes may be running, so
    that function is replaced only for a copy of this module's method.
    """
    method = inspect.unwrap(type(module).forward)
    names = [n for n in method.__code__.co_names if re.fullmatch(r"apply_\w*rotary\w*", n)]
    if not (known := [name for name in names if name in method.__globals__]):
        return None
    replaced = {name: _reordering(method.__globals__[name], way) for name in known}
    own = types.FunctionType(
        method.__code__,
        method.__globals__ | replaced,
        None,
        method.__defaults__,
        method.__closure__,
    )
    own.__kwdefaults__ = method.__kwdefaults__
    return types.MethodType(own, module)


def _reordering(apply: Any, way: str) -> Callable[..., Any]:
    """Wrap a function that applies RoPE, so that it first reorders a head's rotated dimensions.

    Attention does not change if queries and keys are reordered alike, so they are not put back.
    """
    to_halves, to_pairs = (
        lambda width: torch.arange(width).view(-1, 2).T.flatten(),
        lambda width: torch.arange(width).view(2, -1).T.flatten(),
    )
    of_rotated, of_tables = {
        "pairs": (to_halves, None),
        "halves": (to_pairs, None),
        "pairs-rotated": (to_halves, to_halves),
        "pairs-in-tables": (None, to_pairs),
    }[way]
    # A hub kernel may have turned the function into a module.
    signature = inspect.signature(getattr(apply, "forward", apply))

    def reordered(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        values = given.arguments
        if not (rotated := [name for name in _ROTATED if name in values]):
            raise Refusal("this model's RoPE cannot be given another layout")
        head = values[rotated[0]].shape[-1]
        width = values["cos"].shape[-1] if "cos" in values else head
        # A table is as wide as the rotated part of a head, unless it has each frequency only once.
        is_doubled = "cos" in values and torch.equal(*values["cos"].chunk(2, -1))
        width = width if is_doubled else min(head, 2 * width)
        for names, order in ((rotated, of_rotated), (_TABLES if is_doubled else (), of_tables)):
            for name in names if order else ():
                tensor = values[name]
                start = tensor[..., order(width).to(tensor.device)]  # type: ignore[misc]
                values[name] = torch.cat([start, tensor[..., width:]], -1)
        return apply(*given.args, **given.kwargs)

    return reordered
