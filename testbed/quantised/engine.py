"""A transformers engine that rounds activations to 4 bits in its own way, and can have a fault.

Give it a dequantised copy as its model. It stands for kernels that no CPU has.
"""

import functools
import re
from dataclasses import replace

import torch

from mm_conformance.engines import Switch
from mm_conformance.engines.transformers.target import TransformersEngine
from mm_conformance.reference.rounding import NVFP4, Rounding

ROUNDINGS = {
    "none": lambda inputs: inputs,
    # Its global scale comes from each input, and not from the checkpoint.
    "nvfp4": lambda inputs: replace(NVFP4, scale_unit=float(inputs.abs().max()) / 6 / 448)(inputs),
    **{
        f"mxfp4-{rule}": Rounding(4, is_float=True, group=32, scale_format=f"power-{rule}")
        for rule in ("above", "nearest", "below")
    },
}


class FourBitEngine(TransformersEngine):
    """Its options are `rounding`, `scaled` (a pattern of the linear modules whose output is 7/8 of
    what it should be), `only_decoding`, `opaque`, which hides the layers' inner modules, and
    `compiled`, which makes it say that it cannot be traced."""

    def __init__(self, setup):
        super().__init__(replace(setup, options={}))
        options = {"rounding": "none", "scaled": "^$", **setup.options}
        if options.get("compiled"):
            self.info = replace(self.info, switches=(Switch("eager", True, hides_modules=True),))
        rounding = ROUNDINGS[options["rounding"]]
        for name, module in self.model.get_decoder().named_modules():
            if type(module) is torch.nn.Linear:
                module.register_forward_pre_hook(functools.partial(_rounded, rounding))
                if re.search(options["scaled"], name):
                    module.register_forward_hook(
                        functools.partial(_scaled, options.get("only_decoding"))
                    )
                if options.get("opaque"):
                    del module.in_features


def _rounded(rounding, _, inputs):
    return rounding(inputs[0].float()).to(inputs[0].dtype)


def _scaled(only_decoding, _, __, output):
    return output if only_decoding and output.shape[-2] > 1 else output * 7 / 8


ENGINE = f"{__file__}:FourBitEngine"
