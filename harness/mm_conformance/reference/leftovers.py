"""Tensors of the checkpoint that the reference found no use for.

One of them may be a scale, or a part of the architecture that this transformers does not know. The
reference would then be wrong, and blame a healthy engine.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from mm_conformance.protocol.engine import Setup, SetupError

IGNORED = "ignore_weights"
"""The reference's option that lists patterns of names."""


class LeftoverError(SetupError):
    pass


def refuse_leftovers(
    setup: Setup, model: Any, names: Iterable[str], *, is_quantised: bool
) -> list[str]:
    """Returns notes on those that it lets by: whole modules of an unquantised checkpoint."""
    patterns = setup.options.get(IGNORED, [])
    patterns = list(map(str, patterns if isinstance(patterns, list) else [patterns]))
    modules = {name for name, _ in model.named_modules() if name}
    left = sorted(name for name in names if not (setup.layers and _is_cut_off(name, modules)))
    for name in left:
        is_ignored = any(fnmatchcase(name, pattern) for pattern in patterns)
        if not is_ignored and (is_quantised or _lies_within(name, modules)):
            raise LeftoverError(
                f"nothing in the reference uses {name} of {setup.model}, so it may compute another "
                f"model than the target does. Check the model's config.json and the version of "
                f"transformers, or pass --reference-option '{IGNORED}=PATTERN' if it plays no part."
            )
    return [f"The reference does not use {len(left)} tensors, such as {name}." for name in left[:1]]


def without_idle_biases(names: Collection[str], tensors: Mapping[str, Any]) -> list[str]:
    """AutoGPTQ gives every layer a bias, of zeros where the model has none."""

    def place(name: str) -> tuple[str, ...]:
        """What transformers' renaming leaves as it is."""
        return *re.findall(r"\.(\d+)\.", name), *name.split(".")[-2:]

    places = {place(name) for name in names if name.endswith(".bias")}
    busy = {place(n) for n, bias in tensors.items() if place(n) in places and bias.read().any()}
    idle = places & set(map(place, tensors)) - busy
    return [name for name in names if place(name) not in idle]


def _numbered_layer(name: str) -> str | None:
    found = re.match(r".*?\.\d+(?=\.)", name)
    return found[0] if found else None


def _is_cut_off(name: str, modules: set[str]) -> bool:
    layer = _numbered_layer(name)
    return layer is not None and layer not in modules


def _lies_within(name: str, modules: set[str]) -> bool:
    return name.rpartition(".")[0] in modules or _numbered_layer(name) in modules
