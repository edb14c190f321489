"""One forward pass over a prompt and its answer, with logits at the answer's positions only."""

import contextlib
import copy
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from mm_conformance.families.loading import cache_keyword, forget_positions


def prompt_key(inputs: dict[str, Any]) -> str:
    """Return the name of the model input that holds the prompt's token ids."""
    return "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"


def answer_logits(
    model: Any, inputs: dict[str, Any], tokens: Sequence[int], placeholders: Collection[int]
) -> Any:
    """Run the model once over the prompt and the answer's `tokens`, and return the answer's logits.

    There is a row that predicts each token, and a last row for the token that would follow.
    `placeholders` are the ids that stand for media.
    """
    forget_positions(model)
    # A model would take a placeholder in the answer for the place of more media.
    is_among_media = prompt_key(inputs) == "input_ids"
    stand_ins = [0 if is_among_media and token in placeholders else token for token in tokens]
    head = model.get_output_embeddings()
    rows = len(tokens) + 1
    with (
        # This hook goes first, so that a trace sees only the rows that an engine's head takes.
        head.register_forward_pre_hook(lambda _, given: (given[0][:, -rows:],), prepend=True),
        _true_embeddings(model, tokens, stand_ins),
    ):
        return model(**{"use_cache": False, **_extended(inputs, stand_ins)}).logits[0]


def prefix_of(inputs: dict[str, Any], length: int) -> dict[str, Any]:
    """Return the model's inputs for the prompt's first `length` tokens, with all of its media."""
    ids = inputs["input_ids"]
    return {n: v[:, :length] if _follows_ids(v, ids) else v for n, v in inputs.items()}


def prefix_cache(model: Any, start: dict[str, Any]) -> Any:
    """Run the model over the inputs that `prefix_of` gave, and return the resulting KV cache."""
    # The model always calls its head. The head gets no rows, so streamed weights need not be read.
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, a: (a[0][:, :0],)):
        return model(**start, use_cache=True)[cache_keyword(model)]


def after_prefix(model: Any, inputs: dict[str, Any], length: int, cache: Any) -> dict[str, Any]:
    """Return the model's inputs for the rest of the prompt, after its first `length` tokens.

    They hold the remaining ids and a copy of `cache`, the keys and values of those first tokens.
    All other inputs are dropped, so the media must lie within the first tokens.
    """
    rest = inputs["input_ids"][:, length:]
    return {"input_ids": rest, cache_keyword(model): copy.deepcopy(cache), "use_cache": True}


def with_start_doubled(inputs: dict[str, Any], start: int | None) -> dict[str, Any]:
    """Return the model's inputs with an extra token in front of the prompt.

    The extra token is `start`, or a copy of the prompt's first token if `start` is None.
    """
    ids = inputs[prompt_key(inputs)]
    doubled = {
        name: torch.cat([value[:, :1], value], dim=1) if _follows_ids(value, ids) else value
        for name, value in inputs.items()
    }
    if start is not None:
        doubled[prompt_key(inputs)][0, 0] = start
    return doubled


def _extended(inputs: dict[str, Any], tokens: Sequence[int]) -> dict[str, Any]:
    """Return the model's inputs with the answer's tokens appended, and the masks grown to match."""
    key = prompt_key(inputs)
    extended = dict(inputs)
    for name, value in inputs.items():
        if name == key:
            more = value.new_tensor([list(tokens)])
        elif key != "input_ids":  # In an encoder-decoder, the other inputs are the encoder's.
            continue
        elif name.endswith("token_type_ids"):
            # If the token types do not mark the media, type 0 means a prefix whose tokens all see
            # each other. The answer must then have type 1.
            is_prefix = name == "token_type_ids" and "pixel_values" in inputs and not value.any()
            more = value.new_full((1, len(tokens)), int(is_prefix))
        elif name in ("attention_mask", "cross_attention_mask"):
            more = value[:, -1:].repeat_interleave(len(tokens), dim=1)
        else:
            continue
        extended[name] = torch.cat([value, more], dim=1)
    return extended


def _follows_ids(value: Any, ids: Any) -> bool:
    """Return whether a model input is a tensor with one value for each of the prompt's ids."""
    return bool(torch.is_tensor(value) and value.shape == ids.shape)


@contextlib.contextmanager
def _true_embeddings(model: Any, tokens: Sequence[int], stand_ins: list[int]) -> Iterator[None]:
    """Make the model embed the answer's true `tokens`, though its input ends in `stand_ins`.

    The stand-ins are the same tokens, but with another id in place of each media placeholder. The
    change lasts for the `with` block.
    """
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

    # Some models call `forward` directly, which would bypass a hook.
    embedding.forward = restored
    try:
        yield
    finally:
        del embedding.forward
