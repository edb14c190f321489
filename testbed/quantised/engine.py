"""A transformers engine that rounds activations to 4 bits in its own way, and can have a fault.

Give it a dequantised copy as its model. It stands for kernels that no CPU has.
"""

import functools
import os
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
WHEN = {
    "always": lambda _: True,
    "decoding": lambda output: output.shape[-2] == 1,
    "batched": lambda output: len(output) > 1,
}


class FourBitEngine(TransformersEngine):
    """Its option `rounding` is a key of `ROUNDINGS`.

    `scaled` is a pattern of the modules whose output is 7/8 of what it should be, and `when` is a
    key of `WHEN`. `opaque` hides the layers' inner modules. With `compiled`, it says that it cannot
    be traced, and with `dies`, its process ends when it is.
    """

    def __init__(self, setup):
        super().__init__(replace(setup, options={}))
        options = {"rounding": "none", "scaled": "^$", "when": "always", **setup.options}
        if options.get("compiled"):
            self.info = replace(self.info, switches=(Switch("eager", True, hides_modules=True),))
        rounding = ROUNDINGS[options["rounding"]]
        for name, module in self.model.get_decoder().named_modules():
            if type(module) is torch.nn.Linear or name.endswith(".experts"):
                module.register_forward_pre_hook(functools.partial(_rounded, rounding))
                if re.search(options["scaled"], name):
                    module.register_forward_hook(functools.partial(_scaled, WHEN[options["when"]]))
                if options.get("opaque"):
                    vars(module).pop("in_features", None)
        if options.get("dies"):
            self.model.get_decoder().layers[0].register_forward_pre_hook(_dying_if_traced)


def _rounded(rounding, _, inputs):
    return rounding(inputs[0].float()).to(inputs[0].dtype), *inputs[1:]


def _scaled(is_wrong, _, __, output):
    return output * 7 / 8 if is_wrong(output) else output


def _dying_if_traced(layer, _):
    if len(layer._forward_pre_hooks) > 1:
        os.abort()


ENGINE = f"{__file__}:FourBitEngine"
