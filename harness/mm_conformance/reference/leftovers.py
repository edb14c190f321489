"""Checks the tensors of a checkpoint that the reference's model has not used.

Such a tensor may be a scale, or a part of the architecture that this version of transformers does
not know. The reference would then be wrong, and blame a healthy engine.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from mm_conformance.protocol.engine import Setup, SetupError

IGNORED = "ignore_weights"
"""The name of the reference option that lists patterns of tensor names that may stay unused."""


class LeftoverError(SetupError):
    """The checkpoint has a tensor that the reference does not use, and that may matter."""


def refuse_leftovers(
    setup: Setup, model: Any, names: Iterable[str], *, is_quantised: bool
) -> list[str]:
    """Raise a `LeftoverError` if any of the unused tensors in `names` may matter to the model.

    A tensor is allowed if a pattern of the `ignore_weights` option matches it. In an unquantised
    checkpoint, it is also allowed if the model has neither the tensor's module nor the numbered
    layer around it. Tensors of layers that `--layers` has cut off do not count.

    Return a list with one note for the reports if any tensors were allowed, and else an empty list.
    """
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
    """Return `names`, the unused tensors, without the biases that are all zeros in `tensors`.

    AutoGPTQ gives every layer a bias, which is all zeros if the model has none.
    """

    def place(name: str) -> tuple[str, ...]:
        """Return the numbers in a tensor's name and its last two parts, which transformers'
        renaming leaves unchanged."""
        return *re.findall(r"\.(\d+)\.", name), *name.split(".")[-2:]

    places = {place(name) for name in names if name.endswith(".bias")}
    busy = {place(n) for n, bias in tensors.items() if place(n) in places and bias.read().any()}
    idle = places & set(map(place, tensors)) - busy
    return [name for name in names if place(name) not in idle]


def _numbered_layer(name: str) -> str | None:
    found = re.match(r".*?\.\d+(?=\.)", name)
    return found[0] if found else None


def _is_cut_off(name: str, modules: set[str]) -> bool:
    """Return whether the tensor belongs to a numbered layer that the model does not have."""
    layer = _numbered_layer(name)
    return layer is not None and layer not in modules


def _lies_within(name: str, modules: set[str]) -> bool:
    """Return whether the model has the tensor's own module, or the numbered layer around it."""
    return name.rpartition(".")[0] in modules or _numbered_layer(name) in modules
