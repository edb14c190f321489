"""Holds the reference's one pass to the model's own `generate`.

A family that the pass gets wrong would otherwise turn that mistake into the engine's failure.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from mm_conformance.protocol.engine import Answer

TOKENS = 3
# Float32 differs by a hundredth of this. A wrong mask or position differs by ten times it or more.
_MOST_ERROR = 2e-3


def disagreement(answer: Answer, prompt_ids: tuple[int, ...], logits: Any) -> str | None:
    if answer.prompt_ids != prompt_ids:
        return "its one pass has another prompt than its own `generate`"
    ours = logits.float().log_softmax(-1)[:-1].gather(1, torch.from_numpy(answer.top_ids))
    errors = (answer.top_logprobs - ours.numpy()).std(axis=1)
    if (errors <= _MOST_ERROR).all():
        return None
    if not np.isfinite(errors).all():
        return "its logprobs are not finite"
    step = int(errors.argmax())
    return f"its one pass is {errors[step]:.2g} from its own `generate`, at step {step}"


@contextlib.contextmanager
def few_layers(model: Any, count: int) -> Iterator[None]:
    """Keeps the language model's first layers, up to one of each kind.

    Masks, positions and caches are the same in the others, which would each cost a reading.
    """
    decoder = model.get_decoder()
    lists = (each for each in decoder.modules() if isinstance(each, torch.nn.ModuleList))
    layers = next((each for each in lists if len(each) == count), torch.nn.ModuleList())
    types = getattr(getattr(decoder, "config", None), "layer_types", None) or [None] * len(layers)
    kinds = [
        (kind, *(name for name, _ in layer.named_modules()))
        for kind, layer in zip(types, layers, strict=False)
    ]
    # Two at the least, since only a second layer shows what the first let each token see.
    kept = max([2, *(kinds.index(kind) + 1 for kind in kinds)])
    rest = layers[kept:]
    del layers[kept:]
    try:
        yield
    finally:
        layers.extend(rest)
