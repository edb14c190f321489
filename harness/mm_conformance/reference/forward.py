"""One forward pass over a prompt and its answer, with logits at the answer's positions only."""

import contextlib
import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mm_conformance.families.loading import cache_keyword, forget_positions

# Below this, a second pass over the weights costs more than the shared tokens save.
SHORTEST_SHARED_PREFIX = 192


@dataclass
class SharedPrefix:
    """The keys and values of the latest prompt, up to the end of its media."""

    key: str = ""
    cache: Any = None


def prompt_key(inputs: dict[str, Any]) -> str:
    return "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"


def answer_logits(
    model: Any, inputs: dict[str, Any], tokens: Sequence[int], placeholders: Collection[int]
) -> Any:
    """The logits before each token, and after the last."""
    forget_positions(model)
    # A model would take a placeholder in the answer for the place of more media.
    stand_ins = [0 if token in placeholders else token for token in tokens]
    head = model.get_output_embeddings()
    rows = len(tokens) + 1
    with (
        head.register_forward_pre_hook(lambda _, arguments: (arguments[0][:, -rows:],)),
        _true_embeddings(model, tokens, stand_ins),
    ):
        return model(**{"use_cache": False, **_extended(inputs, stand_ins)}).logits[0]


def after_prefix(
    model: Any, inputs: dict[str, Any], length: int, key: str, shared: SharedPrefix
) -> dict[str, Any]:
    """The inputs for the rest of the prompt, with the first `length` tokens in a cache."""
    ids, keyword = inputs["input_ids"], cache_keyword(model)
    if shared.key != key:
        shared.key, shared.cache = "", None
        start = {n: v[:, :length] if _follows_ids(v, ids) else v for n, v in inputs.items()}
        shared.cache, shared.key = model(**start, use_cache=True, logits_to_keep=1)[keyword], key
    return {"input_ids": ids[:, length:], keyword: copy.deepcopy(shared.cache), "use_cache": True}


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
        elif name.endswith("token_type_ids"):
            more = value.new_zeros(1, len(tokens))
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

    def restore(_: Any, __: Any, output: Any) -> None:
        if output.dim() == 3:
            output[:, -len(tokens) :] = true

    with embedding.register_forward_hook(restore):
        yield
