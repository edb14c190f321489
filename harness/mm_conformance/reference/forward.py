"""One forward pass over a prompt and its answer, with logits at the answer's positions only."""

import contextlib
import copy
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from mm_conformance.families.loading import cache_keyword, forget_positions


def prompt_key(inputs: dict[str, Any]) -> str:
    return "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"


def answer_logits(
    model: Any, inputs: dict[str, Any], tokens: Sequence[int], placeholders: Collection[int]
) -> Any:
    """The logits before each token, and after the last."""
    forget_positions(model)
    # A model would take a placeholder in the answer for the place of more media.
    is_among_media = prompt_key(inputs) == "input_ids"
    stand_ins = [0 if is_among_media and token in placeholders else token for token in tokens]
    head = model.get_output_embeddings()
    rows = len(tokens) + 1
    with (
        # First, so that a trace sees the rows that an engine's head takes.
        head.register_forward_pre_hook(lambda _, given: (given[0][:, -rows:],), prepend=True),
        _true_embeddings(model, tokens, stand_ins),
    ):
        return model(**{"use_cache": False, **_extended(inputs, stand_ins)}).logits[0]


def prefix_cache(model: Any, inputs: dict[str, Any], length: int) -> Any:
    """The keys and values of the prompt's first `length` tokens."""
    ids = inputs["input_ids"]
    start = {n: v[:, :length] if _follows_ids(v, ids) else v for n, v in inputs.items()}
    # The model insists on some logits, and a streamed head need not be read for them.
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, a: (a[0][:, :0],)):
        return model(**start, use_cache=True)[cache_keyword(model)]


def after_prefix(model: Any, inputs: dict[str, Any], length: int, cache: Any) -> dict[str, Any]:
    """The inputs for the rest of the prompt."""
    rest = inputs["input_ids"][:, length:]
    return {"input_ids": rest, cache_keyword(model): copy.deepcopy(cache), "use_cache": True}


def with_start_doubled(inputs: dict[str, Any], start: int | None) -> dict[str, Any]:
    ids = inputs[prompt_key(inputs)]
    doubled = {
        name: torch.cat([value[:, :1], value], dim=1) if _follows_ids(value, ids) else value
        for name, value in inputs.items()
    }
    if start is not None:
        doubled[prompt_key(inputs)][0, 0] = start
    return doubled


def _extended(inputs: dict[str, Any], tokens: Sequence[int]) -> dict[str, Any]:
    key = prompt_key(inputs)
    extended = dict(inputs)
    for name, value in inputs.items():
        if name == key:
            more = value.new_tensor([list(tokens)])
        elif key != "input_ids":  # All else is the encoder's.
            continue
        elif name.endswith("token_type_ids"):
            # Where the types mark no media, 0 is a prefix that sees all of itself.
            is_prefix = name == "token_type_ids" and "pixel_values" in inputs and not value.any()
            more = value.new_full((1, len(tokens)), int(is_prefix))
        elif name in ("attention_mask", "cross_attention_mask"):
            more = value[:, -1:].repeat_interleave(len(tokens), dim=1)
        else:
            continue
        extended[name] = torch.cat([value, more], dim=1)
    return extended


def _follows_ids(value: Any, ids: Any) -> bool:
    return bool(torch.is_tensor(value) and value.shape == ids.shape)


@contextlib.contextmanager
def _true_embeddings(model: Any, tokens: Sequence[int], stand_ins: list[int]) -> Iterator[None]:
    if list(tokens) == stand_ins:
        yield
        return
    embedding = model.get_input_embeddings()
    true = embedding(torch.tensor([list(tokens)], device=model.device))

    look_up = embedding.forward

    def restored(ids: Any) -> Any:
        output = look_up(ids)
        if output.dim() == 3:
            output[:, -len(tokens) :] = true
        return output

    # Some models call `forward` itself, which would pass a hook by.
    embedding.forward = restored
    try:
        yield
    finally:
        del embedding.forward
