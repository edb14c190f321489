"""The device that a reference runs on."""

import math
from typing import Any

import torch

from mm_conformance.families.devices import find_device
from mm_conformance.protocol.engine import SetupError

# The limit on `product_error`. True float32 stays within 1e-6, and TF32 is beyond 1e-4.
_MOST_ERROR = 2e-5


def true_float32_device(name: str | None) -> Any:
    """Return the torch device of this name, after switching TF32 off on an accelerator.

    None means the CPU. Raise a `SetupError` if an accelerator still multiplies float32 in fewer
    bits. Many devices do so by default, and some always.
    """
    device = find_device(name)
    if device.type == "cpu":
        return device
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    if not (error := product_error(device)) <= _MOST_ERROR:
        raise SetupError(
            f"--reference-device: {name} is not true float32: a product is off by {error:.1g}. "
            "Switch off TF32 or whatever lowers its precision, or leave the flag out."
        )
    return device


def product_error(device: Any) -> float:
    """Return the device's relative error in float32, measured against float64 on the CPU.

    It is the larger of the errors of a linear layer and a convolution.
    """
    generator, errors = torch.Generator().manual_seed(0), []
    for multiply, shapes in (
        (torch.nn.functional.linear, [(256, 512), (256, 512)]),
        (torch.nn.functional.conv2d, [(2, 64, 32, 32), (64, 64, 3, 3)]),
    ):
        operands = [torch.randn(shape, generator=generator) for shape in shapes]
        exact = multiply(*(each.double() for each in operands))
        found = multiply(*(each.to(device) for each in operands)).cpu()
        errors.append((found - exact).norm() / exact.norm())
    return float(torch.stack(errors).max())


def free_on(device: Any) -> float:
    """Return the device's free memory in bytes, or infinity for the CPU or if it does not tell."""
    measure = getattr(getattr(torch, device.type, None), "mem_get_info", None)
    return measure(device)[0] if measure else math.inf
