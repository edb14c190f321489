"""What the formats share: a layer's stored tensors become one plain weight."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from mm_conformance.protocol.precision import Storage
from mm_conformance.reference.rounding import Rounding
from mm_conformance.reference.weights import Recipe, Scheme, Weight

_ATTENTION_SCALE = re.compile(r"(.+?)(?:\.[qkv]_proj|\.attn)?\.(q|k|v|kv|prob)_scale")
_NUMBERS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class FormatError(Exception):
    """The checkpoint is not as its format says, or in a variant that cannot be read."""


@dataclass
class Checkpoint:
    """Its tensors by name. A format takes out those that it uses, and puts plain weights in."""

    tensors: dict[str, Weight]
    _tried: set[object] = field(default_factory=set)

    def layers_with(self, suffix: str) -> list[str]:
        """What comes before the suffix, in each name that has it."""
        return [name.removesuffix(suffix) for name in self.tensors if name.endswith(suffix)]

    def take(self, name: str) -> Weight:
        if name not in self.tensors:
            raise FormatError(f"it has no {name}")
        return self.tensors.pop(name)

    def take_if_there(self, name: str) -> Weight | None:
        return self.tensors.pop(name, None)

    def take_largest(self, name: str) -> float:
        return float(self.take(name).read().float().max())

    def put(
        self,
        name: str,
        shape: Sequence[int],
        band: Callable[[slice], Any],
        parts: Sequence[Weight | None],
        *,
        multiple: int = 1,
        inputs: Rounding | None = None,
    ) -> None:
        """`band` dequantises some rows out of `parts`. They begin at a `multiple`."""

        def rows(wanted: slice) -> Any:
            first, last, _ = wanted.indices(shape[0])
            start, stop = first - first % multiple, min(last + -last % multiple, shape[0])
            plain = band(slice(start, stop))
            if plain.shape != (stop - start, *shape[1:]):
                raise ValueError(f"they come to a shape of {tuple(plain.shape)}")
            return plain[first - start : last - start].contiguous()

        # Now, and not in the middle of a sweep. One row of each kind of layer is enough.
        if (kind := (*shape, *(p.shape for p in parts if p is not None))) not in self._tried:
            self._tried.add(kind)
            try:
                rows(slice(shape[0] - 1, shape[0]))
            except (RuntimeError, ValueError, IndexError) as error:
                raise FormatError(f"the tensors of {name} do not fit together ({error})") from error
        recipe = Recipe(name, name, rows, scheme=Scheme(inputs))
        self.tensors[name] = Weight(shape, torch.float32, recipe)


@dataclass(frozen=True)
class Format:
    storage: Storage
    dequantise: Callable[[Checkpoint], None]


def plain_weights(tensors: dict[str, Weight], stored: Format) -> dict[str, Weight]:
    """What the format has no use for stays as it is, for the model to use or to leave over."""
    checkpoint = Checkpoint(dict(tensors))
    stored.dequantise(checkpoint)
    _hand_out_attention_scales(checkpoint)
    for name, tensor in checkpoint.tensors.items():
        if tensor.dim() > 1 and tensor.itemsize == 1 and tensor.dtype != torch.bool:
            raise FormatError(f"{name} is stored in {tensor.dtype}, with no scale for it")
    return checkpoint.tensors


def require_quantised(name: str, tensor: Weight) -> None:
    if tensor.dtype in _NUMBERS:
        raise FormatError(f"{name} has a scale, but is stored unquantised in {tensor.dtype}")


def _hand_out_attention_scales(checkpoint: Checkpoint) -> None:
    """They go with the attention's weights, since transformers knows how to rename only those."""
    found: dict[str, dict[str, float]] = {}
    for match in filter(None, map(_ATTENTION_SCALE.fullmatch, list(checkpoint.tensors))):
        found.setdefault(match[1], {})[match[2]] = checkpoint.take_largest(match[0])
    for name, weight in checkpoint.tensors.items():
        if weight.dim() == 2 and (scales := found.get(name.rsplit(".", 2)[0])):
            keys, values = (scales.get(part) or scales.get("kv") or 1 for part in "kv")
            scheme = replace(weight.recipe.scheme or Scheme(), kv_scales=(keys, values))
            checkpoint.tensors[name] = weight.with_scheme(scheme)
