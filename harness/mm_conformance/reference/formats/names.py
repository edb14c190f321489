"""Gives tensors the names that the reference's model has for them.

MLX, and other versions of transformers, nest the same layers differently.
"""

import itertools
from typing import Any

from mm_conformance.reference.formats.experts import fused
from mm_conformance.reference.weights import Weight

_WRAPPERS = ("model", "language_model", "text_model", "weight")
_SAME = {
    **dict.fromkeys(("visual", "vision_tower", "vision_model"), "vision"),
    **dict.fromkeys(("switch_mlp", "switch_glu"), "experts"),
    "block_sparse_moe": "mlp",
}


def layer_key(name: str) -> tuple[str, ...]:
    """Return the parts of a layer's name that are the same however the layer is nested.

    Wrappers such as `model` and `language_model` are left out, and so is a `weight` at the end.
    """
    parts = (_SAME.get(part, part) for part in name.split(".") if part not in _WRAPPERS)
    return tuple(part for part, _ in itertools.groupby(parts))


def as_in_transformers(tensors: dict[str, Weight], model: Any) -> dict[str, Weight]:
    """Return the tensors under the names of the model's own, with its experts' stacks joined.

    A tensor that matches nothing in the model keeps its name.
    """
    own = {layer_key(name): name for name in model.state_dict()}
    left, found = {layer_key(name): name for name in tensors}, {}
    for key, name in own.items():
        if key[-2:-1] == ("experts",) and key[-1] in ("gate_up_proj", "down_proj"):
            keys = [
                (*key[:-1], each)
                for each in (("gate_proj", "up_proj") if key[-1] != "down_proj" else key[-1:])
            ]
            if all(each in left and left[each].endswith(".weight") for each in keys):
                parts = [tensors[left[each]] for each in keys]
                if (
                    whole := fused(parts, model.get_submodule(name.rpartition(".")[0]))
                ) is not None:
                    found[name] = whole
                    left = {other: left[other] for other in left if other not in keys}
                continue
        if key in left:
            found[name] = tensors[left.pop(key)]
    return {name: tensors[name] for name in left.values()} | found
