"""Makes one pass rotate each position as decoding did, where RoPE depends on the length.

Left alone, a pass over a prompt and its answer would take the frequencies of the whole length at
every position. An engine that decodes has not reached that length until its last step.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from mm_conformance.families.rope import (
    RopeScaling,
    computes_its_cache_again,
    forget_length,
    rotary_modules,
)


def logits_as_decoded(
    model: Any,
    scaling: RopeScaling,
    prompt_length: int,
    tokens: Sequence[int],
    logits_of: Callable[[Sequence[int]], Any],
    *,
    is_fixed: bool,
) -> Any:
    """Return the answer's logits, with each position rotated as it was during decoding.

    `logits_of(tokens)` makes a plain pass, and returns the logits before each token and after the
    last. With `is_fixed`, every position has the frequencies of the longest context, as in vLLM.

    If the model recomputes its KV cache at the length where RoPE is rescaled, as Phi-3 does, the
    steps before and after that length come from separate passes.
    """
    if is_fixed:
        with _rotating(model, prompt_length, scaling.longest):
            return logits_of(tokens)
    room = scaling.switch - prompt_length
    if len(tokens) <= room:
        return logits_of(tokens)
    if not computes_its_cache_again(model):
        with _rotating(model, prompt_length, 0):
            return logits_of(tokens)
    before = [logits_of(tokens[:room])] if room >= 0 else []
    return torch.cat([*before, logits_of(tokens)[max(room + 1, 0) :]])


@contextlib.contextmanager
def _rotating(model: Any, prompt_length: int, least_length: int) -> Iterator[None]:
    """Make length-dependent RoPE take the frequencies that decoding would, inside the `with` block.

    The prompt gets those for `prompt_length`, and each later token those for the length so far. No
    length is taken to be less than `least_length`.
    """

    def rotated(rotary: Any, arguments: Any, keywords: dict[str, Any], _: Any) -> Any:
        keywords = dict(keywords)
        states, *others = arguments
        positions = keywords.pop("position_ids") if "position_ids" in keywords else others.pop(0)
        parts = []
        for part in positions.split(
            [prompt_length, *[1] * (positions.shape[-1] - prompt_length)], -1
        ):
            # The module takes the length from the highest position, so an extra position is
            # appended to set the least length.
            last = torch.full_like(part[..., :1], least_length - 1)
            forget_length(rotary)
            tables = rotary.forward(states, torch.cat([part, last], -1), *others, **keywords)
            parts.append([table[..., :-1, :] for table in tables])
        return tuple(torch.cat(tables, -2) for tables in zip(*parts, strict=True))

    with contextlib.ExitStack() as hooks:
        for rotary in rotary_modules(model):
            hooks.enter_context(rotary.register_forward_hook(rotated, with_kwargs=True))
        yield
