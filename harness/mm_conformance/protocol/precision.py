"""How an engine computes: its dtype, and what it declares beyond that."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from mm_conformance.errors import InputError

DTYPES = ("float32", "bfloat16", "float16")
_DECLARATIONS = (
    "int8, int4, group=N, asymmetric, keep=MODULE, lm-head, int8-activations, fp8-kv or tf32"
)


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

    def without_quantised_weights(self) -> "Precision":
        plain = Precision(self.dtype, fp8_kv=self.fp8_kv, tf32=self.tf32)
        if self.weight_bits and self.int8_activations:
            return replace(plain, group=self.group, int8_activations=True)
        return plain


def parse_precision(dtype: str, declared: Iterable[str]) -> Precision:
    if dtype not in DTYPES:
        raise InputError(f"--dtype: {dtype!r} is unknown. Use one of {', '.join(DTYPES)}.")
    precision = Precision(dtype)
    for word in declared:
        if word in ("int8", "int4"):
            precision = replace(precision, weight_bits=int(word[3:]))
        elif re.fullmatch(r"group=[1-9][0-9]{0,5}", word):
            precision = replace(precision, group=int(word.removeprefix("group=")))
        elif re.fullmatch(r"keep=.+", word):
            precision = replace(precision, keep=(*precision.keep, word.removeprefix("keep=")))
        elif word in ("asymmetric", "lm-head", "int8-activations", "fp8-kv", "tf32"):
            precision = replace(precision, **{word.replace("-", "_"): True})  # type: ignore[arg-type]
        else:
            raise InputError(f"--declare: {word!r} is unknown. Use {_DECLARATIONS}.")
    if precision.weight_bits is None and precision != precision.without_quantised_weights():
        raise InputError(
            "--declare: group, asymmetric, keep, lm-head and int8-activations "
            "need int8 or int4 too."
        )
    if precision.weight_bits == 4 and precision.group is None:
        precision = replace(precision, group=32)
    return precision
