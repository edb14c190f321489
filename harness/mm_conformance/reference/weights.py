"""Weights that stay on disk until they are used.

A `Weight` is a tensor that holds no numbers, only the way to get them. transformers renames, joins,
widens and ties such tensors as it does any checkpoint's, so no architecture needs code here.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from mm_conformance.reference.rounding import Rounding

_OPS = torch.ops.aten
_IDENTITIES = {_OPS.alias.default, _OPS.detach.default, _OPS.clone.default}
# The operations that loading applies to a checkpoint's tensors, which are put off until the numbers
# are needed. Any other operation reads the numbers at once.
_REARRANGING = {
    *(_OPS._to_copy.default, _OPS.cat.default, _OPS.stack.default, _OPS.select.int),
    *(_OPS.slice.Tensor, _OPS.split.Tensor, _OPS.split_with_sizes.default, _OPS.unbind.int),
    *(_OPS.t.default, _OPS.transpose.int, _OPS.permute.default),
    *(_OPS.view.default, _OPS._unsafe_view.default, _OPS.squeeze.dim, _OPS.unsqueeze.default),
}


@dataclass(frozen=True)
class Scheme:
    """What a quantised checkpoint asks an engine to round at one layer."""

    inputs: Rounding | None = None
    """How the layer's inputs are rounded. None if they are not rounded."""
    kv_scales: tuple[float, float] | None = None
    """The FP8 scales of the keys and of the values, in the attention that this layer belongs to.

    None if the checkpoint has no such scales.
    """
    is_in_blocks: bool = False
    """Whether the weight is FP8 with a scale for each block, which an engine may round again."""


@dataclass(frozen=True)
class Recipe:
    """How to get a weight's numbers."""

    name: str
    """The name of the first stored tensor that the weight is made from."""
    key: Hashable
    """A cache key. Recipes of one model that have equal keys give the same numbers."""
    rows: Callable[[slice], Any]
    """A function that returns a slice of the weight along its first dimension.

    Where it can, it reads only those rows from disk.
    """
    expert: int = -1
    """The weight's index in the stack of experts that it was taken from, or -1 if there is none."""
    scheme: Scheme | None = None
    narrower: "Weight | None" = None
    """The 16-bit weight that this float32 weight was only widened from. None if there is none."""
    wider: Any = None
    """A float32 tensor in memory that holds the same numbers. None if there is none."""
    reads_by_row: bool = False
    """Whether `rows` is known to do no work for other rows, so that many small calls are cheap."""


class Weight(torch.Tensor):  # type: ignore[misc]
    """A tensor that holds no numbers, only a recipe with which to read them when they are used.

    Casting, joining or reshaping weights gives another unread `Weight`. Any other operation reads
    the numbers, and changing a weight in place raises a `RuntimeError`.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl
    recipe: Recipe

    @staticmethod
    def __new__(
        cls: Any, shape: Sequence[int], dtype: Any, recipe: Recipe, device: Any = "cpu"
    ) -> "Weight":
        weight: Weight = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        weight.recipe = recipe
        return weight

    def __repr__(self) -> str:
        return f"Weight({self.recipe.name}, {tuple(self.shape)}, {self.dtype})"

    def __deepcopy__(self, _: Any) -> "Weight":
        return self

    def read(self, rows: slice = slice(None)) -> Any:
        return self.recipe.rows(rows).to(self.device)

    def with_scheme(self, scheme: Scheme | None) -> "Weight":
        return Weight(self.shape, self.dtype, replace(self.recipe, scheme=scheme), self.device)

    def by_rows(self, step: Hashable, change: Callable[[Any], Any], dtype: Any) -> "Weight":
        """Return a weight of `dtype` that applies `change` to this weight's rows as they are read.

        `change` must treat each row by itself. `step` identifies the change in the cache key.
        """
        key = self.recipe.key, step
        changed = replace(self.recipe, key=key, rows=lambda rows: change(self.read(rows)))
        return Weight(self.shape, dtype, replace(changed, narrower=None, wider=None), self.device)

    @classmethod
    def __torch_dispatch__(
        cls, operation: Any, _: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if operation in _IDENTITIES:
            return Weight(args[0].shape, args[0].dtype, args[0].recipe, args[0].device)
        if operation is _OPS.embedding.default:
            return _looked_up(*args[:2])
        tensors = [leaf for leaf in tree_leaves(args) if torch.is_tensor(leaf)]
        if operation in _REARRANGING and all(isinstance(each, Weight) for each in tensors):
            return _deferred(operation, args, kwargs)
        if operation._schema.is_mutable and isinstance(args[0], Weight):
            raise RuntimeError(f"{args[0].recipe.name} is changed in place, and cannot be streamed")
        args, kwargs = tree_map_only(Weight, Weight.read, (args, kwargs))
        return operation(*args, **kwargs)


def scheme_of(weight: Any) -> Scheme | None:
    """Return how the weight is quantised, or None if it is not, or is no `Weight`."""
    return weight.recipe.scheme if isinstance(weight, Weight) else None


def held(tensor: Any, name: str, scheme: Scheme | None = None) -> Weight:
    """Wrap a tensor in memory as a `Weight`, without copying it.

    It can then carry a quantisation `scheme`, and have its rows changed as they are read.
    """
    recipe = Recipe(name, name, tensor.__getitem__, scheme=scheme, reads_by_row=True)
    return Weight(tensor.shape, tensor.dtype, recipe, tensor.device)


def rounded_as_used(tensor: Any, name: str, dtype: Any) -> Weight:
    """Wrap a float32 tensor in memory as a `Weight` whose rows are rounded to `dtype` when they are
    read, so that no rounded copy is kept."""
    weight = _cast(held(tensor, name), dtype, None)
    # Most checkpoints are stored in 16 bits, so a product can take the tensor as it is.
    if all(torch.equal(part.to(dtype).float(), part) for part in tensor):
        weight.recipe = replace(weight.recipe, wider=tensor)
    return weight


def _deferred(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the result of a rearranging operation on weights, as weights that are still unread."""
    if operation is _OPS._to_copy.default:
        weight = args[0]
        return _cast(weight, kwargs.get("dtype") or weight.dtype, kwargs.get("device"))

    sources = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Weight)]
    has_wider = all(each.recipe.wider is not None for each in sources)

    def outline(weight: Weight) -> Any:
        if has_wider:
            return weight.recipe.wider
        return torch.empty(weight.shape, dtype=weight.dtype, device="meta")

    shapes = operation(*tree_map_only(Weight, outline, args), **kwargs)
    first, scheme = sources[0].recipe, _fused([each.recipe.scheme for each in sources])
    key = (
        operation,
        *(leaf.recipe.key if isinstance(leaf, Weight) else leaf for leaf in tree_leaves(args)),
    )

    def result(part: int | None, shape: Any) -> Weight:
        def rows(wanted: slice) -> Any:
            if (few := _only_these_rows(operation, args, wanted)) is not None:
                return few
            whole = operation(*tree_map_only(Weight, Weight.read, args), **kwargs)
            whole = whole if part is None else whole[part]
            return (whole[wanted] if whole.dim() else whole).contiguous()

        expert = args[2] if operation is _OPS.select.int else first.expert
        recipe = Recipe(first.name, (key, part), rows, expert, scheme)
        if has_wider:
            return Weight(shape.shape, sources[0].dtype, replace(recipe, wider=shape), shape.device)
        return Weight(shape.shape, shape.dtype, recipe, sources[0].device)

    if torch.is_tensor(shapes):
        return result(None, shapes)
    return [result(part, shape) for part, shape in enumerate(shapes)]


