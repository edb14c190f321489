"""What the engines that quantise a transformers model share."""

from collections.abc import Sequence
from typing import Any

from mm_conformance.protocol.engine import SetupError
from mm_conformance.protocol.precision import Precision


def kept_modules(model: Any, precision: Precision, asked: Sequence[str] | None) -> list[str]:
    """Parts of the names of layers to leave unconverted. By default, those that were declared."""
    names = {module: name for name, module in model.named_modules()}
    parts = list(precision.keep if asked is None else asked)
    for part in parts:
        if not any(part in name for name in names.values()):
            source = "--declare" if asked is None else "--engine-option: modules_to_not_convert"
            raise SetupError(f"{source}: no module's name holds {part!r}. Check the spelling.")
    if asked is None and not precision.lm_head:
        parts.append(names[model.get_output_embeddings()])
    return parts
