"""Joins the weights of a mixture's experts into the stacks that transformers keeps them in.

Quantisers work on linear layers, so they store each expert's projections as tensors of their own.
transformers stacks those as it loads some architectures, but not all.
"""

import importlib
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from mm_conformance.reference.weights import Weight

_OF_ONE_EXPERT = re.compile(
    r"(.+\.experts)\.(\d+)\.(gate_proj|up_proj|gate_up_proj|down_proj)\.(weight|bias)"
)


def is_experts(name: str, parameter: Any) -> bool:
    """Return whether the parameter is taken for the stacked weights of a mixture's experts: it has
    three dimensions, and `expert` or `moe` in its name."""
    return parameter.dim() == 3 and ("expert" in name or "moe" in name)


def has_inputs_first(experts: Any) -> bool:
    """Return whether a module of experts keeps each weight as (inputs, outputs)."""
    return bool(getattr(experts, "is_transposed", type(experts).__name__ == "Llama4TextExperts"))


def needing_stacks(model: Any) -> Any:
    """Return one of the model's modules of experts, if transformers cannot stack their weights.

    Return None if the model has no stacks, or if transformers makes them of single experts itself.
    """
    stacks = (name for name, weight in model.named_parameters() if is_experts(name, weight))
    if not (name := next((each for each in stacks if each.endswith(".gate_up_proj")), None)):
        return None
    try:
        mapping = importlib.import_module("transformers.conversion_mapping")
        conversions = mapping.get_model_conversion_mapping(model)
    except ModuleNotFoundError:  # Before version 5, transformers converts nothing.
        conversions = []
    is_stacked = any(
        "experts.*" in source for each in conversions for source in each.source_patterns
    )
    return None if is_stacked else model.get_submodule(name.rpartition(".")[0])


def fused(projections: Sequence[Weight], experts: Any) -> Weight | None:
    """Return the stack for the module `experts`, of one or two stacks of (outputs, inputs).

    Two are the gate's and the up projection's. Return None if the module interleaves those, as
    gpt-oss does.
    """
    if len(projections) > 1 and hasattr(experts, "gate_up_proj_bias"):
        return None
    whole: Weight = torch.cat(list(projections), 1) if len(projections) > 1 else projections[0]
    return whole.transpose(1, 2) if has_inputs_first(experts) else whole


def stacked(tensors: dict[str, Weight], model: Any) -> dict[str, Weight]:
    """Return the tensors with single experts' weights joined into stacks, where the model needs it.

    Experts that do not make a whole stack stay as they are, and loading then names them.
    """
    found = defaultdict[tuple[str, str, str], dict[int, str]](dict)
    for match in filter(None, map(_OF_ONE_EXPERT.fullmatch, tensors)):
        found[match[1], match[3], match[4]][int(match[2])] = match[0]
    if not found or (experts := needing_stacks(model)) is None:
        return tensors
    tensors, count = dict(tensors), len(experts.down_proj)
    for owner, projection, kind in list(found):
        sources = ("gate_proj", "up_proj") if projection == "gate_proj" else (projection,)
        names = [found[owner, each, kind] for each in sources]
        if projection == "up_proj" or any(sorted(each) != list(range(count)) for each in names):
            continue
        stacks = [torch.stack([tensors[each[n]] for n in range(count)]) for each in names]
        name = f"{owner}.{projection.replace('gate_proj', 'gate_up_proj')}"
        if kind == "weight":
            whole = fused(stacks, experts)
        else:
            name, whole = f"{name}_bias", stacks[0] if len(stacks) == 1 else None
        if whole is not None:
            tensors[name] = whole
            for single in (single for each in names for single in each.values()):
                del tensors[single]
    return tensors
