"""Saves a wrong module's inputs and outputs, for the author of its kernel."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from mm_conformance.reference.modules.passes import Pair, PinnedPasses, Pins
from mm_conformance.reference.modules.pinning import Key


def write_reproducer(
    folder: Path, passes: PinnedPasses, pair: Pair, taken: Key, given: Key, pins: Pins
) -> None:
    """Write a module's inputs, its output on each side, and a script that loads them, to `folder`.

    `taken` names the module's main input, and `given` its output. `pins` pairs both with the
    target's tensors. The other inputs, and the reference's and the twin's output, come from the
    finished passes in `pair`.
    """
    module, trace = given[0], pair.ours.trace

    def shaped(tensor: torch.Tensor, slot: str) -> torch.Tensor:
        """Return the tensor in the shape that the reference's module had, with its calls joined.

        If the calls differ in more than their first dimension, the shape is left as it is.
        """
        first, *more = trace.shapes(module, slot)
        is_even = all(shape[1:] == first[1:] for shape in more)
        is_float = slot not in trace.slots(module, "in", floating=False)
        tensor = tensor.reshape(-1, *first[1:]) if is_even else tensor
        return (tensor if is_float else tensor.long()).contiguous().clone()

    inputs = {
        slot: trace.whole(module, slot) for slot in trace.modules[module] if slot[:3] == "in."
    }
    inputs[taken[1]] = passes.theirs(taken, pins)
    tensors = {f"input.{slot[3:]}": shaped(each, slot) for slot, each in inputs.items()}
    outputs = passes.theirs(given, pins), pair.ours.value(given), pair.twin.value(given)
    for side, output in zip(("target", "reference", "twin"), outputs, strict=True):
        tensors[f"output.{side}"] = shaped(output, given[1])
    facts = {"module": module, "the target's name for it": pins[given].module}
    facts["dtype"] = (passes.traced.twin or passes.traced.job).precision.dtype
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "tensors.safetensors", facts)
    shutil.copyfile(Path(__file__).with_name("load.py"), folder / "load.py")
