"""The code that all formats share, to turn a layer's stored tensors into one plain weight."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from mm_conformance.protocol.precision import Storage
from mm_conformance.reference.rounding import Rounding
from mm_conformance.reference.weights import Recipe, Scheme, Weight

_ATTENTION_SCALE = re.compile(r"(.+?)(?:\.[qkv]_proj|\.attn)?\.(q|k|v|kv|prob)_scale")
_WEIGHT = re.compile(r"(weight|weight_packed|_proj|_blocks|\.w[123])$")
_NUMBERS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_DEQUANTISED_COPY = (
    "Save a dequantised copy with the format's own tool, and give that copy as --model and this "
    "checkpoint as --target-model. The verdict is then just as sharp. If the engine rounds "
    "activations, say so with --declare"
)


class FormatError(Exception):
    """The checkpoint is not as its format says, or in a variant that cannot be read."""

    def __init__(self, problem: str, remedy: str = _DEQUANTISED_COPY) -> None:
        super().__init__(problem)
        self.remedy = remedy


class NeedsNumbers(Exception):
    """The tensors' headers alone cannot tell whether the checkpoint can be read."""


@dataclass
class Checkpoint:
    """A checkpoint's tensors by name, while they are being dequantised.

    A format takes out the quantised tensors that it uses, and puts plain weights in.
    """

    tensors: dict[str, Weight]
    outline: Any
    """The model that the tensors are for, without its weights."""
    has_numbers: bool = True
    """Whether the tensors can be read. Before a download they cannot, and give only zeros."""
    _tried: set[object] = field(default_factory=set)

    def layers_with(self, suffix: str) -> list[str]:
        """Return the tensor names that end in `suffix`, with that suffix removed."""
        return [name.removesuffix(suffix) for name in self.tensors if name.endswith(suffix)]

    def take(self, name: str) -> Weight:
        """Remove the tensor of this name and return it. Raise a `FormatError` if it is missing."""
        if name not in self.tensors:
            raise FormatError(f"it has no {name}")
        return self.tensors.pop(name)

    def take_if_there(self, name: str) -> Weight | None:
        return self.tensors.pop(name, None)

    def take_largest(self, name: str) -> float:
        """Remove the tensor of this name, and return its largest value."""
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
        is_in_blocks: bool = False,
    ) -> None:
        """Add a float32 weight whose rows are dequantised as they are read.

        `band` dequantises a slice of rows, which always begins at a multiple of `multiple`.
        `inputs` is how the layer's inputs are rounded. `is_in_blocks` says that it is FP8 with a
        scale for each block of several rows.

        The last row is read at once as a test, and a `FormatError` is raised if the stored tensors
        do not fit together. `parts` are stored tensors that `band` uses, such as the scales. The
        test is skipped if an earlier weight had the same shape, and parts of the same shapes.
        """

        def rows(wanted: slice) -> Any:
            first, last, _ = wanted.indices(shape[0])
            start, stop = first - first % multiple, min(last + -last % multiple, shape[0])
            plain = band(slice(start, stop))
            if plain.shape != (stop - start, *shape[1:]):
                raise ValueError(f"they come to a shape of {tuple(plain.shape)}")
            return plain[first - start : last - start].contiguous()

        # A mismatch must show now, and not in the middle of a sweep. Reading one row of each kind
        # of layer is enough.
        if (kind := (*shape, *(p.shape for p in parts if p is not None))) not in self._tried:
            self._tried.add(kind)
            try:
                rows(slice(shape[0] - 1, shape[0]))
            except (RuntimeError, ValueError, IndexError) as error:
                raise FormatError(f"the tensors of {name} do not fit together ({error})") from error
        recipe = Recipe(name, name, rows, scheme=Scheme(inputs, is_in_blocks=is_in_blocks))
        self.tensors[name] = Weight(shape, torch.float32, recipe)


@dataclass(frozen=True)
class Format:
    """A checkpoint's quantisation format, and the function that dequantises it.

    `storage` has the format's name, and says whether engines also round the activations and the KV
    cache.
    """

    storage: Storage
    dequantise: Callable[[Checkpoint], None]
    tensors: dict[str, Weight] | None = None
    """The stored tensors of a format that has its own kind of file. None for safetensors."""


def plain_weights(checkpoint: Checkpoint, stored: Format) -> dict[str, Weight]:
    """Return the checkpoint's tensors with each quantised layer replaced by a float32 weight.

    Tensors that the format does not use stay as they are, for the model to use or to leave over.
    The exception is the attention's scales, which are removed, and the KV cache's are kept in the
    weights' `Scheme`s. Raise a `FormatError` if a quantised weight is left with no scale.
    """
    stored.dequantise(checkpoint)
    _hand_out_attention_scales(checkpoint)
    if name := still_quantised(checkpoint.tensors):
        raise FormatError(
            f"{name} is stored in {checkpoint.tensors[name].dtype}, with no scale for it"
        )
    return checkpoint.tensors


def still_quantised(tensors: dict[str, Weight]) -> str | None:
    """Return the name of a weight that is stored in integers or in FP8, or None if there is none.

    transformers would load those numbers as if they were the weight.
    """
    weights = (name for name in tensors if _WEIGHT.search(name) and tensors[name].dim() > 1)
    return next((name for name in weights if tensors[name].dtype not in _NUMBERS), None)


def require_quantised(name: str, tensor: Weight) -> None:
    """Raise a `FormatError` if a tensor that has a scale is stored in ordinary floats."""
    if tensor.dtype in _NUMBERS:
        raise FormatError(f"{name} has a scale, but is stored unquantised in {tensor.dtype}")


def _hand_out_attention_scales(checkpoint: Checkpoint) -> None:
    """Move the checkpoint's KV cache scales into the schemes of their attention's weights.

    If only the keys or only the values have a scale, the other scale is 1. Scales for the queries
    and probabilities are dropped. The scales are moved because transformers knows how to rename the
    weights, but not the scales.
    """
    found: dict[str, dict[str, float]] = {}
    for match in filter(None, map(_ATTENTION_SCALE.fullmatch, list(checkpoint.tensors))):
        found.setdefault(match[1], {})[match[2]] = checkpoint.take_largest(match[0])
    for name, weight in checkpoint.tensors.items():
        if weight.dim() == 2 and (scales := found.get(name.rsplit(".", 2)[0])):
            keys, values = (scales.get(part) or scales.get("kv") or 1 for part in "kv")
            scheme = replace(weight.recipe.scheme or Scheme(), kv_scales=(keys, values))
            checkpoint.tensors[name] = weight.with_scheme(scheme)
