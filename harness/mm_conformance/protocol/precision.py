"""How an engine computes: its dtype, and what it declares beyond that."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from mm_conformance.errors import InputError

DTYPES = ("float32", "bfloat16", "float16")
DECLARATIONS = (
    "int8, int4, fp8, group=N, asymmetric, keep=MODULE, lm-head, int8-activations, "
    "fp8-activations, fp8-kv, split-sums or tf32"
)
_SWITCHES = (
    "asymmetric",
    "lm-head",
    "int8-activations",
    "fp8-activations",
    "fp8-kv",
    "tf32",
    "split-sums",
)
# For cuBLAS, cuDNN and TensorRT; for Triton; and for torch, which NVIDIA's images switch on.
_WITHOUT_TF32 = {
    "NVIDIA_TF32_OVERRIDE": "0",
    "TRITON_F32_DEFAULT": "ieee",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0",
}


@dataclass(frozen=True)
class Storage:
    """What a quantised checkpoint asks of the engines that run it."""

    format: str
    activation_bits: int | None = None
    """The fewest that it rounds any layer's inputs to."""
    fp8_kv: bool = False


@dataclass(frozen=True)
class Precision:
    dtype: str = "float32"
    weight_bits: int | None = None
    group: int | None = None
    """Weights that share a scale. None is a whole row."""
    asymmetric: bool = False
    keep: tuple[str, ...] = ()
    """Linear layers whose name holds one of these are not quantised."""
    lm_head: bool = False
    fp8_kv: bool = False
    tf32: bool = False
    int8_activations: bool = False
    """The inputs of quantised layers are rounded too, in groups of the same size."""
    fp8_weights: bool = False
    """The 8 `weight_bits` are a float's."""
    fp8_activations: bool = False
    stored_activation_bits: int | None = None
    """If set, inputs are rounded where and as the checkpoint says."""
    split_sums: bool = False
    """A linear layer's sums are taken in parts, which are added in the dtype."""

    @property
    def is_coarse(self) -> bool:
        return 4 in (self.weight_bits, self.stored_activation_bits)

    @property
    def rounds_activations(self) -> bool:
        return self.int8_activations or self.fp8_activations or bool(self.stored_activation_bits)

    @property
    def variables(self) -> dict[str, str]:
        """Those with which an engine's libraries multiply float32 as float32."""
        return _WITHOUT_TF32 if self.dtype == "float32" and not self.tf32 else {}

    def without_quantised_weights(self) -> "Precision":
        group = self.group if self.int8_activations or self.fp8_activations else None
        unset = {"asymmetric": False, "lm_head": False, "fp8_weights": False}
        return replace(self, weight_bits=None, group=group, keep=(), **unset)  # type: ignore[arg-type]

    def on(self, storage: Storage | None) -> "Precision":
        """With what the model's checkpoint adds to that which was declared."""
        if storage is None:
            return self
        fp8_kv = self.fp8_kv or storage.fp8_kv
        return replace(self, stored_activation_bits=storage.activation_bits, fp8_kv=fp8_kv)


def parse_precision(dtype: str, declared: Iterable[str]) -> Precision:
    if dtype not in DTYPES:
        raise InputError(f"--dtype: {dtype!r} is unknown. Use one of {', '.join(DTYPES)}.")
    precision = Precision(dtype)
    for word in declared:
        if word in ("int8", "int4", "fp8"):
            precision = replace(precision, weight_bits=int(word[-1]), fp8_weights=word == "fp8")
        elif re.fullmatch(r"group=[1-9][0-9]{0,5}", word):
            precision = replace(precision, group=int(word.removeprefix("group=")))
        elif re.fullmatch(r"keep=.+", word):
            precision = replace(precision, keep=(*precision.keep, word.removeprefix("keep=")))
        elif word in _SWITCHES:
            precision = replace(precision, **{word.replace("-", "_"): True})  # type: ignore[arg-type]
        else:
            raise InputError(f"--declare: {word!r} is unknown. Use {DECLARATIONS}.")
    of_layers = precision.group or precision.keep or precision.lm_head
    if not precision.weight_bits and (
        precision.asymmetric
        or precision.int8_activations
        or (of_layers and not precision.fp8_activations)
    ):
        raise InputError(
            "--declare: group, asymmetric, keep, lm-head and int8-activations "
            "need int8 or int4 too."
        )
    if precision.fp8_weights and precision.asymmetric:
        raise InputError("--declare: fp8 has no zero point. Leave out asymmetric.")
    if precision.int8_activations and precision.fp8_activations:
        raise InputError("--declare: give int8-activations or fp8-activations, and not both.")
    if precision.weight_bits == 4 and precision.group is None:
        precision = replace(precision, group=32)
    return precision
