"""Compares what a target's linear modules compute while it answers several requests together.

Engines choose their kernels by the size of the batch. A linear module treats each row by itself, so
any of its rows can be checked, without knowing which request or position they belong to.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from mm_conformance.protocol.deviations import Deviation
from mm_conformance.reference.modules.limits import Rows, deviations_of
from mm_conformance.reference.modules.pinning import Key
from mm_conformance.reference.modules.traces import Reading, TraceReader
from mm_conformance.reference.weights import Weight, scheme_of


def batch_deviations(
    folder: str, model: Any, pins: Mapping[Key, Reading], dtype: str, *, with_steps: bool
) -> Iterator[Deviation]:
    """Yield the deviations of the linear modules with rounded inputs, in the trace of a batch.

    `pins` has the target's counterpart of each module's output, as a single request has shown it.
    Without `with_steps`, only the prefill is judged.
    """
    trace = TraceReader(Path(folder))
    for (name, slot), reading in pins.items():
        module, inputs = model.get_submodule(name), trace.slots(reading.module, "in")
        scheme = scheme_of(getattr(module, "weight", None))
        if not scheme or not scheme.inputs or not slot.startswith("out") or len(inputs) != 1:
            continue
        given = trace.whole(reading.module, inputs[0])
        theirs = trace.read(Reading(reading.module, reading.slots, None, reading.columns))
        if given.shape[1] != module.in_features or len(given) != len(theirs):
            continue
        bias = module.bias.read() if isinstance(module.bias, Weight) else module.bias
        both = torch.cat([given, scheme.inputs(given)]).to(module.weight.device)
        ours, twin = functional.linear(both, module.weight.read(), bias).cpu().chunk(2)
        # The first call is the prefill, for which engines have other kernels than for later steps.
        is_first = torch.arange(len(given)) < trace.shapes(reading.module, inputs[0])[0][0]
        # Padding and common beginnings repeat a row, and a repeat is no further evidence.
        is_new = torch.zeros_like(is_first)
        is_new[np.unique(given.numpy(), axis=0, return_index=True)[1]] = True
        groups: Any = [("batch", is_first & is_new), ("batch", ~is_first & is_new & with_steps)]
        yield from deviations_of(name, "output", Rows(theirs, ours, twin), groups, dtype)
