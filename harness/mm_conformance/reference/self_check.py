"""Checks the reference's single scoring pass against the model's own `generate`.

If the pass were wrong for some family of models, a healthy engine would otherwise be blamed.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from mm_conformance.protocol.engine import Answer

TOKENS = 3
# Float32 rounding causes a hundredth of this error. A wrong mask or position causes ten times this
# error or more.
_MOST_ERROR = 2e-3


def disagreement(answer: Answer, prompt_ids: tuple[int, ...], logits: Any) -> str | None:
    """Return words for how the scoring pass differs from `generate`'s answer, or None if they
    agree.

    `prompt_ids` and `logits` are the scoring pass's. The two sides agree if the prompts are equal,
    and the answer's top logprobs are matched closely at every step, apart from a shift that a
    step's logprobs share.
    """
    if answer.prompt_ids != prompt_ids:
        return "its single pass builds another prompt than the model's own `generate`"
    ours = logits.float().log_softmax(-1)[:-1].gather(1, torch.from_numpy(answer.top_ids))
    errors = (answer.top_logprobs - ours.numpy()).std(axis=1)
    if (errors <= _MOST_ERROR).all():
        return None
    if not np.isfinite(errors).all():
        return "its logprobs are not finite"
    step = int(errors.argmax())
    return (
        f"its single pass differs by {errors[step]:.2g} from the model's own `generate`, at step "
        f"{step}"
    )


@contextlib.contextmanager
def few_layers(model: Any, count: int) -> Iterator[None]:
    """Cut the language model to its first few layers, inside the `with` block.

    Enough layers are kept to include every kind of layer, and never fewer than two. `count` is the
    number of layers that the model has, and nothing is cut if no list of modules has that length.
    The later layers have the same masks, positions and caches, and each would cost a reading from
    disk.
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
