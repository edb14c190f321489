"""Code shared by the engines that quantise a transformers model: `torchao` and `ipex-llm`."""

from collections.abc import Sequence
from typing import Any

from mm_conformance.protocol.engine import SetupError
from mm_conformance.protocol.precision import Precision


def kept_modules(model: Any, precision: Precision, asked: Sequence[str] | None) -> list[str]:
    """Return the name fragments that select the layers to leave unquantised.

    `asked` is the `modules_to_not_convert` option. If it is None, the result is the `keep=` words
    of `--declare`, and the output head unless `lm-head` was declared. Raise `SetupError` for a
    fragment that matches no module, and for a declared `embedding`.
    """
    if precision.embedding:
        raise SetupError("--declare: this engine quantises no embedding. Leave that word out.")
    names = {module: name for name, module in model.named_modules()}
    parts = list(precision.keep if asked is None else asked)
    for part in parts:
        if not any(part in name for name in names.values()):
            source = "--declare" if asked is None else "--engine-option: modules_to_not_convert"
            raise SetupError(f"{source}: no module's name holds {part!r}. Check the spelling.")
    if asked is None and not precision.lm_head:
        parts.append(names[model.get_output_embeddings()])
    return parts
