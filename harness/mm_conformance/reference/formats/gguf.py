"""Reads llama.cpp's GGUF files, whose own package dequantises them."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from mm_conformance.protocol.precision import Storage
from mm_conformance.reference.formats.experts import fused
from mm_conformance.reference.formats.layers import Checkpoint, Format, FormatError
from mm_conformance.reference.rounding import Rounding
from mm_conformance.reference.weights import Recipe, Scheme, Weight


@dataclass(frozen=True)
class _Architecture:
    """What llama.cpp's converter does to the weights of one architecture."""

    pairs_rows: bool = False
    """Whether it reorders the queries' and keys' rows, so that RoPE's pairs are neighbours."""
    needs_config: bool = False
    """Whether transformers cannot make the whole config of the file's metadata."""


_ARCHITECTURES = {
    "llama": _Architecture(pairs_rows=True),
    "granite": _Architecture(pairs_rows=True, needs_config=True),
    "smollm3": _Architecture(pairs_rows=True, needs_config=True),
    "qwen2": _Architecture(),
    "qwen3": _Architecture(),
    "qwen3moe": _Architecture(needs_config=True),
}
# The converter computes these from the config, which the reference follows instead.
_OF_THE_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_WITH_CONFIG = (
    "Put it in a folder with the original model's config.json and tokenizer files, and give that "
    "folder as --model"
)


def format_of(settings: dict[str, Any]) -> Format:
    """Return the format of the GGUF `files`, which are all parts of one model.

    `has_config` says that the model's config comes from a config.json, and not from those files.
    """
    readers = [_reader(path, path.stat().st_mtime_ns) for path in settings["files"]]
    fields = readers[0].fields
    name = fields["general.architecture"].contents()
    if name not in _ARCHITECTURES:
        raise FormatError(f"its architecture, {name!r}, is none of {', '.join(_ARCHITECTURES)}")
    stored = [(reader, tensor) for reader in readers for tensor in reader.tensors]
    tensors = {
        tensor.name: _weight(Path(reader.data.filename), tensor) for reader, tensor in stored
    }
    if len(tensors) < len(stored):
        raise FormatError("it has several GGUF files of one model", "Keep only one in the folder")
    if "split.count" in fields and fields["split.count"].contents() > len(readers):
        raise FormatError(
            "it is only a part of a model", _WITH_CONFIG.replace("it", "all parts", 1)
        )
    is_scaled = tensors.keys() & _OF_THE_CONFIG or f"{name}.rope.scaling.factor" in fields
    is_told = not (
        is_scaled or _ARCHITECTURES[name].needs_config or f"{name}.expert_count" in fields
    )
    if not settings["has_config"] and not is_told:
        raise FormatError("transformers cannot make its whole config of the file", _WITH_CONFIG)
    kinds = sorted({tensor.tensor_type.name for _, tensor in stored if len(tensor.shape) > 1})
    rounds = any(each.recipe.scheme for each in tensors.values())
    storage = Storage(f"GGUF {' and '.join(kinds)}", 8 if rounds else None)
    return Format(storage, functools.partial(_rename, name), tensors)


@functools.lru_cache(maxsize=8)
def _reader(path: Path, _modified: int) -> Any:
    """Return the file's reader, which takes seconds to make."""
    try:
        return gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError) as error:
        raise FormatError(
            f"{path} is cut off, or is not a GGUF file", "Download it again"
        ) from error


def _weight(path: Path, tensor: Any) -> Weight:
    """Return a tensor of the file as a float32 weight that is dequantised as it is read.

    llama.cpp rounds a quantised layer's inputs to int8, in groups as large as the weight's blocks.
    """
    shape, kind = [int(size) for size in tensor.shape[::-1]], tensor.tensor_type
    block, row_bytes = gguf.GGML_QUANT_SIZES[kind][0], int(tensor.n_bytes) // shape[0]
    offset, rest = int(tensor.data_offset), gguf.quant_shape_to_byte_shape(shape, kind)[1:]

    def rows(wanted: slice) -> Any:
        first, last, _ = wanted.indices(shape[0])
        # The file is read and not mapped, since mapped pages would count as this process's memory.
        content = np.fromfile(
            path, np.uint8, (last - first) * row_bytes, offset=offset + first * row_bytes
        )
        plain = gguf.dequantize(content.reshape(-1, *rest), kind)
        return torch.from_numpy(plain).reshape(last - first, *shape[1:])

    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError as error:
        raise FormatError(
            f"{tensor.name} is {kind.name}, which the gguf package cannot read"
        ) from error
    scheme = Scheme(Rounding(8, group=max(block, 32))) if block > 1 else None
    return Weight(shape, torch.float32, Recipe(tensor.name, tensor.name, rows, scheme=scheme))


def _rename(architecture: str, checkpoint: Checkpoint) -> None:
    """Give the file's tensors the model's names, and undo what the converter has done to them."""
    model, stored = checkpoint.outline, checkpoint.tensors
    config = model.config
    if config is not config.get_text_config():
        raise FormatError("its config is of a model with media, and only text is read from GGUF")
    kind = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, found = gguf.get_tensor_name_map(kind, config.num_hidden_layers), dict[str, Weight]()
    for name in model.state_dict():
        owner, _, last = name.rpartition(".")
        if owner.endswith(".experts"):
            block = f"blk.{name.split('.')[2]}"
            parts = [f"{block}.ffn_{each}_exps.weight" for each in last.split("_")[:-1]]
            whole = fused(list(map(checkpoint.take, parts)), model.get_submodule(owner))
            found |= {} if whole is None else {name: whole}
            continue
        theirs = names.get_name(owner)
        if (weight := stored.pop(f"{theirs}.{last}", None)) is not None:
            is_paired = _ARCHITECTURES[architecture].pairs_rows and theirs.endswith(
                ("attn_q", "attn_k")
            )
            heads = (
                config.num_attention_heads if theirs.endswith("q") else config.num_key_value_heads
            )
            found[name] = _in_halves(weight, heads) if is_paired else weight
    for name in _OF_THE_CONFIG:
        stored.pop(name, None)
    # `--layers` leaves layers over, which are known by their place in the model.
    checkpoint.tensors = {n.replace("blk.", "model.layers."): t for n, t in stored.items()} | found


def _in_halves(weight: Weight, heads: int) -> Weight:
    """Return the weight with each head's rows of RoPE's pairs apart, as transformers has them."""
    order = torch.arange(len(weight)).view(heads, -1, 2).transpose(1, 2).flatten()
    recipe = replace(
        weight.recipe, rows=lambda wanted: weight.read()[order[wanted]], reads_by_row=False
    )
    return Weight(weight.shape, weight.dtype, recipe)