def _cast(weight: Weight, dtype: Any, device: Any) -> Weight:
    """Return the weight in another dtype, still unread.

    A weight that was stored in 16 bits is cast from those bits, and not by way of float32.
    """
    source = weight if weight.recipe.narrower is None else weight.recipe.narrower
    cast = source.by_rows(dtype, lambda rows: rows.to(dtype), dtype).recipe
    is_exact = dtype == torch.float32 and source.dtype in (torch.bfloat16, torch.float16)
    recipe = replace(cast, scheme=weight.recipe.scheme, narrower=source if is_exact else None)
    return Weight(weight.shape, dtype, recipe, device or weight.device)


def _fused(schemes: list[Scheme | None]) -> Scheme | None:
    """Return the scheme of a weight that is joined from several, or None if none has a scheme.

    Its inputs are rounded with the largest of the parts' fixed scales.
    """
    known = [scheme for scheme in schemes if scheme]
    if inputs := [scheme.inputs for scheme in known if scheme.inputs]:
        return replace(known[0], inputs=functools.reduce(Rounding.widened_for, inputs))
    return known[0] if known else None


def _only_these_rows(operation: Any, args: Any, wanted: slice) -> Any:
    """Return the `wanted` rows of an operation's result, without reading the other rows.

    Return None if the operation does not allow that. This is what keeps a stack of experts on disk.
    """
    source, dimensions = args[0], [*args[1:3], 0][: 2 if operation is _OPS.transpose.int else 1]
    if operation is _OPS.stack.default and dimensions == [0]:
        return torch.stack([part.read() for part in source[wanted]])
    if operation is _OPS.cat.default and dimensions[0] % source[0].dim():
        return torch.cat([part.read(wanted) for part in source], dimensions[0])
    if operation is _OPS.select.int and dimensions == [0] and source.dim() > 1:
        index = args[2] % len(source)
        return source.read(slice(index, index + 1))[0][wanted]
    if operation is _OPS.transpose.int and all(each % source.dim() for each in dimensions):
        return source.read(wanted).transpose(*dimensions).contiguous()
    return None


def _looked_up(table: Weight, ids: Any) -> Any:
    """Return the embeddings of `ids`, reading only their rows of the table."""
    distinct, places = ids.unique(return_inverse=True)
    rows = [table.read(slice(row, row + 1)) for row in distinct.tolist()]
    return (
        torch.cat(rows)[places]
        if rows
        else torch.empty(*ids.shape, table.shape[1], dtype=table.dtype, device=table.device)
    )
