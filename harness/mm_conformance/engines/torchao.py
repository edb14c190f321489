"""The adapter for a transformers model whose weights torchao quantises, on any torch device."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torchao import quantization
from torchao.utils import TorchAOBaseTensor

from mm_conformance.engines.low_bit import kept_modules
from mm_conformance.engines.transformers.target import TransformersEngine
from mm_conformance.families.loading import load_model
from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.engine import Setup, SetupError, read_options, versions_of
from mm_conformance.protocol.precision import Precision


@dataclass(frozen=True)
class TorchaoOptions:
    """The `--engine-option`s of the `torchao` engine."""

    config: str | None = None
    """The name of a config class in `torchao.quantization`. None follows `--declare`."""
    config_options: dict[str, Any] = field(default_factory=dict)
    """The keyword arguments for the class that `config` names."""
    modules_to_not_convert: tuple[str, ...] | None = None
    """Parts of the names of the layers that stay unquantised. None follows `--declare`."""


class TorchaoEngine(TransformersEngine):
    takes_kernels = False

    def __init__(self, setup: Setup) -> None:
        self._options = read_options(setup, TorchaoOptions)
        super().__init__(replace(setup, options={}))
        self.info = replace(self.info, versions=versions_of("torchao") | self.info.versions)

    def load(self, device: Any) -> Any:
        precision, options = self.setup.precision, self._options
        if getattr(self.prompter.config, "quantization_config", None):
            model = load_model(self.setup, self.prompter).to(device)
        else:
            config = _named_config(options) if options.config else _declared_config(precision)
            model = load_model(self.setup, self.prompter).to(device)
            kept = kept_modules(model, precision, options.modules_to_not_convert)
            # torchao's portable kernel needs rows of whole groups.
            group = 1 if options.config else precision.group or 1

            def converts(module: Any, name: str) -> bool:
                fits = type(module) is torch.nn.Linear and module.in_features % group == 0
                return fits and not any(part in name for part in kept)

            quantization.quantize_(model, config, converts)
        if not any(_quantised_layers(model)):
            raise SetupError("torchao quantised no layer. Keep fewer modules, or check `config`.")
        return model

    def weights(self) -> Iterator[tuple[str, Array]]:
        for name, weight in _quantised_layers(self.model):
            yield name, _dequantised(weight).float().cpu().numpy()


def _quantised_layers(model: Any) -> Iterator[tuple[str, Any]]:
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and isinstance(module.weight, TorchAOBaseTensor):
            yield name, module.weight


def _dequantised(weight: Any) -> Any:
    if type(weight).dequantize is not torch.Tensor.dequantize:
        return weight.dequantize()
    # An accelerator's packed format supports only products, so multiply it by the identity.
    identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
    return torch.nn.functional.linear(identity, weight).T


def _declared_config(precision: Precision) -> Any:
    if not precision.weight_bits:
        raise SetupError(
            "torchao needs to know how to quantise. Pass --declare int8 or --declare int4."
        )
    if precision.fp8_weights:
        return quantization.Float8WeightOnlyConfig()
    rows = quantization.PerGroup(precision.group) if precision.group else quantization.PerAxis(0)
    mapping = quantization.MappingType["ASYMMETRIC" if precision.asymmetric else "SYMMETRIC"]
    return quantization.IntxWeightOnlyConfig(
        getattr(torch, f"int{precision.weight_bits}"), rows, mapping
    )


def _named_config(options: TorchaoOptions) -> Any:
    known = sorted(name for name in dir(quantization) if name.endswith("Config"))
    if options.config not in known:
        raise SetupError(
            f"--engine-option: config {options.config!r} is unknown. Use one of {', '.join(known)}."
        )
    try:
        return getattr(quantization, str(options.config))(**options.config_options)
    except (TypeError, ValueError, AssertionError) as error:
        raise SetupError(f"--engine-option: config_options: {error}. Correct them.") from error
