"""The precision that an engine computes at: its dtype, and any coarser arithmetic declared."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from mm_conformance.errors import InputError

DTYPES = ("float32", "bfloat16", "float16")
DECLARATIONS = (
    "int2 to int8, fp8, group=N, asymmetric, keep=MODULE, lm-head, embedding, int8-activations, "
    "fp8-activations, fp8-kv, e8m0-scales, split-sums or tf32"
)
ENGINES_WORDS = ("fp8-kv", "e8m0-scales", "split-sums")
"""The words of `--declare` for what an engine may choose by itself, and so may report."""
_SWITCHES = (
    "asymmetric",
    "lm-head",
    "embedding",
    "e8m0-scales",
    "int8-activations",
    "fp8-activations",
    "fp8-kv",
    "tf32",
    "split-sums",
)
# The variables that switch TF32 off: for cuBLAS, cuDNN and TensorRT; for Triton; and for torch, in
# which NVIDIA's images switch it on.
_WITHOUT_TF32 = {
    "NVIDIA_TF32_OVERRIDE": "0",
    "TRITON_F32_DEFAULT": "ieee",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0",
}


@dataclass(frozen=True)
class Storage:
    """The format of a quantised checkpoint, and the rounding that it asks engines to do."""

    format: str
    activation_bits: int | None = None
    """The fewest bits to which any layer's inputs are rounded. None if no inputs are rounded."""
    fp8_kv: bool = False
    """Whether the checkpoint asks for a KV cache in FP8."""


@dataclass(frozen=True)
class Precision:
    """A dtype, and the coarser arithmetic that `--declare` or a quantised checkpoint adds to it."""

    dtype: str = "float32"
    weight_bits: int | None = None
    """The number of bits that linear layers' weights are rounded to. None if none was declared."""
    group: int | None = None
    """The number of weights that share a quantisation scale. None means a whole row."""
    asymmetric: bool = False
    keep: tuple[str, ...] = ()
    """Parts of layer names. A linear layer whose name contains any of them is not quantised."""
    lm_head: bool = False
    """Whether the output head is quantised too."""
    fp8_kv: bool = False
    tf32: bool = False
    int8_activations: bool = False
    """Whether quantised layers' inputs are rounded to int8, in groups as large as the weights'."""
    fp8_weights: bool = False
    """Whether the 8-bit weights are FP8 floats, rather than integers."""
    fp8_activations: bool = False
    stored_activation_bits: int | None = None
    """The fewest bits to which a quantised checkpoint rounds layers' inputs.

    If it is not None, inputs are rounded at the layers and in the way that the checkpoint says.
    """
    split_sums: bool = False
    """Whether a linear layer's sums are taken in parts that are then added in the dtype, as
    cuBLAS's split-K may do."""
    embedding: bool = False
    """Whether the input embedding is quantised too, and with it an output head that is tied."""
    e8m0_scales: bool = False
    """Whether a checkpoint's block-scaled FP8 is rounded again, to scales that are powers of 2."""

    @property
    def has_coarse_weights(self) -> bool:
        """Whether the declared weights have so few bits that their rounding hides a wrong scale."""
        return (self.weight_bits or 8) <= 5

    @property
    def has_very_coarse_weights(self) -> bool:
        """Whether the declared weights have so few bits that two correct roundings differ much."""
        return (self.weight_bits or 8) <= 3

    @property
    def has_coarse_activations(self) -> bool:
        """Whether the checkpoint has some layers' inputs rounded to 4 bits."""
        return self.stored_activation_bits == 4

    @property
    def rounds_activations(self) -> bool:
        return self.int8_activations or self.fp8_activations or bool(self.stored_activation_bits)

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that keep an engine's libraries from using TF32 for float32.

        There are none if the dtype is not float32, or if TF32 is declared.
        """
        return _WITHOUT_TF32 if self.dtype == "float32" and not self.tf32 else {}

    def without_quantised_weights(self) -> "Precision":
        """Return this precision without the rounding of weights, and the choice of their layers.

        The dtype and the rounding of activations and of the KV cache remain.
        """
        group = self.group if self.int8_activations or self.fp8_activations else None
        unset = {"asymmetric": False, "lm_head": False, "embedding": False, "fp8_weights": False}
        return replace(self, weight_bits=None, group=group, keep=(), **unset)  # type: ignore[arg-type]

    def with_words(self, words: Iterable[str]) -> "Precision":
        """Return this precision with further words of `--declare` that take no value."""
        return replace(self, **{word.replace("-", "_"): True for word in words})  # type: ignore[arg-type]

    def on(self, storage: Storage | None) -> "Precision":
        """Return this precision with a quantised checkpoint's rounding of activations and KV cache.

        `storage` is None for a checkpoint that is not quantised, and the precision is then
        unchanged.
        """
        if storage is None:
            return self
        fp8_kv = self.fp8_kv or storage.fp8_kv
        return replace(self, stored_activation_bits=storage.activation_bits, fp8_kv=fp8_kv)


def parse_precision(dtype: str, declared: Iterable[str]) -> Precision:
    """Return the precision that `--dtype` and the words of `--declare` describe.

    Raise an `InputError` if a word is unknown, or if the words do not go together. Without
    `group=N`, fewer than 8 bits get groups of 32 weights.
    """
    if dtype not in DTYPES:
        raise InputError(f"--dtype: {dtype!r} is unknown. Use one of {', '.join(DTYPES)}.")
    precision = Precision(dtype)
    for word in declared:
        if re.fullmatch(r"int[2-8]|fp8", word):
            precision = replace(precision, weight_bits=int(word[-1]), fp8_weights=word == "fp8")
        elif re.fullmatch(r"group=[1-9][0-9]{0,5}", word):
            precision = replace(precision, group=int(word.removeprefix("group=")))
        elif re.fullmatch(r"keep=.+", word):
            precision = replace(precision, keep=(*precision.keep, word.removeprefix("keep=")))
        elif word in _SWITCHES:
            precision = precision.with_words([word])
        else:
            raise InputError(f"--declare: {word!r} is unknown. Use {DECLARATIONS}.")
    of_layers = precision.group or precision.keep or precision.lm_head
    if not precision.weight_bits and (
        precision.asymmetric
        or precision.embedding
        or precision.int8_activations
        or (of_layers and not precision.fp8_activations)
    ):
        raise InputError(
            "--declare: group, asymmetric, keep, lm-head, embedding and int8-activations "
            "need a width too, such as int8 or int4."
        )
    if precision.fp8_weights and precision.asymmetric:
        raise InputError("--declare: fp8 has no zero point. Leave out asymmetric.")
    if precision.int8_activations and precision.fp8_activations:
        raise InputError("--declare: give int8-activations or fp8-activations, and not both.")
    if (precision.weight_bits or 8) < 8 and precision.group is None:
        precision = replace(precision, group=32)
    return precision
