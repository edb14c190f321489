"""The adapter for Intel's IPEX-LLM: a transformers model with low-bit weights, on `xpu` or CPU."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import ipex_llm
import torch
from ipex_llm.ggml.quantize import ggml_tensor_qtype
from ipex_llm.transformers.low_bit_linear import LowBitLinear, ggml_convert_fp32
from transformers import PreTrainedModel

from mm_conformance.engines.low_bit import kept_modules
from mm_conformance.engines.transformers.target import TransformersEngine
from mm_conformance.families.loading import load_model
from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.engine import Setup, SetupError, read_options, versions_of
from mm_conformance.protocol.precision import Precision


@dataclass(frozen=True)
class IpexLlmOptions:
    """The `--engine-option`s of the `ipex-llm` engine."""

    low_bit: str | None = None
    """IPEX-LLM's name for the weight format, such as `sym_int4`. None follows `--declare`."""
    modules_to_not_convert: tuple[str, ...] | None = None
    """Parts of the names of the layers that stay unquantised. None follows `--declare`."""
    optimize_model: bool = True
    """Whether IPEX-LLM also applies its model-specific optimisations, such as fusing layers."""


class IpexLlmEngine(TransformersEngine):
    takes_kernels = False

    def __init__(self, setup: Setup) -> None:
        self._options = read_options(setup, IpexLlmOptions)
        self._low_bit = self._options.low_bit or _declared_low_bit(setup.precision)
        if self._low_bit not in ggml_tensor_qtype:
            raise SetupError(
                f"--engine-option: low_bit {self._low_bit!r} is unknown. "
                f"Use one of {', '.join(ggml_tensor_qtype)}."
            )
        super().__init__(replace(setup, options={}))
        self.info = replace(self.info, versions=versions_of("ipex-llm") | self.info.versions)

    def load(self, device: Any) -> Any:
        model = load_model(self.setup, self.prompter)
        kept = kept_modules(model, self.setup.precision, self._options.modules_to_not_convert)
        self._shapes = {name: m.weight.shape for name, m in _layers(model, torch.nn.Linear)}
        model = ipex_llm.optimize_model(
            model,
            low_bit=self._low_bit,
            optimize_llm=self._options.optimize_model,
            modules_to_not_convert=kept,
            torch_dtype=getattr(torch, self.setup.dtype),
        )
        # Moving to `xpu` repacks the weights, and only the CPU's packing can be read back.
        self._packed = {
            name: (layer.weight.data, layer.weight_shape, layer.weight.qtype)
            for name, layer in _layers(model, LowBitLinear)
        }
        if not self._packed:
            raise SetupError("IPEX-LLM quantised no layer. Keep fewer modules, or check `low_bit`.")
        # In the old transformers that IPEX-LLM needs, Idefics3 and GPT-2 among others lack this.
        if not hasattr(model, "get_decoder"):
            model.get_decoder = lambda: _language_model(model)
        return model.to(device)

    def weights(self) -> Iterator[tuple[str, Array]]:
        """Yield the transformers name and the dequantised weight of each quantised layer.

        Yield nothing at all if IPEX-LLM has reshaped any layer in a way that cannot be undone here.
        """
        rows = {
            name: self._original_row_counts(name, shape)
            for name, (_, shape, _) in self._packed.items()
        }
        if not all(rows.values()):
            return
        for name, (packed, shape, qtype) in self._packed.items():
            weight = ggml_convert_fp32(packed, shape, shape[0] * shape[1], qtype).numpy()
            for part, count in rows[name].items():
                yield part, weight[:count]
                weight = weight[count:]

    def _original_row_counts(self, name: str, shape: tuple[int, int]) -> dict[str, int]:
        """Return how many rows of a quantised layer belong to each original layer, by name.

        `name` and `shape` are the quantised layer's. It usually stands for one layer, but
        `optimize_model` fuses the query, key and value layers into one. The result is empty if the
        original layers do not add up to `shape`.
        """
        joined = [name.replace("qkv_proj", f"{letter}_proj") for letter in "qkv"]
        parts = [name] if name in self._shapes else joined
        own = {part: self._shapes.get(part, (0, 0)) for part in parts}
        rows = {part: height for part, (height, width) in own.items() if width == shape[1]}
        return rows if sum(rows.values()) == shape[0] else {}


def _layers(model: Any, kind: Any) -> Iterator[tuple[str, Any]]:
    return ((name, module) for name, module in model.named_modules() if isinstance(module, kind))


def _language_model(model: Any) -> Any:
    """Return the innermost transformers model that holds the token embeddings."""
    tokens = model.get_input_embeddings()
    return [each for _, each in _layers(model, PreTrainedModel) if tokens in each.modules()][-1]


def _declared_low_bit(precision: Precision) -> str:
    if not precision.weight_bits:
        raise SetupError(
            "IPEX-LLM needs to know how to quantise. Pass --declare int4 or --declare int8."
        )
    if precision.fp8_weights:
        return "fp8_e4m3"
    return f"{'asym' if precision.asymmetric else 'sym'}_int{precision.weight_bits}"
